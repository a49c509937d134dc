"""`jit_compile="auto"`: timing the candidate graphs on this machine."""

import contextlib
import dataclasses
import statistics
import time
from collections.abc import Sequence

import tensorflow as tf

from jax2tf import dims
from jax2tf.errors import UnsupportedError
from jax2tf.exporting import functions
from jax2tf.exporting.entry import Entry, Feeds
from jax2tf.exporting.plan import Plan, Settings
from jax2tf.exporting.samples import Sample, free_dims, random_feeds, two_sizes
from jax2tf.formats import savedmodel
from jax2tf.frontend import compat
from jax2tf.passes.xla_cpu import has_cpu_spelling
from jax2tf.sizes import constraints_hold
from jax2tf.targets import COMPILED, XLA

_BATCHES, _OTHER_SIZE = (1, 8), 128
_FEWEST_ROUNDS, _MOST_ROUNDS, _SECONDS = 5, 50, 2.0


def _typical_inputs(entry: Entry, samples: Sequence[Sample]) -> list[Feeds]:
    """The user's examples; failing those, a small and a larger batch."""
    if given := [sample.feeds for sample in samples if sample.given_by_user]:
        return given[:3]
    if not (free := free_dims(entry)):
        return [random_feeds(entry, {}, 0, gentle=True)]
    leading = dims.variables(shape[0] for shape, _ in entry.inputs.values() if shape)
    choices = [
        {name: batch if name in leading else _OTHER_SIZE for name in dims.variables(free)}
        for batch in _BATCHES
    ]
    if not all(constraints_hold(compat.constraints_of(free[0]), sizes) for sizes in choices):
        choices = two_sizes(entry)
    return [random_feeds(entry, sizes, 0, gentle=True) for sizes in choices]


def fastest(
    entry: Entry, samples: Sequence[Sample], variables: Sequence[tf.Variable], settings: Settings
) -> tuple[Plan, dict[str, float]]:
    """The best plan, and each candidate's milliseconds: the geometric mean over the inputs."""
    finite, trainable = settings.assume_finite, settings.trainable
    plans = {
        "plain": Plan(settings.target, trainable),
        "xla": Plan(dataclasses.replace(XLA, assume_finite=finite), trainable, compile=True),
    }
    names = {path[-1].primitive.name for path in compat.equations(entry.jaxpr.jaxpr)}
    if "conv_general_dilated" in names and not trainable:
        plans["mixed"] = Plan(dataclasses.replace(COMPILED, assume_finite=finite), mixed=True)
    with contextlib.suppress(UnsupportedError):
        if not trainable and has_cpu_spelling(plans["xla"].graph(entry)):
            plans["xla-cpu"] = dataclasses.replace(plans["xla"], for_cpu=True)
    inputs = [list(map(tf.constant, feeds.values())) for feeds in _typical_inputs(entry, samples)]
    weights, models, failures = savedmodel.Weights(), {}, []
    for name, plan in plans.items():
        settings.progress(f"Timing the {name} graph")
        try:
            model = functions.flat_function(
                entry, plan.body(entry, variables, weights), plan.target
            )
            for tensors in inputs:
                model(*tensors)
            models[name] = model
        except (UnsupportedError, tf.errors.OpError) as error:
            failures.append(error)
    if not models:
        raise failures[0]
    medians: dict[str, list[float]] = {name: [] for name in models}
    for tensors in inputs:
        rounds: list[dict[str, float]] = []
        deadline = time.perf_counter() + _SECONDS
        while len(rounds) < _FEWEST_ROUNDS or (
            len(rounds) < _MOST_ROUNDS and time.perf_counter() < deadline
        ):
            rounds.append({name: _milliseconds(model, tensors) for name, model in models.items()})
        for name in models:
            medians[name].append(statistics.median(times[name] for times in rounds))
    savedmodel.release(weights.variables)
    timings = {name: statistics.geometric_mean(times) for name, times in medians.items()}
    return plans[min(timings, key=timings.__getitem__)], timings


def _milliseconds(model: tf.types.experimental.Callable, tensors: Sequence[tf.Tensor]) -> float:
    start = time.perf_counter()
    for output in model(*tensors).values():
        output.numpy()  # Waits for an accelerator to finish.
    return 1e3 * (time.perf_counter() - start)
