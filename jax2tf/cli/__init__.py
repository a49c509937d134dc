"""The jax2tf command."""
