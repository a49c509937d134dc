"""Timing contenders against each other. All times are in milliseconds."""

import functools
import random
import time

import numpy as np

from jax2tf.backends.savedmodel.tuning import typical_times

_FEWEST_ROUNDS = 5
# Inputs with fewer elements than this get an untimed call first, to warm the caches.
_SMALL_INPUT = 2**18


def milliseconds(run, *args):
    start = time.perf_counter()
    run(*args)
    return 1e3 * (time.perf_counter() - start)


def race(clocks, seconds, fewest_rounds=_FEWEST_ROUNDS):
    """The typical time of each contender, over shuffled rounds that last `seconds` in all.

    `clocks` maps each label to a function that runs the contender once and returns its time.
    """
    rounds, deadline = [], time.perf_counter() + seconds
    while len(rounds) < fewest_rounds or time.perf_counter() < deadline:
        order = random.sample(list(clocks), len(clocks))
        rounds.append({label: clocks[label]() for label in order})
    times = typical_times(rounds)
    return {label: times[label] for label in clocks}


def race_runtimes(runners, x, seconds):
    """Checks each runner's output for `x` against the first runner's, then races them."""
    want = next(iter(runners.values()))(x)
    for label, run in runners.items():
        error = np.sqrt(np.mean((run(x) - want) ** 2)) / want.std()
        assert error < (0.1 if "int8" in label else 1e-3), (label, error)

    def clock(run):
        time.sleep(0.03)  # The threads of the last runtime spin for a while.
        if x.size < _SMALL_INPUT:
            run(x)
        return milliseconds(run, x)

    return race({label: functools.partial(clock, run) for label, run in runners.items()}, seconds)
