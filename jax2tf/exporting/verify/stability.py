"""Deciding whether a difference from JAX is the export's fault, or lies in JAX's own rounding.

After a difference above the tolerance, JAX is run again with other rounding errors or slightly
perturbed inputs. If it then differs from itself as much, the difference is excused.
"""

import collections
import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import jax
import numpy as np

from jax2tf import dtypes
from jax2tf.backends.common.interface import Sample, Samples, in_sequence
from jax2tf.exporting.verify import compare
from jax2tf.exporting.verify.compare import Difference
from jax2tf.exporting.verify.probes import Probe
from jax2tf.exporting.verify.reference import FailedCheck, Reference, iteration_limit
from jax2tf.exporting.verify.rounding import Noise
from jax2tf.frontend import compat
from jax2tf.frontend.entry import Entry
from jax2tf.frontend.inputs import Feeds
from jax2tf.frontend.trees import Tree

# In search of ties: how far inputs are perturbed, as a share of the tolerance, and how many times.
_TIE_WIDTH, _TIE_PAIRS = 1 / 30, 8
# How often JAX is run with other rounding errors, and how far a probe's inputs are perturbed.
_REPLAYS, _PERTURBATION = 16, 2e-6
# The export may be this many times as far from JAX as JAX is from itself.
_MARGIN = 4
# A few replays do not show every element that can move. So some may stay unexplained: this share of
# those that moved; or, in a small output, one for each that is explained, up to this count.
_UNEXPLAINED_SHARE, _UNEXPLAINED_COUNT = 0.1, 4
# An element that moves by this share of its size has no reliable digit.
_NO_DIGIT_LEFT = 0.25
_MIN_INPUT_SCALE = 1e-3


class Verdict(NamedTuple):
    """The differences on one call that are left once JAX's own instability is allowed for."""

    errors: dict[str, Difference]  # By output. Any above its tolerance is the export's fault.
    is_stable: bool  # False if JAX's own result is too uncertain for some output to be compared.
    ties: dict[str, int]  # By output, the number of elements that were excused as ties.


class Replay:
    """Runs a sequence of calls in JAX again. The last call is the one in question."""

    def __init__(self, calls: Samples, references: Mapping[Entry, Reference]) -> None:
        self.calls, self.sample, self._references = calls, calls[-1], references

    def run(
        self,
        distance: float = 0.0,
        seed: int = 0,
        noise: Noise | None = None,
        *,
        weights: bool = False,
    ) -> tuple[Feeds, bool]:
        """Return the last call's outputs, and whether a loop had to be stopped.

        The inputs, and with `weights` those too, are perturbed by the fraction `distance`.
        """
        rng, stopped = np.random.default_rng(seed), []
        limit = iteration_limit(max(call.iterations for call in self.calls))
        arrays = self.sample.entry.parameters.arrays
        if weights:
            arrays = [_sharded_like(_perturb(x, distance, rng), x) for x in arrays]

        def call(entry: Entry, feeds: Feeds) -> Feeds:
            if distance:
                feeds = {name: _perturb(x, distance, rng) for name, x in feeds.items()}
            result = self._references[entry].run(feeds, arrays, limit, noise)
            stopped.append(result.iterations >= limit)
            return result.outputs

        ((_, outputs),) = collections.deque(in_sequence(self.calls, call), maxlen=1)
        return outputs, any(stopped)


def judge_sample(replay: Replay, got: Feeds, tolerances: Mapping[str, float]) -> Verdict:
    """Compare a sample's outputs, excusing cancellation, ties and ill-conditioned random inputs."""
    sample, ties, is_stable = replay.sample, {}, True
    errors = compare.compare_outputs(got, sample.expected)
    is_real = all(call.given_by_user for call in replay.calls)
    for name in _excusable(sample, got, errors, tolerances):
        want = sample.expected[name]
        spread = _JaxSpread(sample, name, got[name], tolerances[name])
        may_cancel = spread.is_within_cancellation()
        if may_cancel and _explains({name: spread}, _with_noise(replay)):
            excused = np.where(spread.wrong, got[name].astype(want.dtype), want)
            errors[name] = compare.difference(got[name], excused)
        elif (tied := _resolve_ties(replay, name, got[name], tolerances[name])) is not None:
            errors[name] = compare.difference(got[name], tied)
            ties[name] = int(spread.wrong.sum())
        elif not (is_real or may_cancel) and _explains({name: spread}, _with_noise(replay)):
            errors[name], is_stable = Difference(), False
        else:
            break
    return Verdict(errors, is_stable, ties)


def judge_probe(
    replay: Replay, probe: Probe, got: Feeds, tolerances: Mapping[str, float]
) -> Verdict:
    """Compare a probe's outputs where JAX's are finite, excusing any instability of JAX's."""
    sample = replay.sample
    got = compare.accept_where(got, sample.expected, lambda _, want: ~np.isfinite(want))
    errors = compare.compare_outputs(got, sample.expected, probe.min_scales)
    spreads = {
        name: _JaxSpread(sample, name, got[name], tolerances[name], probe.min_scales.get(name, 0.0))
        for name in _excusable(sample, got, errors, tolerances)
    }
    try:
        is_unstable = bool(spreads) and _explains(spreads, _with_extreme_noise(replay, probe))
    except FailedCheck:
        is_unstable = True
    excused = dict.fromkeys(spreads if is_unstable else (), Difference())
    return Verdict(errors | excused, not is_unstable, {})


def can_fail_in_jax(replay: Replay) -> bool:
    """Whether a rounding error can make JAX fail a check, or keep a loop from ending."""
    try:
        noises = (Noise(seed, extreme=True) for seed in range(_REPLAYS))
        return any(replay.run(_PERTURBATION, noise.seed, noise)[1] for noise in noises)
    except FailedCheck:
        return True


