"""The error of a quantised model's outputs, pooled over many calls."""

import math
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from scipy import special

from jax2tf import dtypes
from jax2tf.exporting.verify.compare import LARGEST_ORDINARY, Difference, difference, largest
from jax2tf.frontend.inputs import Feeds
from jax2tf.quantise.rounding import row_chunks

# A signature's name and an output's.
OutputKey = tuple[str, str]
# With fewer elements, their standard deviation says little, and their size is used.
_FEWEST_FOR_A_DEVIATION = 8
# A budget b allows logits a divergence of this times b^2, in nats: what an error of b gives logits
# with a standard deviation of 2.8, which is usual in language models.
DIVERGENCE_PER_SQUARED_BUDGET = 4


@dataclass
class _Moments:
    """Running sums, from which the root mean square error over the standard deviation follows."""

    count: int = 0
    mean: float = 0.0
    # The sum of the squared distances from the mean.
    spread: float = 0.0
    rows: int = 0
    # The sum of the rows' squared errors, and that of their squares.
    error: float = 0.0
    error_squared: float = 0.0

    def add(self, gaps: np.ndarray, want: np.ndarray) -> None:
        """`gaps` has rows of differences, and `want` the values that count among JAX's."""
        if want.size:
            total, shift = self.count + want.size, want.mean() - self.mean
            self.spread += want.var() * want.size + shift**2 * self.count * want.size / total
            self.count, self.mean = total, self.mean + shift * want.size / total
            errors = np.nan_to_num(np.square(gaps).sum(1), nan=np.inf, posinf=np.inf)
            self.rows, self.error = self.rows + len(errors), self.error + errors.sum()
            self.error_squared += np.square(errors).sum()

    def relative(self) -> float:
        """The estimate from these rows, plus its standard error, since they may be few."""
        if not self.error or math.isinf(self.error):
            return self.error
        variance = (self.rows * self.error_squared - self.error**2) / max(self.rows - 1, 1)
        size = self.spread + self.count * self.mean**2
        is_varied = self.count >= _FEWEST_FOR_A_DEVIATION and self.spread > 1e-12 * size
        scale = (self.spread if is_varied else size) or 1e-6 * self.count
        return math.sqrt((self.error + math.sqrt(max(variance, 0))) / scale)


class OutputError:
    """One output's error. That of logits leaves out what is common to a row, as softmax does."""

    def __init__(self, *, is_logits: bool) -> None:
        self.is_logits = is_logits
        self._plain, self._centred = _Moments(), _Moments()
        self._is_broken, self._divergence = False, 0.0
        self._rows = self._agreeing = self._integers = self._differing = 0

    def add(self, got: np.ndarray, want: np.ndarray) -> None:
        if got.shape != want.shape:
            self._is_broken = True
        elif not dtypes.is_inexact(want.dtype):
            self._integers += want.size
            self._differing += int(np.count_nonzero(got.astype(want.dtype) != want))
        elif want.size:
            got, want = (x.reshape(-1, x.shape[-1] if x.ndim else 1) for x in (got, want))
            for rows in row_chunks(want):
                with np.errstate(all="ignore"):
                    self._add_rows(got[rows].astype(np.float64), want[rows].astype(np.float64))

    def _add_rows(self, got: np.ndarray, want: np.ndarray) -> None:
        # A mask, an infinity or NaN has to stay what it is, and sets no scale.
        kept = np.abs(want) < LARGEST_ORDINARY
        self._is_broken |= not np.allclose(got[~kept], want[~kept], 0.25, equal_nan=True)
        kept = kept if want[kept].any() else np.isfinite(want)
        gaps = np.where(kept, got - want, 0)
        self._plain.add(gaps, want[kept])
        if want.shape[1] == 1:
            return
        self._rows += len(want)
        self._agreeing += int(np.sum(got.argmax(1) == want.argmax(1)))
        counts = np.maximum(kept.sum(1, keepdims=True), 1)
        gaps, centred = (x - x.sum(1, keepdims=True, where=kept) / counts for x in (gaps, want))
        self._centred.add(gaps * kept, centred[kept])
        if self.is_logits:
            log_q, log_p = (special.log_softmax(x, 1) for x in (got, want))
            terms = np.exp(log_p) * (log_p - log_q)
            self._divergence += terms.sum(where=kept & np.isfinite(log_p))

    def relative(self) -> float:
        """The root mean square error over the standard deviation; for integers, the share wrong."""
        if self._is_broken:
            return math.inf
        if self._integers:
            return self._differing / self._integers
        return self.without_shifts() if self.is_logits else self._plain.relative()

    def without_shifts(self) -> float:
        """The relative error once each row's mean is taken from it."""
        return (self._centred if self._rows else self._plain).relative()

    def divergence(self) -> float | None:
        """For logits: the mean Kullback-Leibler divergence from JAX's probabilities, in nats."""
        if not (self.is_logits and self._rows):
            return None
        return math.inf if math.isnan(self._divergence) else max(self._divergence / self._rows, 0)

    def top_class_agreement(self) -> float | None:
        return self._agreeing / self._rows if self._rows else None

    def against_budget(self) -> float:
        """The smallest budget that this output meets."""
        by_divergence = math.sqrt((self.divergence() or 0) / DIVERGENCE_PER_SQUARED_BUDGET)
        return max(self.relative(), by_divergence)


class Errors:
    """The errors of all outputs on one dataset."""

    def __init__(self, logits: Collection[OutputKey] = ()) -> None:
        self._logits = logits
        self.outputs: dict[OutputKey, OutputError] = {}
        # Element by element, as for a model that is not quantised.
        self.worst_element = Difference()

    def add(self, signature: str, got: Feeds, want: Feeds) -> None:
        for name, y in want.items():
            if (key := (signature, name)) not in self.outputs:
                self.outputs[key] = OutputError(is_logits=key in self._logits)
            self.outputs[key].add(got[name], y)
            self.worst_element = largest([self.worst_element, difference(got[name], y)])

    def worst(self) -> float:
        """The smallest budget that all outputs meet."""
        return max((output.against_budget() for output in self.outputs.values()), default=0.0)
