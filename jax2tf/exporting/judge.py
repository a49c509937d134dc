"""Deciding whether a difference from JAX is the export's fault, or lies in JAX's own rounding."""

import collections
import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import jax
import numpy as np

from jax2tf import dtypes
from jax2tf.backends.common.interface import Sample, Samples, in_sequence
from jax2tf.exporting import verification
from jax2tf.exporting.answers import turns_allowed
from jax2tf.exporting.oracle import FailedCheck, Oracle, moved
from jax2tf.exporting.probing import Probe
from jax2tf.exporting.tolerances import Tolerances
from jax2tf.exporting.verification import Error
from jax2tf.frontend.entry import Entry
from jax2tf.frontend.inputs import Feeds

# How far, as a share of the tolerance, inputs are moved in search of ties; and how many times.
_TIE_WIDTH, _TIE_PAIRS = 1 / 30, 8
# How often JAX is run with other rounding errors, and how far a probe's inputs are moved for that.
_DRAWS, _NUDGE = 16, 2e-6
# The export may be this many times as far from JAX as JAX is from itself.
_MARGIN = 4
# A few draws do not show every element that can move. Of those that did, this share may be added;
# or, in a small output, one for each difference that is explained.
_UNLUCKY, _FEW = 0.1, 4
# An element that moves by this share of its size says nothing of the export.
_NO_DIGIT_LEFT = 0.25
_SMALLEST_INPUT_SCALE = 1e-3


class Verdict(NamedTuple):
    # By output. Those that are above their tolerance are the export's fault.
    errors: dict[str, Error]
    tolerances: dict[str, float]
    # False if JAX's own answer is too uncertain for some output to be judged.
    is_stable: bool
    # By output, the number of close calls.
    ties: dict[str, int]


class _Spread:
    """How far each element of one output has moved among JAX's own answers."""

    def __init__(
        self, sample: Sample, name: str, got: np.ndarray, tolerance: float, least_scale: float = 0.0
    ) -> None:
        want = sample.expected[name]
        self._unit = max(verification.scale(want), least_scale)
        relative, self._gap = verification.gaps(got, want, self._unit)
        # Up to this size, a value may be what is left where terms of the inputs' size cancel.
        self._residue = tolerance * max(verification.input_scale(sample), _SMALLEST_INPUT_SCALE)
        self._want, self._tolerance = want, tolerance
        self.wrong = relative > tolerance
        self._spread, self._relative = np.zeros(want.shape), np.zeros(want.shape)

    def add(self, other: np.ndarray) -> None:
        relative, absolute = verification.gaps(other, self._want, self._unit)
        self._spread = np.maximum(self._spread, absolute)
        self._relative = np.maximum(self._relative, relative)

    def explains(self) -> bool:
        is_lost = (self._relative > _NO_DIGIT_LEFT) & (self._spread > self._residue)
        left = self._gap[self.wrong & ~is_lost & (self._gap > _MARGIN * self._spread)]
        moving = _MARGIN * self._relative > self._tolerance
        explained = int(np.count_nonzero(self.wrong)) - left.size
        is_few = left.size <= max(_UNLUCKY * int(np.count_nonzero(moving)), min(explained, _FEW))
        return bool(is_few and (left <= _MARGIN * self._spread[moving].max(initial=0)).all())

    @property
    def is_small(self) -> bool:
        return bool(self._gap[self.wrong].max() <= self._residue)


