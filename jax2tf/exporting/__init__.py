"""`export`: trace, lower, write, reload and compare with JAX. `api.py` has the steps in order."""
