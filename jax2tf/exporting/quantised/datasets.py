"""Choosing the samples that calibrate a quantised model, and those that measure its error."""

import collections
from collections.abc import Sequence
from typing import NamedTuple, Self

from jax2tf.backends.common.interface import Samples
from jax2tf.errors import InputError
from jax2tf.frontend.entry import Entry, Reset


class Dataset(NamedTuple):
    """Calls to run in order, and those among them that count. The others only make the state."""

    calls: Samples
    counted: Samples

    @classmethod
    def of(cls, counted: Samples, samples: Samples) -> Self:
        """`counted`, with those of `samples` that have to run before them."""
        if not counted or not counted[0].entry.state.initial:
            return cls(counted, counted)
        last = next(i for i, sample in enumerate(samples) if sample is counted[-1])
        return cls(samples[: last + 1], counted)

    def shortened(self, count: int) -> Self:
        """With at most `count` calls of each signature, unless state links them."""
        if self.calls[0].entry.state.initial:
            return self
        seen, kept = collections.Counter[Entry](), []
        for sample in self.counted:
            seen[sample.entry] += 1
            kept += [sample] * (seen[sample.entry] <= count)
        return self._replace(calls=kept, counted=kept)


def choose_dataset(entries: Sequence[Entry], samples: Samples, stable: Samples) -> Dataset:
    """Each signature's real inputs, or made-up ones if it has none."""
    own = [x for x in stable if not isinstance(x.entry, Reset)]
    for entry in entries:
        if not isinstance(entry, Reset) and not any(x.entry is entry for x in own):
            raise InputError(
                f"JAX's own answers for {entry.name} change with a rounding error on random "
                "inputs, so the cost of quantising cannot be measured; give examples"
            )
    real = {sample.entry for sample in samples if sample.given_by_user}
    return Dataset.of([x for x in own if x.given_by_user or x.entry not in real], samples)
