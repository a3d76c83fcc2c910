"""From a path to an opened capture."""
