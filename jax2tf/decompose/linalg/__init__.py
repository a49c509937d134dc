"""Linear algebra in ordinary array operations, for the runtimes that have no LAPACK.

Loops keep their shapes fixed and mask the part of a matrix that is finished, so graphs stay
small and dimensions may be dynamic. Conventions are LAPACK's, except for the signs of the vectors
of `eigh` and `svd`, which LAPACK leaves to the course of its iteration (see `jacobi.py`).
"""
