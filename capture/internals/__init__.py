"""Every private name of JAX and Flax that nnxprof uses."""
