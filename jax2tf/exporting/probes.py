"""Made-up inputs that exercise a model: across its thresholds and tables, large and small."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from jax2tf import dims, dtypes
from jax2tf.exporting.landmarks import Landmarks, landmarks
from jax2tf.frontend.entry import Entry
from jax2tf.frontend.inputs import Feeds
from jax2tf.frontend.random_inputs import Assignment, random_feeds
from jax2tf.frontend.input_ranges import InputRange, range_of

# A size and a sign for floats, where 0 is either sign; and the range of integers that goes with it.
_MAGNITUDES = [
    (30, 0, InputRange(0, 100)),
    (1e-3, 0, None),
    (1e3, 0, None),
    (100, 1, InputRange(1, 20)),
    (1e-6, 0, InputRange(-100, 100)),
    (100, -1, None),
    (1e5, 1, None),
    (1e-3, 1, InputRange(0, 30_000)),
    (1e5, 0, None),
    (4, 0, None),
]
_LARGEST_MILD, _SMALLEST_MILD = 100, 1
_MOST_SWEEPS, _MOST_INTERVALS, _MOST_POINTS = 12, 8, 256
# With fewer elements than this in an input, each magnitude is drawn several times.
_FEW_ELEMENTS, _MOST_ROUNDS = 8, 3


class Draw(NamedTuple):
    label: str
    feeds: Feeds
    # Whether it could be a typical input, for all that is known.
    is_mild: bool = True
    # Whether it holds thresholds themselves, so that moving it by a rounding error is no excuse.
    is_exact: bool = False


class _Input:
    """Draws one input's values. A method returns None where it has nothing to add."""

    def __init__(
        self, name: str, entry: Entry, found: Landmarks, sizes: Assignment, rng: np.random.Generator
    ) -> None:
        shape, self.dtype = entry.own_inputs.types[name]
        self.shape = tuple(dims.evaluate(dim, sizes) for dim in shape)
        self.size, self._rng = int(np.prod(self.shape)), rng
        self._whole, self._is_key = not dtypes.is_inexact(self.dtype), self.dtype == dtypes.UINT32
        self._range = entry.ranges.get(name, InputRange())
        lengths = [dims.evaluate(length, sizes) for length in found.tables]
        self._is_index = self._whole and bool(lengths)
        if name not in entry.ranges and self._is_index:
            self._range = InputRange(0, max(min(lengths) - 1, 0))
        elif name not in entry.ranges and self._whole and self.dtype.itemsize < 4:
            self._range = range_of(self.dtype)
        points = np.array([*found.points, *self._range])
        # Larger ones are masks, or the ends of a type that a cast is clipped to.
        points = points[abs(points) < (2**30 if self._whole else 1e12)]
        points = np.unique(points.round() if self._whole else points)
        points = points[(points >= self._range.low) & (points <= self._range.high)]
        self.points = points[
            np.linspace(0, len(points) - 1, min(len(points), _MOST_POINTS)).astype(int)
        ]
        self.edges = self._edges()

    def _edges(self) -> np.ndarray:
        """Of the intervals between the points, with one more beyond each end."""
        if not self.points.size:
            return self.points
        low, high = self.points[[0, -1]]
        margin = (high - low) / 2 or abs(low) / 2 or 1
        margin = max(margin, 3) if self._whole else margin
        return np.unique(np.clip([low - margin, *self.points, high + margin], *self._range))

    def _in_turn(self, count: int, sweep: int) -> np.ndarray:
        """Numbers below `count`, of which successive sweeps leave none out."""
        order = np.random.default_rng(0).permutation(count)
        chosen = order[(np.arange(self.size) + sweep * self.size) % count]
        return self._rng.permutation(chosen).reshape(self.shape)

    def _between(self, intervals: np.ndarray) -> np.ndarray:
        values = self._rng.uniform(self.edges[intervals], self.edges[intervals + 1], self.shape)
        return np.round(values) if self._whole else np.asarray(values)

    def across(self, sweep: int) -> np.ndarray | None:
        if len(self.edges) < 2:
            return None
        return self._between(self._in_turn(len(self.edges) - 1, sweep))

    def at_points(self, sweep: int) -> np.ndarray | None:
        if (others := self.across(sweep)) is None:
            return None
        # Not throughout, since a matrix of equal elements has no one factorisation.
        is_point = np.arange(self.size).reshape(self.shape) < max(len(self.points), self.size // 4)
        is_point = self._rng.permutation(is_point.ravel()).reshape(self.shape)
        values = self.points[self._in_turn(len(self.points), sweep)]
        return np.where(is_point, values, others)

    def inside(self, turn: int) -> np.ndarray | None:
        """All in one interval, as a test of their sum or of all of them needs."""
        if (count := len(self.edges) - 1) < 1:
            return None
        if self.dtype == dtypes.BOOL:
            return np.full(self.shape, 1 - turn % 2)
        return self._between(np.array(turn * max(count // _MOST_INTERVALS, 1) % count))

    def of_size(self, size: float, sign: int, whole: InputRange | None) -> np.ndarray | None:
        if self._whole and self._range.is_finite:
            return self._range.uniform(self._rng, self.shape, True) if whole else None
        if self._whole:
            whole = range_of(self.dtype) if self._is_key and whole and whole.low < 0 else whole
            return whole.uniform(self._rng, self.shape, True) if whole else None
        values = self._rng.standard_normal(self.shape) * min(size, range_of(self.dtype).high / 64)
        return sign * abs(values) if sign else values

    def fitted(self, values: np.ndarray) -> np.ndarray:
        values = self._range.resample_outside(np.asarray(values), self._rng, self._whole)
        values = np.clip(values, *range_of(self.dtype))
        if self.dtype.kind == "c":
            values = values + 1j * self._rng.permutation(values.ravel()).reshape(self.shape)
        return np.asarray(values).astype(self.dtype)


class _Recipe(NamedTuple):
    label: str
    draw: Callable[[_Input], np.ndarray | None]
    is_mild: bool = True
    is_exact: bool = False


def _recipes(inputs: list[_Input]) -> Iterator[_Recipe]:
    """One of each kind after another, since a slow model has time only for the first."""
    part = functools.partial
    needed = max(-(-len(x.edges) // max(x.size, 1)) for x in inputs)
    sweeps = range(min(needed + 1, _MOST_SWEEPS))
    intervals = range(min(max(len(x.edges) for x in inputs), _MOST_INTERVALS))
    rounds = min(-(-_FEW_ELEMENTS // max(max(x.size for x in inputs), 1)), _MOST_ROUNDS)
    where = "the model's thresholds and tables"
    kinds = [
        [_Recipe(f"inputs across {where}", part(_Input.across, sweep=n)) for n in sweeps],
        [
            _Recipe(
                f"{['', 'positive ', 'negative '][sign]}inputs of magnitude {size:g}",
                part(_Input.of_size, size=size, sign=sign, whole=whole),
                _SMALLEST_MILD <= size <= _LARGEST_MILD,
            )
            for size, sign, whole in _MAGNITUDES * rounds
        ],
        [
            _Recipe(f"inputs at {where}", part(_Input.at_points, sweep=n), True, True)
            for n in sweeps
        ],
        [_Recipe(f"inputs between {where}", part(_Input.inside, turn=n)) for n in intervals],
    ]
    return filter(None, itertools.chain(*itertools.zip_longest(*kinds)))


class Probes:
    """For one entry."""

    def __init__(self, entry: Entry) -> None:
        self.entry = entry

    @functools.cached_property
    def _landmarks(self) -> dict[str, Landmarks]:
        return landmarks(self.entry)

    def at(self, sizes: Assignment) -> Iterator[Draw]:
        entry, rng = self.entry, np.random.default_rng(0)
        inputs = {n: _Input(n, entry, found, sizes, rng) for n, found in self._landmarks.items()}
        for number, recipe in enumerate(_recipes([*inputs.values()]) if inputs else ()):
            drawn = {name: recipe.draw(x) for name, x in inputs.items()}
            feeds = {name: inputs[name].fitted(x) for name, x in drawn.items() if x is not None}
            if not feeds:
                continue
            label = recipe.label
            if all(not dtypes.is_inexact(x.dtype) for x in feeds.values()) and "magnitude" in label:
                label = "larger integers"
            if len(feeds) < len(inputs):
                feeds = random_feeds(entry, sizes, 2 + number, gentle=number % 2 == 1) | feeds
            yield Draw(label, feeds, recipe.is_mild, recipe.is_exact)