def _excusable(
    sample: Sample, got: Feeds, errors: Mapping[str, Difference], tolerances: Mapping[str, float]
) -> list[str]:
    """The outputs above their tolerance, unless that is 0 or their shape is wrong."""
    return [
        name
        for name, want in sample.expected.items()
        if 0 < tolerances[name] < errors[name].relative and got[name].shape == want.shape
    ]


class _JaxSpread:
    """How far each element of one output has moved among JAX's replays."""

    def __init__(
        self, sample: Sample, name: str, got: np.ndarray, tolerance: float, min_scale: float = 0.0
    ) -> None:
        self._want, self._tolerance = sample.expected[name], tolerance
        self._scale = max(compare.scale(self._want), min_scale)
        relative, self._error = compare.element_errors(got, self._want, self._scale)
        self.wrong = relative > tolerance
        # Up to this size, a value may be what is left where terms of the inputs' size cancel.
        self._residue = tolerance * max(compare.input_scale(sample), _MIN_INPUT_SCALE)
        self._absolute, self._relative = np.zeros(got.shape), np.zeros(got.shape)

    def add(self, replayed: np.ndarray) -> None:
        relative, absolute = compare.element_errors(replayed, self._want, self._scale)
        self._absolute = np.maximum(self._absolute, absolute)
        self._relative = np.maximum(self._relative, relative)

    def is_within_cancellation(self) -> bool:
        """Whether the export's errors are small enough to come from terms that cancel."""
        return bool(self._error[self.wrong].max() <= self._residue)

    def covers_errors(self) -> bool:
        """Whether JAX has moved about as far as the export is off, in nearly all elements."""
        no_digits = (self._relative > _NO_DIGIT_LEFT) & (self._absolute > self._residue)
        left = self._error[self.wrong & ~no_digits & (self._error > _MARGIN * self._absolute)]
        moved = _MARGIN * self._relative > self._tolerance
        explained = int(np.count_nonzero(self.wrong)) - left.size
        share = _UNEXPLAINED_SHARE * int(np.count_nonzero(moved))
        are_few = left.size <= max(share, min(explained, _UNEXPLAINED_COUNT))
        return bool(are_few and (left <= _MARGIN * self._absolute[moved].max(initial=0)).all())


def _explains(spreads: Mapping[str, _JaxSpread], replays: Iterable[Feeds]) -> bool:
    """Add replays to the spreads until these cover the export's errors; False if they never do."""
    for outputs in replays:
        for name, spread in spreads.items():
            spread.add(outputs[name])
        if all(spread.covers_errors() for spread in spreads.values()):
            return True
    return False


def _with_noise(replay: Replay) -> Iterator[Feeds]:
    """Yield JAX's outputs under other rounding errors."""
    for seed in range(_REPLAYS):
        try:
            yield replay.run(noise=Noise(seed))[0]
        except FailedCheck:  # A solver may not converge among that much noise.
            with contextlib.suppress(FailedCheck):
                yield replay.run(_PERTURBATION, seed)[0]


def _with_extreme_noise(replay: Replay, probe: Probe) -> Iterator[Feeds]:
    """Yield JAX's outputs on perturbed inputs, which needs no compilation, then with noise too."""
    has_floats = any(dtypes.is_inexact(x.dtype) for x in replay.sample.feeds.values())
    distance = _PERTURBATION if has_floats and not probe.is_on_thresholds else 0.0
    for seed in range(_REPLAYS if distance else 0):
        yield replay.run(distance * (-1) ** seed, seed // 2)[0]
    for seed in range(_REPLAYS):
        yield replay.run(distance, seed, Noise(seed, extreme=True))[0]


def _resolve_ties(
    replay: Replay, name: str, got: np.ndarray, tolerance: float
) -> np.ndarray | None:
    """JAX's output with its ties decided as in `got`; None if other elements differ too.

    An argmax, a comparison or a sampled token can go either way on a rounding error. An element is
    a tie only if JAX itself gives the export's value when the inputs and weights move by that much.
    """
    want = replay.sample.expected[name]
    wrong, resolved = compare.element_errors(got, want)[0] > tolerance, want
    # In opposite pairs, so that one of each pair crosses any tie that lies close.
    for attempt in range(2 * _TIE_PAIRS):
        distance = tolerance * _TIE_WIDTH * (-1) ** attempt
        with contextlib.suppress(FailedCheck):
            other = replay.run(distance, attempt // 2, weights=True)[0][name]
            # A jump, and not a drift, which would only stretch the tolerance.
            jumped = compare.element_errors(other, want)[0] > tolerance
            is_tie = wrong & jumped & (compare.element_errors(got, other)[0] <= tolerance)
            resolved, wrong = np.where(is_tie, other, resolved), wrong & ~is_tie
        if not wrong.any():
            return resolved
    return None


def _perturb(x: Tree, distance: float, rng: np.random.Generator) -> Tree:
    """Move each float up or down by the fraction `distance`, or leave it, at random."""
    if compat.key_impl(x) or not dtypes.is_inexact(x.dtype):
        return x
    size = math.copysign(max(abs(distance), float(jax.numpy.finfo(x.dtype).eps)), distance)
    noise = rng.integers(-1, 2, x.shape, np.int8) * np.float32(size)
    with np.errstate(invalid="ignore", over="ignore"):
        return np.asarray(np.asarray(x) + np.asarray(x) * noise).astype(x.dtype)


def _sharded_like(array: np.ndarray, old: object) -> Tree:
    return jax.device_put(array, old.sharding) if isinstance(old, jax.Array) else array
