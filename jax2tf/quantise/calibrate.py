"""Statistics statistics: histograms of a graph's values, and a sample of each layer's inputs."""

from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np

from jax2tf.ir.graph import Node, Value
from jax2tf.quantise.weights import Weight

_FEWEST_ROWS, _MOST_ROWS, _ELEMENTS_IN_ALL_ROWS = 128, 4096, 2**26
# A bin for each sign, exponent and first three bits of a float32.
_SHIFT = 20
with np.errstate(invalid="ignore"):
    _CENTRES = np.nan_to_num(
        ((np.arange(2**12, dtype=np.uint32) << _SHIFT) + (1 << _SHIFT - 1))
        .view(np.float32)
        .astype(np.float64),
        posinf=0,
        neginf=0,
    )
_MOST_COUNTED = 2**17
# The rare large values of a network often mean more than their square says.
_COST_OF_CLIPPING = 4
_RARE, _LARGEST_MARGIN = 32, 2.5
_LARGEST_ORDINARY = 1e6


class Histogram:
    """The distribution of one value's elements, in logarithmic bins."""

    def __init__(self) -> None:
        self.low, self.high = np.inf, -np.inf
        self._counts = np.zeros(len(_CENTRES))

    def add(self, x: np.ndarray) -> None:
        self.low, self.high = np.minimum(self.low, x.min()), np.maximum(self.high, x.max())
        # A step with no factor in common with the channels meets them all.
        step = next(n for n in (1, 3, 7, 13, 31, 127, 2**31 - 1) if x.size <= n * _MOST_COUNTED)
        bits = np.ravel(x)[::step].view(np.uint32) >> _SHIFT
        self._counts += step * np.bincount(bits, minlength=len(_CENTRES))

    @property
    def is_quantisable(self) -> bool:
        """Whether it was reached, and holds no mask."""
        return bool(-_LARGEST_ORDINARY < self.low <= self.high < _LARGEST_ORDINARY)

    def range(self, levels: int, *, may_clip: bool = True) -> tuple[float, float]:
        """The range to quantise in so many levels: clipped if that pays, else with a margin."""
        counts = np.where(np.abs(_CENTRES) > 1e-30, self._counts, 0)
        ends = np.array([min(self.low, 0), max(self.high, 0)], np.float64)
        if levels > 256:
            return 2 * ends[0], 2 * ends[1]
        if may_clip and counts.sum() > 2**14:
            cuts = np.geomspace(1, 1 / 16, 33)[:, None] * np.abs(ends).max()
            choices, held = np.clip(ends, -cuts, cuts), counts > 0
            centres = np.clip(_CENTRES[held], *ends)
            beyond = centres - np.clip(centres, choices[:, :1], choices[:, 1:])
            rounding = counts.sum() * np.square(np.diff(choices)[:, 0] / levels) / 12
            best = np.argmin(rounding + _COST_OF_CLIPPING * np.square(beyond) @ counts[held])
            if best:
                return choices[best, 0], choices[best, 1]
        margin = 1.05 + 4 / np.sqrt(counts.sum() + 16)
        if not may_clip and counts.sum() > 2**14:
            # Where a few values stand far above the rest, the next input may bring larger ones.
            order = np.argsort(-np.abs(_CENTRES))
            usual = abs(_CENTRES[order[np.searchsorted(np.cumsum(counts[order]), _RARE)]])
            margin = np.clip(np.abs(ends).max() / usual, margin, _LARGEST_MARGIN)
        return margin * ends[0], margin * ends[1]

    def root_mean_square(self) -> float:
        return float(np.sqrt(self._counts @ np.square(_CENTRES) / max(self._counts.sum(), 1)))

    def deviation(self) -> float:
        shares = self._counts / max(self._counts.sum(), 1)
        return float(np.sqrt(shares @ np.square(_CENTRES - shares @ _CENTRES)))


class _InputSample:
    """An even sample of the vectors that a weight multiplies; for a convolution, of its patches."""

    def __init__(self, limit: int) -> None:
        self.parts: list[np.ndarray] = []
        self._limit, self._held, self._share = limit, 0, 1.0
        self._rng = np.random.default_rng(0)

    def add(self, node: Node, window: Sequence[int], x: np.ndarray) -> None:
        count = x.size // x.shape[-1]
        while self._held + self._share * count > self._limit:
            self._share *= 0.75
            if self.parts:
                rows = np.concatenate(self.parts)
                self.parts = [rows[self._rng.random(len(rows)) < 0.75]]
                self._held = len(self.parts[0])
        chosen = self._rng.choice(count, self._rng.binomial(count, self._share), replace=False)
        self._held += len(chosen)
        self.parts.append(
            x[chosen][:, None] if node.op == "matmul" else _patches(node, window, x, chosen)
        )


def _patches(node: Node, window: Sequence[int], x: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    """The convolution's windows around these pixels, as [pixel, tap, channel]."""
    image, *centres = (n[:, None] for n in np.unravel_index(pixels, x.shape[:3]))
    taps = np.indices(window).reshape(2, -1)
    places = [
        np.clip(centre + (tap - size // 2) * gap, 0, length - 1)
        for centre, tap, size, gap, length in zip(
            centres, taps, window, node.params.get("dilations", (1, 1)), x.shape[1:]
        )
    ]
    return np.asarray(x[image, *places])


class Statistics:
    """Collects inputs for each of `weights`, and a histogram for each of `ranged`."""

    def __init__(self, weights: Sequence[Weight], ranged: Collection[Value]) -> None:
        self.histograms = {value: Histogram() for value in ranged}
        layered = [weight for weight in weights if weight.layers]
        width = sum(weight.array[0].size * weight.groups for weight in layered)
        limit = np.clip(_ELEMENTS_IN_ALL_ROWS // max(width, 1), _FEWEST_ROWS, _MOST_ROWS)
        self._samples = {weight: _InputSample(limit) for weight in layered}
        self._readers: defaultdict[Value, list[tuple[Weight, Node]]] = defaultdict(list)
        for weight in layered:
            for node in weight.layers:
                self._readers[node.inputs[0]].append((weight, node))

    def observe(self, value: Value, x: np.ndarray) -> None:
        if not x.size:
            return
        if value in self.histograms:
            self.histograms[value].add(x)
        for weight, node in self._readers.get(value, ()):
            self._samples[weight].add(node, weight.array.shape[1:-1], x)

    def inputs(self, weight: Weight) -> np.ndarray | None:
        """The layer's inputs as [row, tap, channel]; None unless there are some, all finite."""
        if weight not in self._samples or not (parts := self._samples[weight].parts):
            return None
        if len(parts) > 1:
            parts[:] = [np.concatenate(parts)]
        return parts[0] if parts[0].size and np.isfinite(parts[0]).all() else None