class Judge:
    """`calls` are a sample, after those that made the state which it starts from."""

    def __init__(self, oracles: Mapping[Entry, Oracle], tolerances: Tolerances) -> None:
        self._oracles, self.tolerances = oracles, tolerances

    def of_sample(self, calls: Samples, got: Feeds) -> Verdict:
        sample, ties, is_stable = calls[-1], {}, True
        errors, limits = verification.compare(got, sample.expected), self.tolerances[sample.entry]
        for name in self._in_doubt(sample, got, errors):
            want = sample.expected[name]
            spread = _Spread(sample, name, got[name], limits[name])
            is_real = all(call.given_by_user for call in calls)
            is_residue = spread.is_small
            if is_residue and _explain({name: spread}, self._rounded_otherwise(calls)):
                resolved = np.where(spread.wrong, got[name].astype(want.dtype), want)
                errors[name] = verification.difference(got[name], resolved)
            elif (tied := self._with_ties_resolved(calls, name, got[name])) is not None:
                errors[name] = verification.difference(got[name], tied)
                ties[name] = int(spread.wrong.sum())
            elif not (is_real or is_residue) and (
                _explain({name: spread}, self._rounded_otherwise(calls))
            ):
                errors[name], is_stable = Error(), False
            else:
                break
        return Verdict(errors, limits, is_stable, ties)

    def of_probe(self, probe: Probe, calls: Samples, got: Feeds) -> Verdict:
        sample = calls[-1]
        got = _without_undefined(got, sample.expected)
        errors = verification.compare(got, sample.expected, probe.least_scales)
        limits = self.tolerances[sample.entry]
        names = self._in_doubt(sample, got, errors)
        spreads = {
            n: _Spread(sample, n, got[n], limits[n], probe.least_scales.get(n, 0.0)) for n in names
        }
        if names and _explain(spreads, self._uncertain(probe, calls)):
            return Verdict(errors | dict.fromkeys(names, Error()), limits, False, {})
        return Verdict(errors, limits, True, {})

    def is_fragile(self, probe: Probe) -> bool:
        """Whether a rounding error can make JAX fail a check, or keep a loop from ending."""
        try:
            for seed in range(_DRAWS):
                if self._replayed(probe.calls, _NUDGE, seed, rounding=(seed, True))[1]:
                    return True
        except FailedCheck:
            return True
        return False

    def _in_doubt(self, sample: Sample, got: Feeds, errors: Mapping[str, Error]) -> list[str]:
        """No rounding explains a shape, and a tolerance of 0 asks for JAX's very numbers."""
        limits = self.tolerances[sample.entry]
        return [
            name
            for name, want in sample.expected.items()
            if 0 < limits[name] < errors[name].relative and got[name].shape == want.shape
        ]

    def _replayed(
        self,
        calls: Samples,
        distance: float = 0.0,
        seed: int = 0,
        *,
        rounding: tuple[int, bool] | None = None,
        weights: bool = False,
    ) -> tuple[Feeds, bool]:
        """JAX's last answer with the inputs moved, and whether a loop had to be stopped."""
        rng, stopped = np.random.default_rng(seed), []
        most_turns = turns_allowed(max(call.turns for call in calls))
        arrays = calls[0].entry.parameters.arrays
        arrays = [_placed_like(moved(x, distance, rng), x) for x in arrays] if weights else arrays

        def run(entry: Entry, feeds: Feeds) -> Feeds:
            near = (
                {name: moved(x, distance, rng) for name, x in feeds.items()} if distance else feeds
            )
            answer = self._oracles[entry].run(near, arrays, most_turns, rounding)
            stopped.append(answer.turns >= most_turns)
            return answer.outputs

        ((_, outputs),) = collections.deque(in_sequence(calls, run), maxlen=1)
        return outputs, any(stopped)

    def _rounded_otherwise(self, calls: Samples) -> Iterator[Feeds]:
        for seed in range(_DRAWS):
            try:
                yield self._replayed(calls, rounding=(seed, False))[0]
            except FailedCheck:  # A solver may not converge among that much noise.
                with contextlib.suppress(FailedCheck):
                    yield self._replayed(calls, _NUDGE, seed)[0]

    def _uncertain(self, probe: Probe, calls: Samples) -> Iterator[Feeds | None]:
        """None where JAX refuses. Moving the inputs comes first, as it needs no compilation."""
        has_floats = any(dtypes.is_inexact(x.dtype) for x in calls[-1].feeds.values())
        distance = _NUDGE if has_floats and not probe.is_exact else 0.0
        try:
            for seed in range(_DRAWS if distance else 0):
                yield self._replayed(calls, distance * (-1) ** seed, seed // 2)[0]
            for seed in range(_DRAWS):
                yield self._replayed(calls, distance, seed, rounding=(seed, True))[0]
        except FailedCheck:
            yield None

    def _with_ties_resolved(self, calls: Samples, name: str, got: np.ndarray) -> np.ndarray | None:
        """JAX's answer with close calls decided as in `got`; None if others differ too.

        An argmax, a comparison or a sampled token can go either way on a rounding error. A value
        is a close call only if JAX itself gives it when the inputs and weights move by that much.
        """
        want, limit = calls[-1].expected[name], self.tolerances[calls[-1].entry][name]
        wrong, resolved = verification.gaps(got, want)[0] > limit, want
        # In opposite pairs, so that one of each pair crosses any tie that lies close.
        for draw in range(2 * _TIE_PAIRS):
            distance = limit * _TIE_WIDTH * (-1) ** draw
            with contextlib.suppress(FailedCheck):
                other = self._replayed(calls, distance, draw // 2, weights=True)[0][name]
                # A jump, and not a drift, which would only stretch the tolerance.
                jumped = verification.gaps(other, want)[0] > limit
                close = wrong & jumped & (verification.gaps(got, other)[0] <= limit)
                resolved, wrong = np.where(close, other, resolved), wrong & ~close
            if not wrong.any():
                return resolved
        return None


def _explain(spreads: Mapping[str, _Spread], answers: Iterable[Feeds | None]) -> bool:
    for answer in answers:
        if answer is None:
            return True
        for name, spread in spreads.items():
            spread.add(answer[name])
        if all(spread.explains() for spread in spreads.values()):
            return True
    return False


def _placed_like(array: np.ndarray, old: object) -> object:
    return jax.device_put(array, old.sharding) if isinstance(old, jax.Array) else array


def _without_undefined(got: Feeds, expected: Feeds) -> Feeds:
    """Where JAX has NaN or overflows, a probe has left the model's domain and is not judged."""
    got = dict(got)
    for name, want in expected.items():
        if dtypes.is_inexact(want.dtype) and name in got and got[name].shape == want.shape:
            got[name] = np.where(np.isfinite(want), got[name], want.astype(got[name].dtype))
    return got
