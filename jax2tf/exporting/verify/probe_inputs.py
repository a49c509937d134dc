"""Generating inputs that exercise a model: across its thresholds and tables, large and small."""

import itertools
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from jax2tf import dtypes
from jax2tf.exporting.verify.thresholds import Thresholds, find_thresholds
from jax2tf.frontend.entry import Entry
from jax2tf.frontend.input_ranges import InputRange, range_of
from jax2tf.frontend.inputs import Feeds
from jax2tf.frontend.random_inputs import DimSizes, random_feeds
from jax2tf.frontend.sizes import shape_at

# A magnitude and a sign for floats, where 0 is either sign; and a range for integers, if any.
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
_MAX_TYPICAL, _MIN_TYPICAL = 100, 1
_MAX_SWEEPS, _MAX_INTERVALS, _MAX_POINTS = 12, 8, 256
# With fewer elements than this in an input, each magnitude is drawn several times.
_FEW_ELEMENTS, _MAX_ROUNDS = 8, 3


class _Sampler:
    """Draws values for one input. A method returns None if it does not apply to this input.

    `points` are the thresholds, and `edges` bound the intervals between and just beyond them.
    """

    def __init__(
        self,
        name: str,
        entry: Entry,
        found: Thresholds,
        sizes: DimSizes,
        rng: np.random.Generator,
    ) -> None:
        shape, self.dtype = entry.own_inputs.types[name]
        self.shape = shape_at(shape, sizes)
        self.size, self._rng = int(np.prod(self.shape)), rng
        self._is_integer, self._is_key = (
            not dtypes.is_inexact(self.dtype),
            self.dtype == dtypes.UINT32,
        )
        self._range = entry.ranges.get(name, InputRange())
        lengths = shape_at(found.table_lengths, sizes)
        if name not in entry.ranges and self._is_integer and lengths:
            self._range = InputRange(0, max(min(lengths) - 1, 0))
        elif name not in entry.ranges and self._is_integer and self.dtype.itemsize < 4:
            self._range = range_of(self.dtype)
        points = np.array([*found.points, *self._range])
        # Larger ones are masks, or the ends of a type that a cast is clipped to.
        points = points[abs(points) < (2**30 if self._is_integer else 1e12)]
        points = np.unique(points.round() if self._is_integer else points)
        points = points[(points >= self._range.low) & (points <= self._range.high)]
        kept = np.linspace(0, len(points) - 1, min(len(points), _MAX_POINTS)).astype(int)
        self.points: np.ndarray = points[kept]
        self.edges = self._edges()

    def _edges(self) -> np.ndarray:
        if not self.points.size:
            return self.points
        low, high = self.points[[0, -1]]
        margin = (high - low) / 2 or abs(low) / 2 or 1
        margin = max(margin, 3) if self._is_integer else margin
        return np.unique(np.clip([low - margin, *self.points, high + margin], *self._range))

    def _cycle(self, count: int, sweep: int) -> np.ndarray:
        """An index below `count` for each element, such that successive sweeps leave none out."""
        order = np.random.default_rng(0).permutation(count)
        chosen = order[(np.arange(self.size) + sweep * self.size) % count]
        return self._rng.permutation(chosen).reshape(self.shape)

    def _between(self, intervals: np.ndarray) -> np.ndarray:
        values = self._rng.uniform(self.edges[intervals], self.edges[intervals + 1], self.shape)
        return np.round(values) if self._is_integer else np.asarray(values)

    def across(self, sweep: int) -> np.ndarray | None:
        """Values spread over the intervals."""
        if len(self.edges) < 2:
            return None
        return self._between(self._cycle(len(self.edges) - 1, sweep))

    def at_points(self, sweep: int) -> np.ndarray | None:
        """Values of which some are thresholds, and the rest spread over the intervals."""
        if (others := self.across(sweep)) is None:
            return None
        # Not throughout, since a matrix of equal elements has no one factorisation.
        is_point = np.arange(self.size).reshape(self.shape) < max(len(self.points), self.size // 4)
        is_point = self._rng.permutation(is_point.ravel()).reshape(self.shape)
        values = self.points[self._cycle(len(self.points), sweep)]
        return np.where(is_point, values, others)

    def inside(self, sweep: int) -> np.ndarray | None:
        """Values that all lie in one interval, as a test of their sum or of all of them needs."""
        if (count := len(self.edges) - 1) < 1:
            return None
        if self.dtype == dtypes.BOOL:
            return np.full(self.shape, 1 - sweep % 2)
        return self._between(np.array(sweep * max(count // _MAX_INTERVALS, 1) % count))

    def of_magnitude(
        self, size: float, sign: int, integers: InputRange | None
    ) -> np.ndarray | None:
        if self._is_integer and self._range.is_finite:
            return self._range.uniform(self._rng, self.shape, True) if integers else None
        if self._is_integer:
            integers = (
                range_of(self.dtype) if self._is_key and integers and integers.low < 0 else integers
            )
            return integers.uniform(self._rng, self.shape, True) if integers else None
        values = self._rng.standard_normal(self.shape) * min(size, range_of(self.dtype).high / 64)
        return sign * abs(values) if sign else values

    def cast(self, values: np.ndarray) -> np.ndarray:
        """The values, brought into the input's range and dtype."""
        values = self._range.resample_outside(np.asarray(values), self._rng, self._is_integer)
        values = np.clip(values, *range_of(self.dtype))
        if self.dtype.kind == "c":
            values = values + 1j * self._rng.permutation(values.ravel()).reshape(self.shape)
        return np.asarray(values).astype(self.dtype)


class Strategy(NamedTuple):
    """A way to draw each input's values."""

    label: str
    draw: Callable[[_Sampler], np.ndarray | None]
    is_typical: bool = True  # Whether they could be real inputs, as far as is known.
    # Whether they are thresholds exactly, so that moving them by a rounding error excuses nothing.
    is_on_thresholds: bool = False


def _strategies(inputs: list[_Sampler]) -> Iterator[Strategy]:
    """Yield the kinds of strategy interleaved, since a slow model has time only for a few."""
    needed = max(-(-len(x.edges) // max(x.size, 1)) for x in inputs)
    sweeps = range(min(needed + 1, _MAX_SWEEPS))
    intervals = range(min(max(len(x.edges) for x in inputs), _MAX_INTERVALS))
    rounds = min(-(-_FEW_ELEMENTS // max(max(x.size for x in inputs), 1)), _MAX_ROUNDS)
    where = "the model's thresholds and tables"
    across = [Strategy(f"inputs across {where}", partial(_Sampler.across, sweep=n)) for n in sweeps]
    magnitudes = [
        Strategy(
            f"{['', 'positive ', 'negative '][sign]}inputs of magnitude {size:g}",
            partial(_Sampler.of_magnitude, size=size, sign=sign, integers=integers),
            is_typical=_MIN_TYPICAL <= size <= _MAX_TYPICAL,
        )
        for size, sign, integers in _MAGNITUDES * rounds
    ]
    at = [
        Strategy(f"inputs at {where}", partial(_Sampler.at_points, sweep=n), is_on_thresholds=True)
        for n in sweeps
    ]
    inside = [
        Strategy(f"inputs between {where}", partial(_Sampler.inside, sweep=n)) for n in intervals
    ]
    return filter(None, itertools.chain(*itertools.zip_longest(across, magnitudes, at, inside)))


class InputGenerator:
    """Generates inputs for one entry. Its thresholds are found on first use."""

    def __init__(self, entry: Entry) -> None:
        self._entry = entry

    @cached_property
    def _thresholds(self) -> dict[str, Thresholds]:
        return find_thresholds(self._entry)

    def typical(self, sizes: DimSizes, seed: int) -> Iterator[Feeds]:
        """Yield random inputs, then others that could be real, for a model that refuses those."""
        yield from (random_feeds(self._entry, sizes, seed, gentle) for gentle in (False, True))
        yield from (feeds for strategy, feeds in self.probes(sizes) if strategy.is_typical)

    def probes(self, sizes: DimSizes) -> Iterator[tuple[Strategy, Feeds]]:
        """Yield the inputs for the probes of values."""
        entry, rng = self._entry, np.random.default_rng(0)
        inputs = {n: _Sampler(n, entry, found, sizes, rng) for n, found in self._thresholds.items()}
        for number, strategy in enumerate(_strategies([*inputs.values()]) if inputs else ()):
            drawn = {name: strategy.draw(x) for name, x in inputs.items()}
            feeds = {name: inputs[name].cast(x) for name, x in drawn.items() if x is not None}
            if not feeds:
                continue
            has_floats = any(dtypes.is_inexact(x.dtype) for x in feeds.values())
            if "magnitude" in strategy.label and not has_floats:
                strategy = strategy._replace(label="larger integers")
            if len(feeds) < len(inputs):
                feeds = random_feeds(entry, sizes, 2 + number, gentle=number % 2 == 1) | feeds
            yield strategy, feeds
