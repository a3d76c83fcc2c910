"""The times of a program that has not run. docs/time-model.md explains them."""
