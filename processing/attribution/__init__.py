"""Which module and phase an op belongs to."""
