"""What JAX compiles while names are on: how long each part takes, and why it happens again."""
