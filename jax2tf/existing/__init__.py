"""`inspect` and `verify`, which work on an existing export. Neither imports JAX."""
