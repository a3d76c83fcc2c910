"""Flax NNX, which leaves no names by itself, so its methods are wrapped."""
