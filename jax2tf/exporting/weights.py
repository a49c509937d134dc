"""Refusing weights that cannot be those of a trained model, or that JAX would change."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jax2tf import dims, dtypes
from jax2tf.backends.common.interface import Samples, samples_of
from jax2tf.errors import InputError, listing
from jax2tf.frontend import compat
from jax2tf.frontend.entry import Entry
from jax2tf.frontend.overflow import check_range, find_overflow
from jax2tf.frontend.tracing import read_weights

_WAY_OUT = "training has probably diverged, so export an earlier checkpoint"


class NanWeight(NamedTuple):
    """An array with some NaN that an entry reads."""

    entry: Entry
    description: str
    is_in_params: bool


def check_weights(entries: Sequence[Entry]) -> list[NanWeight]:
    """Refuse weights that are all NaN, or too large for JAX's dtype.

    Returns those that are partly NaN, which may stand for missing values, for `check_effect`.
    """
    nan_weights = []
    read = functools.cache(read_weights)
    scanned: dict[int, tuple[int, str | None]] = {}
    for entry in entries:
        for index, name, array in _named_arrays(entry):
            if id(array) not in scanned:
                scanned[id(array)] = _count_nan(array), find_overflow(array)
            count, overflow = scanned[id(array)]
            if not (count or overflow) or (index is not None and index not in read(entry)):
                continue
            check_range(name, array)
            if count == array.size > 1 and index is not None:
                raise InputError(f"{name} is NaN throughout; {_WAY_OUT}")
            description = f"{name} (NaN in {count} of {array.size})"
            nan_weights.append(NanWeight(entry, description, index is not None))
    return nan_weights


def check_effect(
    nan_weights: Sequence[NanWeight], samples: Samples, assume_finite: bool
) -> Iterator[str]:
    """Yield a warning for each entry that reads NaN weights.

    Raises instead if NaN reaches every sample's outputs, or if there is no float output to show it.
    """
    for entry in dict.fromkeys(weight.entry for weight in nan_weights):
        read = [weight for weight in nan_weights if weight.entry is entry]
        names = listing(weight.description for weight in read)
        outputs = [
            [x for x in sample.expected.values() if dtypes.is_inexact(x.dtype)]
            for sample in samples_of(entry, samples)
        ]
        always_nan = all(any(np.isnan(x).any() for x in floats) for floats in outputs)
        is_in_params = any(weight.is_in_params for weight in read)
        if is_in_params and assume_finite and (always_nan or not any(outputs)):
            raise InputError(
                f"{entry.name} reads {names}; {_WAY_OUT}. If NaN is meant, set assume_finite=False"
            )
        yield f"{entry.name} reads {names}"


def _named_arrays(entry: Entry) -> Iterator[tuple[int | None, str, np.ndarray | jax.Array]]:
    """Yield (index, name, array) for each weight, then for closed-over arrays, with no index."""
    parameters = entry.parameters
    for index, (name, array) in enumerate(zip(parameters.names, parameters.arrays)):
        yield index, f"the weight {name}", array
    for x in entry.jaxpr.consts:
        if not isinstance(x, jax.Ref) and getattr(x, "size", 0) > 1:
            yield None, f"a closed-over {dims.spec_text(x.shape, x.dtype)}", x


def _count_nan(array: np.ndarray | jax.Array) -> int:
    if compat.key_impl(array) or not dtypes.is_float(np.dtype(array.dtype)):
        return 0
    array = np.asarray(array)
    with np.errstate(invalid="ignore"):  # The minimum needs no copy, and is NaN if anything is.
        return int(np.isnan(array).sum()) if array.size and np.isnan(array.min()) else 0
