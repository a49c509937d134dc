"""Refusing weights that cannot be those of a trained model, or that JAX would change."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jax2tf import dims, dtypes
from jax2tf.backends.common.interface import Samples, samples_of
from jax2tf.errors import InputError, listing
from jax2tf.frontend import values
from jax2tf.frontend.entry import Entry
from jax2tf.frontend.tracing import read_weights

_WAY_OUT = "training has probably diverged, so export an earlier checkpoint"


class Suspect(NamedTuple):
    entry: Entry
    text: str
    is_in_params: bool


def _named_arrays(entry: Entry) -> Iterator[tuple[int | None, str, np.ndarray | jax.Array]]:
    parameters = entry.parameters
    for place, (name, array) in enumerate(zip(parameters.names, parameters.arrays)):
        yield place, f"the weight {name}", array
    for x in entry.jaxpr.consts:
        if not isinstance(x, jax.Ref) and getattr(x, "size", 0) > 1:
            yield None, f"a closed-over {dims.spec_text(x.shape, x.dtype)}", x


def check_weights(entries: Sequence[Entry]) -> list[Suspect]:
    """Returns those with some NaN, which may stand for missing values."""
    suspects = []
    read = functools.cache(read_weights)
    found: dict[int, tuple[int, str | None]] = {}
    for entry in entries:
        for place, name, array in _named_arrays(entry):
            if id(array) not in found:
                found[id(array)] = values.count_nan(array), values.overflow(array)
            count, overflow = found[id(array)]
            if not (count or overflow) or (place is not None and place not in read(entry)):
                continue
            values.check_range(name, array)
            if count == array.size > 1 and place is not None:
                raise InputError(f"{name} is NaN throughout; {_WAY_OUT}")
            suspects.append(
                Suspect(entry, f"{name} (NaN in {count} of {array.size})", place is not None)
            )
    return suspects


def check_effect(
    suspects: Sequence[Suspect], samples: Samples, assume_finite: bool
) -> Iterator[str]:
    """Raises if their NaN reaches the answers, or could hide in them. Else yields a warning."""
    for entry in dict.fromkeys(suspect.entry for suspect in suspects):
        names = listing(suspect.text for suspect in suspects if suspect.entry is entry)
        answers = [
            [x for x in sample.expected.values() if dtypes.is_inexact(x.dtype)]
            for sample in samples_of(entry, samples)
        ]
        is_spread = all(any(np.isnan(x).any() for x in floats) for floats in answers)
        is_weight = any(s.entry is entry and s.is_in_params for s in suspects)
        if is_weight and assume_finite and (is_spread or not any(answers)):
            raise InputError(
                f"{entry.name} reads {names}; {_WAY_OUT}. If NaN is meant, set assume_finite=False"
            )
        yield f"{entry.name} reads {names}"
