"""NumPy dtypes, in the groups that targets and passes speak of."""

import ml_dtypes
import numpy as np


def _group(*types: type) -> frozenset[np.dtype]:
    return frozenset(map(np.dtype, types))


BOOL, INT32, UINT32, INT64 = map(np.dtype, ("bool", "int32", "uint32", "int64"))
FLOAT32, FLOAT64, COMPLEX64 = map(np.dtype, ("float32", "float64", "complex64"))

BOOLS = _group(bool)
HALVES = _group(np.float16, ml_dtypes.bfloat16)
FLOATS = _group(np.float32, np.float64)
COMPLEX = _group(np.complex64, np.complex128)
SIGNED = _group(np.int32, np.int64)
INTEGERS = SIGNED | _group(np.int8, np.int16, np.uint8, np.uint16, np.uint32, np.uint64)
STANDARD = BOOLS | INTEGERS | HALVES | FLOATS | COMPLEX
TINY_INTEGERS = _group(ml_dtypes.int2, ml_dtypes.uint2, ml_dtypes.int4, ml_dtypes.uint4)
FLOAT8 = _group(ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2)


# `dtype.kind` does not tell: it is "V" for most of ml_dtypes' types.
def is_float(dtype: np.dtype) -> bool:
    return dtype.kind == "f" or (dtype.kind == "V" and "float" in dtype.name)


def is_integer(dtype: np.dtype) -> bool:
    return dtype.kind in "iu" or dtype in TINY_INTEGERS


def is_unsigned(dtype: np.dtype) -> bool:
    return dtype.name.startswith("uint")


def is_inexact(dtype: np.dtype) -> bool:
    return dtype.kind == "c" or is_float(dtype)


def bits(dtype: np.dtype) -> int:
    return ml_dtypes.iinfo(dtype).bits if is_integer(dtype) else 8 * dtype.itemsize


def signed(dtype: np.dtype) -> np.dtype:
    """The signed integer type of the same width."""
    return np.dtype(f"int{bits(dtype)}")


def unsigned(dtype: np.dtype) -> np.dtype:
    """The unsigned integer type of the same width."""
    return np.dtype(f"uint{bits(dtype)}")


def extreme(dtype: np.dtype, *, highest: bool) -> np.ndarray:
    """The value that no other value of the type is above, or below."""
    if dtype == BOOL:
        return np.array(highest)
    if is_integer(dtype):
        limits = ml_dtypes.iinfo(dtype)
        return np.array(limits.max if highest else limits.min, dtype)
    return np.array(np.inf if highest else -np.inf, dtype)
