"""Comparing the results of one of JAX's primitive test cases with JAX's own."""

from typing import Any

import numpy as np

_TOLERANCES = {"bfloat16": 4e-2, "float16": 6e-3, "float32": 1e-4, "complex64": 1e-4}
# These iterate or factorise, so their rounding depends on the algorithm.
_ITERATIVE = {
    *("cholesky", "custom_linear_solve", "eig", "eigh", "lu", "qr", "svd", "triangular_solve"),
    *("igamma", "igammac", "random_gamma", "regularized_incomplete_beta"),
}
_ITERATIVE_TOLERANCE = 2e-3

Arrays = list[np.ndarray]


def _adjoint(matrices: np.ndarray) -> np.ndarray:
    return matrices.conj().swapaxes(-1, -2)


def _eig_invariants(params: dict[str, Any], values: np.ndarray, *vectors: np.ndarray) -> Arrays:
    found = [np.sort(values.real), np.sort(values.imag)]
    for position, basis in enumerate(vectors):
        left = position == 0 and params["compute_left_eigenvectors"]
        scaled = basis * (values.conj() if left else values)[..., None, :]
        found.append(scaled @ np.linalg.inv(basis))
    return found


def _ties_in_order(params: dict[str, Any], operands: Arrays) -> Arrays:
    """The keys, and all operands with ties sorted too, since an unstable sort may swap those."""
    axis = params["dimension"]
    order = np.lexsort(operands[::-1], axis)
    return operands[: params["num_keys"]] + [np.take_along_axis(x, order, axis) for x in operands]


def invariants(group: str, params: dict[str, Any], results: Arrays) -> Arrays:
    """Values that are unique, for results that are defined only up to sign, order or ties."""
    if not all(x.size for x in results):
        return results
    if group == "cholesky":
        return [np.tril(results[0])]
    if group == "qr":
        q, r = results[:2]
        return [np.abs(r), q @ r, _adjoint(q) @ q]
    if group == "svd" and len(results) == 3:
        s, u, vh = results
        rank = s.shape[-1]
        matrix = (u[..., :rank] * s[..., None, :]) @ vh[..., :rank, :]
        return [s, matrix, _adjoint(u) @ u, vh @ _adjoint(vh)]
    if group == "eigh":
        vectors, values = results
        matrix = (vectors * values[..., None, :]) @ _adjoint(vectors)
        return [values, matrix, _adjoint(vectors) @ vectors]
    if group == "eig":
        return _eig_invariants(params, *results)
    if group == "approx_top_k":
        return results[:1]
    if group == "sort" and not params["is_stable"] and len(results) > params["num_keys"]:
        return _ties_in_order(params, results)
    return results


def difference(harness: Any, got: Arrays, want: Arrays) -> str | None:
    """How `got` differs from JAX's answer, if it does."""
    types = [[f"{x.dtype}{list(x.shape)}" for x in side] for side in (got, want)]
    if types[0] != types[1]:
        return f"{types[0]} instead of {types[1]}"
    group = harness.group_name
    try:
        pairs = list(zip(*(invariants(group, harness.params, side) for side in (got, want))))
    except np.linalg.LinAlgError as error:
        return str(error)
    for a, b in pairs:
        if b.dtype.kind in "biu":
            differs = a != b
        else:
            kinds = (b.dtype.name, np.dtype(harness.dtype).name)
            limit = max(_TOLERANCES.get(kind, 1e-9) for kind in kinds)
            limit = max(limit, _ITERATIVE_TOLERANCE) if group in _ITERATIVE else limit
            a, b = (x.astype(np.complex128 if b.dtype.kind == "c" else np.float64) for x in (a, b))
            differs = ~np.isclose(a, b, limit, limit, equal_nan=True)
        if differs.any():
            share = f"{differs.sum()} of {differs.size} differ"
            return f"{share}: {a[differs][:4]} instead of {b[differs][:4]}"
    return None
