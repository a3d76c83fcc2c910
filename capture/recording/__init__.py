"""Running JAX's profiler, and saving what it recorded."""
