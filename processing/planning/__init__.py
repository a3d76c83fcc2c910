"""Predictions for a program that has not run: its schedule, its best remat and its largest size."""
