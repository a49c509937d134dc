"""Finding, by trials on the real runtime, which layers have to be wider to meet the budget.

The number of trials does not depend on the number of layers, so the time is linear in that.
"""

import heapq
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from jax2tf.quantise.candidates import Layer, Precisions
from jax2tf.quantise.planner import Planner
from jax2tf.quantise.recipe import BITS, FULL

# Sensitivity gets a trial for each so many weights of the average layer, since a large layer is
# worth measuring alone. All those trials together write at most the second number of weights.
_WEIGHTS_FOR_A_TRIAL, _MOST_WEIGHTS_WRITTEN = 2048, 4e9
_FEWEST_TRIALS, _MOST_TRIALS = 16, 160
# After so many rounds that widen just enough, each further one widens every layer.
_CAREFUL_ROUNDS = 12
_MARGIN, _LARGEST_ERROR = 0.9, 1e3


class Score(NamedTuple):
    # The relative error of the worst output.
    error: float
    # What is limited, over its limit.
    excess: float


class Solution(NamedTuple):
    precisions: Precisions
    # The error that each layer gives the outputs at its first choice. Empty if all choices held.
    sensitivities: dict[Layer, float]


# Writes the model in these precisions and scores it. Given the layers under test, even none, it
# only has to tell their effect, and may use fewer inputs.
Trial = Callable[[Precisions, Sequence[Layer] | None], Score]
# The squared error that a layer is expected to give the outputs in a precision.
_Estimate = Callable[[Layer, str], float]


def search(
    planner: Planner, score: Score, trial: Trial, progress: Callable[[str], None]
) -> Solution:
    """Widen layers until a trial meets the budget. `score` is that of all their first choices."""
    precisions = planner.first_choices()
    if score.excess <= 1:
        return Solution(precisions, {})
    widest = {layer: layer.choices[-1] for layer in precisions}
    if planner.io_dtype is not None and trial(widest, None).excess > 1:
        return Solution(widest, {})  # Without floats to fall back on, no choice meets the budget.
    wider = _one_step_wider(precisions)
    floor = trial(wider, ()).error
    # Against a background that is still quantised, a trial is several times quicker.
    is_quiet = floor < score.error / 3
    background = (wider, floor) if is_quiet else (dict.fromkeys(precisions, FULL), 0.0)
    squared = squared_sensitivities(planner, trial, precisions, *background, progress)

    def scaled(layer: Layer, precision: str) -> float:
        first = planner.error(layer, layer.choices[0]) ** 2 + 1e-20
        return squared[layer] * min(planner.error(layer, precision) ** 2 / first, 1)

    # A layer's own errors tell only roughly what a wider type spares; that trial has measured it.
    trust = min(floor**2 / (sum(itertools.starmap(scaled, wider.items())) + 1e-30), 1)

    def expected(layer: Layer, precision: str) -> float:
        return scaled(layer, precision) * (1 if precision == layer.choices[0] else trust)

    for number in itertools.count(1):
        if score.excess <= 1 or precisions == (wider := _one_step_wider(precisions)):
            break
        if number <= _CAREFUL_ROUNDS:
            share = max(_MARGIN / min(score.excess, _LARGEST_ERROR) ** 2, 0.1)
            _widen(precisions, expected, planner.policy.slowdown, share)
        else:
            precisions = wider
        count = sum(precision != layer.choices[0] for layer, precision in precisions.items())
        progress(f"Trying {count} of {len(precisions)} layers in wider types")
        score = trial(precisions, None)
    return Solution(precisions, {layer: math.sqrt(x) for layer, x in squared.items()})


def _one_step_wider(precisions: Precisions) -> dict[Layer, str]:
    return {
        layer: (*layer.choices, layer.choices[-1])[layer.choices.index(precision) + 1]
        for layer, precision in precisions.items()
    }


class _Group(NamedTuple):
    """Neighbouring layers. In a heap, the group with the largest effect comes first."""

    minus_effect: float
    start: int
    end: int


def squared_sensitivities(
    planner: Planner,
    trial: Trial,
    tested: Precisions,
    background: Precisions,
    floor: float,
    progress: Callable[[str], None],
) -> dict[Layer, float]:
    """The squared error that each layer alone gives the outputs, in its `tested` precision.

    The others are as in `background`, whose own error is `floor`.
    Layers are measured in groups, and the costliest group is halved while trials are left.
    """
    layers = [layer for layer in planner.layers if tested[layer] != FULL]
    size = sum(layer.size for layer in layers) + 1
    worth = min(size / (len(layers) + 1) / _WEIGHTS_FOR_A_TRIAL, _MOST_WEIGHTS_WRITTEN / size)
    trials, done = min(int(max(worth, _FEWEST_TRIALS)), _MOST_TRIALS, len(layers)), 0

    def measure(start: int, end: int) -> _Group:
        nonlocal done
        progress(f"Measuring what each layer costs: trial {(done := done + 1)} of at most {trials}")
        first = {layer: tested[layer] for layer in layers[start:end]}
        error = min(trial({**background, **first}, layers[start:end]).error, _LARGEST_ERROR)
        return _Group(-max(error**2 - floor**2, 0), start, end)

    count = trials if trials == len(layers) else trials // 3
    edges = [len(layers) * i // max(count, 1) for i in range(count + 1)]
    heap, singles = sorted(itertools.starmap(measure, itertools.pairwise(edges))), []
    while heap and done + 2 <= trials:
        whole = heapq.heappop(heap)
        if whole.end - whole.start == 1:
            singles.append(whole)
            continue
        heapq.heappush(heap, left := measure(whole.start, (whole.start + whole.end) // 2))
        # Effects add up only while they are small, so this saves a trial only beside a quiet half.
        rest = _Group(whole.minus_effect - left.minus_effect, left.end, whole.end)
        is_quiet = left.minus_effect > whole.minus_effect / 10
        heapq.heappush(heap, rest if is_quiet else measure(left.end, whole.end))
    found = dict.fromkeys(planner.layers, 0.0)
    for minus_effect, start, end in heap + singles:
        own = {x: planner.error(x, tested[x]) ** 2 + 1e-20 for x in layers[start:end]}
        # Where the outputs are integers, a layer alone may change none of them.
        factor = 1e-4 - minus_effect / sum(own.values())
        found |= {layer: factor * error for layer, error in own.items()}
    return found


def _widen(
    precisions: dict[Layer, str], expected: _Estimate, slowdown: Mapping[str, float], share: float
) -> None:
    """Widen layers in place, best value first, until `share` of the squared error is left."""
    layers, steps = list(precisions), list[tuple[float, int, str]]()

    def cost(layer: Layer, precision: str) -> float:
        bits = BITS[precision] * bool(layer.size) + slowdown.get(precision, 0)
        return (layer.size + 1024) * bits

    def offer_step(place: int) -> None:
        layer, options = layers[place], []
        now = precisions[layer]
        for to in layer.choices[layer.choices.index(now) + 1 :]:
            price = max(cost(layer, to) - cost(layer, now), 1)
            options.append(((expected(layer, to) - expected(layer, now)) / price, place, to))
        if options:
            heapq.heappush(steps, min(options))

    for place in range(len(layers)):
        offer_step(place)
    surplus = (1 - share) * sum(itertools.starmap(expected, precisions.items()))
    while steps:
        _, place, to = heapq.heappop(steps)
        layer = layers[place]
        surplus -= expected(layer, precisions[layer]) - expected(layer, to)
        precisions[layer] = to
        if surplus <= 0:
            return
        offer_step(place)
