"""The error of a quantised model, over all the samples that it is judged on."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from jax2tf import dtypes
from jax2tf.backends.common.interface import Sample
from jax2tf.exporting import verification
from jax2tf.frontend.inputs import Feeds

# With fewer elements, their standard deviation says little, and their size is used.
_FEWEST_FOR_A_SPREAD = 8


@dataclass
class _Sums:
    count: int = 0
    mean: float = 0.0
    # Of the squared distances from the mean, and from JAX's answer.
    spread: float = 0.0
    error: float = 0.0
    is_exact: bool = False
    rows: int = 0
    agreeing: int = 0

    def add(self, got: np.ndarray, want: np.ndarray) -> None:
        if got.shape != want.shape:
            self.error, self.count = np.inf, self.count + 1
        elif not dtypes.is_inexact(want.dtype):
            self.is_exact, self.count = True, self.count + want.size
            self.error += np.count_nonzero(got.astype(want.dtype) != want)
        elif want.size:
            for parts in zip(verification.blocks(got), verification.blocks(want)):
                self._add_floats(*(x.astype(np.float64) for x in parts))
            if want.ndim and want.shape[-1] > 1:
                same = got.argmax(-1) == want.argmax(-1)
                self.rows, self.agreeing = self.rows + same.size, self.agreeing + int(same.sum())

    def _add_floats(self, got: np.ndarray, want: np.ndarray) -> None:
        ordinary = np.abs(want) < verification.LARGEST_ORDINARY
        if not ordinary.all():
            # A mask, an infinity or NaN has to stay what it is, and sets no scale.
            if not np.allclose(got[~ordinary], want[~ordinary], 0.25, equal_nan=True):
                self.error = np.inf
            kept = ordinary if want[ordinary].any() else np.isfinite(want)
            got, want = got[kept], want[kept]
        if want.size:
            total, gap = self.count + want.size, want.mean() - self.mean
            self.spread += want.var() * want.size + gap**2 * self.count * want.size / total
            self.count, self.mean = total, self.mean + gap * want.size / total
            self.error += np.nan_to_num(np.square(got - want).sum(), nan=np.inf, posinf=np.inf)

    def relative(self) -> float:
        if self.is_exact or not self.error or not self.count:
            return float(self.error / max(self.count, 1))
        size = self.spread + self.count * self.mean**2
        is_spread = self.count >= _FEWEST_FOR_A_SPREAD and self.spread > 1e-12 * size
        return float(
            np.sqrt(self.error / ((self.spread if is_spread else size) or 1e-6 * self.count))
        )


class Tally:
    def __init__(self) -> None:
        self._sums: defaultdict[tuple[str, str], _Sums] = defaultdict(_Sums)
        # Element by element, as for a model that is not quantised.
        self.worst = verification.Error()

    def add(self, sample: Sample, got: Feeds) -> None:
        for name in sample.entry.own_outputs:
            self._sums[sample.entry.name, name].add(got[name], sample.expected[name])
            self.worst = self.worst.merged(
                verification.difference(got[name], sample.expected[name])
            )

    def error(self) -> float:
        """Of the worst output: the root mean square error over its standard deviation, or for
        integers the share that differ."""
        return max((sums.relative() for sums in self._sums.values()), default=0.0)

    def outputs(self) -> list[dict[str, object]]:
        return [
            {
                "signature": signature,
                "name": name,
                "error": sums.relative(),
                "top_class_agreement": sums.agreeing / sums.rows if sums.rows else None,
            }
            for (signature, name), sums in self._sums.items()
        ]
