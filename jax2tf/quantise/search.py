"""Finding, by trials on the real runtime, which parts have to be wider to meet the budget."""

import heapq
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jax2tf.quantise.plan import Levels, Part, Plan
from jax2tf.quantise.recipe import BITS, FULL

# The trials that blame parts write this many weights in all, within these numbers of trials.
_WEIGHTS_TRIED, _FEWEST_TRIALS, _MOST_TRIALS = 4e9, 16, 160
_CAREFUL_ROUNDS, _MARGIN, _RUINED = 12, 0.9, 1e3
# What slower arithmetic counts for, in bits a weight.
_SLOWDOWN = {"int4": 0.0, "int8": 0.0, "int16": 0.0, "uint8": 0.0, "dynamic": 0.5}
_SLOWDOWN_OF_FLOATS = 3.0


class Result(NamedTuple):
    # The root mean square error of the worst output, over its standard deviation.
    error: float
    # What is limited, over its limit.
    excess: float


class Outcome(NamedTuple):
    levels: Levels
    # The error that each part gives the outputs at its first choice. Empty if all choices held.
    effects: dict[Part, float]


# Given parts, even none, it only has to tell their effect, and may use fewer examples.
Trial = Callable[[Levels, Sequence[Part] | None], Result]


def search(plan: Plan, trial: Trial, progress: Callable[[str], None]) -> Outcome:
    levels = {part: part.ladder[0] for part in plan.parts}
    if (result := trial(levels, None)).excess <= 1:
        return Outcome(levels, {})
    wider = _one_step_wider(levels)
    floor = trial(wider, ()).error
    # Against a background that is still narrow, a trial is several times quicker.
    is_quiet = floor < result.error / 3
    background = (wider, floor) if is_quiet else (dict.fromkeys(levels, FULL), 0.0)
    effects = _effects(plan, trial, *background, progress)

    def scaled(part: Part, level: str) -> float:
        first = plan.error(part, part.ladder[0]) ** 2 + 1e-20
        return effects[part] * min(plan.error(part, level) ** 2 / first, 1)

    # A layer's own errors tell only roughly what a wider type spares; that trial has measured it.
    trust = min(floor**2 / (sum(itertools.starmap(scaled, wider.items())) + 1e-30), 1)

    def expected(part: Part, level: str) -> float:
        return scaled(part, level) * (1 if level == part.ladder[0] else trust)

    for number in itertools.count(1):
        if result.excess <= 1 or all(levels[part] == part.ladder[-1] for part in levels):
            break
        if number <= _CAREFUL_ROUNDS:
            _widen(levels, expected, max(_MARGIN / result.excess**2, 0.1))
        else:
            levels = _one_step_wider(levels)
        wide = sum(levels[part] != part.ladder[0] for part in levels)
        progress(f"Trying {wide} of {len(levels)} layers in wider types")
        result = trial(levels, None)
    return Outcome(levels, {part: math.sqrt(x) for part, x in effects.items()})


def _one_step_wider(levels: Levels) -> dict[Part, str]:
    return {
        part: (*part.ladder, part.ladder[-1])[part.ladder.index(x) + 1]
        for part, x in levels.items()
    }


def _effects(
    plan: Plan, trial: Trial, background: Levels, floor: float, progress: Callable[[str], None]
) -> dict[Part, float]:
    """Squared, so that they add up. The stretch that costs most is halved, again and again."""
    parts = [part for part in plan.parts if part.ladder[0] != FULL]
    size = sum(part.size for part in parts)
    trials = min(max(_WEIGHTS_TRIED / (size + 1), _FEWEST_TRIALS), _MOST_TRIALS, 2 * len(parts))
    count = itertools.count(1)

    def measured(start: int, end: int) -> tuple[float, int, int]:
        progress(f"Measuring what each layer costs: trial {next(count)} of at most {trials:.0f}")
        error = trial(
            {**background, **{p: p.ladder[0] for p in parts[start:end]}}, parts[start:end]
        ).error
        return -max(min(error, _RUINED) ** 2 - floor**2, 0), start, end

    stretches = len(parts) if len(parts) <= trials else int(trials) // 2
    edges = [len(parts) * i // max(stretches, 1) for i in range(stretches + 1)]
    heap, done = sorted(itertools.starmap(measured, itertools.pairwise(edges))), []
    for _ in range(int(trials - stretches) // 2):
        while heap and heap[0][2] - heap[0][1] == 1:
            done.append(heapq.heappop(heap))
        if heap:
            _, start, end = heapq.heappop(heap)
            for half in itertools.pairwise([start, (start + end) // 2, end]):
                heapq.heappush(heap, measured(*half))
    effects = dict.fromkeys(plan.parts, 0.0)
    for effect, start, end in heap + done:
        own = {part: plan.error(part, part.ladder[0]) ** 2 + 1e-20 for part in parts[start:end]}
        # Where the outputs are integers, a part alone may change none of them.
        effects |= {p: -effect * x / sum(own.values()) + 1e-4 * x for p, x in own.items()}
    return effects


def _cost(part: Part, level: str) -> float:
    return (part.size + 1024) * (
        BITS[level] * bool(part.size) + _SLOWDOWN.get(level, _SLOWDOWN_OF_FLOATS)
    )


def _widen(levels: dict[Part, str], expected: Callable[[Part, str], float], share: float) -> None:
    """In place, until that share of the squared error should be left; cheapest steps first."""

    def best_step(part: Part) -> tuple[float, str]:
        now = levels[part]
        return max(
            ((expected(part, now) - expected(part, to)) / (_cost(part, to) - _cost(part, now)), to)
            for to in part.ladder[part.ladder.index(now) + 1 :]
        )

    left = sum(expected(part, level) for part, level in levels.items())
    goal = share * left
    steps = {part: best_step(part) for part in levels if levels[part] != part.ladder[-1]}
    while steps:
        part = max(steps, key=steps.__getitem__)
        left -= expected(part, levels[part]) - expected(part, steps[part][1])
        levels[part] = steps.pop(part)[1]
        if left <= goal:
            return
        if levels[part] != part.ladder[-1]:
            steps[part] = best_step(part)
