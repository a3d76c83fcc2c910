"""What is worked out for a program that has not run: its schedule, its remat, its largest size."""
