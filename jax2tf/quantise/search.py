"""Finding, by trials on the real runtime, which layers have to be wider to meet the budget."""

import heapq
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from jax2tf.quantise.candidates import Layer, Precisions
from jax2tf.quantise.planner import Planner
from jax2tf.quantise.recipe import BITS, FULL

# The trials of sensitivity write this many weights in all, within these numbers of trials.
_WEIGHTS_TRIED, _FEWEST_TRIALS, _MOST_TRIALS = 4e9, 16, 160
_CAREFUL_ROUNDS, _MARGIN, _RUINED = 12, 0.9, 1e3


class Score(NamedTuple):
    # The root mean square error of the worst output, over its standard deviation.
    error: float
    # What is limited, over its limit.
    excess: float


class Solution(NamedTuple):
    precisions: Precisions
    # The error that each layer gives the outputs at its first choice. Empty if all choices held.
    sensitivities: dict[Layer, float]


# Given layers, even none, it only has to tell their effect, and may use fewer examples.
Trial = Callable[[Precisions, Sequence[Layer] | None], Score]


def search(planner: Planner, trial: Trial, progress: Callable[[str], None]) -> Solution:
    precisions = planner.first_choices()
    if (result := trial(precisions, None)).excess <= 1:
        return Solution(precisions, {})
    wider = _one_step_wider(precisions)
    floor = trial(wider, ()).error
    # Against a background that is still narrow, a trial is several times quicker.
    is_quiet = floor < result.error / 3
    background = (wider, floor) if is_quiet else (dict.fromkeys(precisions, FULL), 0.0)
    sensitivities = _sensitivities(planner, trial, *background, progress)

    def scaled(layer: Layer, precision: str) -> float:
        first = planner.error(layer, layer.choices[0]) ** 2 + 1e-20
        return sensitivities[layer] * min(planner.error(layer, precision) ** 2 / first, 1)

    # A layer's own errors tell only roughly what a wider type spares; that trial has measured it.
    trust = min(floor**2 / (sum(itertools.starmap(scaled, wider.items())) + 1e-30), 1)

    def expected(layer: Layer, precision: str) -> float:
        return scaled(layer, precision) * (1 if precision == layer.choices[0] else trust)

    for number in itertools.count(1):
        if result.excess <= 1 or all(
            precisions[layer] == layer.choices[-1] for layer in precisions
        ):
            break
        if number <= _CAREFUL_ROUNDS:
            _widen(
                precisions, expected, planner.policy.slowdown, max(_MARGIN / result.excess**2, 0.1)
            )
        else:
            precisions = _one_step_wider(precisions)
        wide = sum(precisions[layer] != layer.choices[0] for layer in precisions)
        progress(f"Trying {wide} of {len(precisions)} layers in wider types")
        result = trial(precisions, None)
    return Solution(precisions, {layer: math.sqrt(x) for layer, x in sensitivities.items()})


def _one_step_wider(precisions: Precisions) -> dict[Layer, str]:
    return {
        layer: (*layer.choices, layer.choices[-1])[layer.choices.index(x) + 1]
        for layer, x in precisions.items()
    }


def _sensitivities(
    planner: Planner,
    trial: Trial,
    background: Precisions,
    floor: float,
    progress: Callable[[str], None],
) -> dict[Layer, float]:
    """Squared, so that they add up. The stretch that costs most is halved, again and again."""
    layers = [layer for layer in planner.layers if layer.choices[0] != FULL]
    size = sum(layer.size for layer in layers)
    trials = min(max(_WEIGHTS_TRIED / (size + 1), _FEWEST_TRIALS), _MOST_TRIALS, 2 * len(layers))
    count = itertools.count(1)

    def measured(start: int, end: int) -> tuple[float, int, int]:
        progress(f"Measuring what each layer costs: trial {next(count)} of at most {trials:.0f}")
        error = trial(
            {**background, **{p: p.choices[0] for p in layers[start:end]}}, layers[start:end]
        ).error
        return -max(min(error, _RUINED) ** 2 - floor**2, 0), start, end

    stretches = len(layers) if len(layers) <= trials else int(trials) // 2
    edges = [len(layers) * i // max(stretches, 1) for i in range(stretches + 1)]
    heap, done = sorted(itertools.starmap(measured, itertools.pairwise(edges))), []
    for _ in range(int(trials - stretches) // 2):
        while heap and heap[0][2] - heap[0][1] == 1:
            done.append(heapq.heappop(heap))
        if heap:
            _, start, end = heapq.heappop(heap)
            for half in itertools.pairwise([start, (start + end) // 2, end]):
                heapq.heappush(heap, measured(*half))
    sensitivities = dict.fromkeys(planner.layers, 0.0)
    for effect, start, end in heap + done:
        own = {
            layer: planner.error(layer, layer.choices[0]) ** 2 + 1e-20
            for layer in layers[start:end]
        }
        # Where the outputs are integers, a layer alone may change none of them.
        sensitivities |= {p: -effect * x / sum(own.values()) + 1e-4 * x for p, x in own.items()}
    return sensitivities


def _cost(layer: Layer, precision: str, slowdown: Mapping[str, float]) -> float:
    return (layer.size + 1024) * (BITS[precision] * bool(layer.size) + slowdown.get(precision, 0))


def _widen(
    precisions: dict[Layer, str],
    expected: Callable[[Layer, str], float],
    slowdown: Mapping[str, float],
    share: float,
) -> None:
    """In place, until that share of the squared error should be left; cheapest steps first."""

    def best_step(layer: Layer) -> tuple[float, str]:
        now = precisions[layer]
        return max(
            (
                (expected(layer, now) - expected(layer, to))
                / (_cost(layer, to, slowdown) - _cost(layer, now, slowdown)),
                to,
            )
            for to in layer.choices[layer.choices.index(now) + 1 :]
        )

    left = sum(expected(layer, precision) for layer, precision in precisions.items())
    goal = share * left
    steps = {
        layer: best_step(layer) for layer in precisions if precisions[layer] != layer.choices[-1]
    }
    while steps:
        layer = max(steps, key=steps.__getitem__)
        left -= expected(layer, precisions[layer]) - expected(layer, steps[layer][1])
        precisions[layer] = steps.pop(layer)[1]
        if left <= goal:
            return
        if precisions[layer] != layer.choices[-1]:
            steps[layer] = best_step(layer)
