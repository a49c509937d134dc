"""`jit_compile="auto"`: timing the candidate graphs on this machine."""

import contextlib
import dataclasses
import random
import statistics
import time
from collections.abc import Mapping, Sequence

import tensorflow as tf

from jax2tf import dims
from jax2tf.backends.common.interface import Ports, Sample, Settings
from jax2tf.backends.savedmodel import functions
from jax2tf.backends.savedmodel.state import HeldState
from jax2tf.backends.savedmodel.strategy import CompileStrategy
from jax2tf.backends.savedmodel.variables import WeightVariables, release
from jax2tf.backends.tensorflow.context import Function, TensorFlowTarget
from jax2tf.backends.tensorflow.passes.xla_cpu import has_cpu_form
from jax2tf.backends.tensorflow.targets import COMPILED, XLA, plain_tensorflow
from jax2tf.errors import UnsupportedError
from jax2tf.frontend import compat
from jax2tf.frontend.entry import Entry
from jax2tf.frontend.importer import import_jaxpr
from jax2tf.frontend.inputs import Feeds
from jax2tf.frontend.random_inputs import random_feeds, two_sizes

_BATCHES, _OTHER_SIZE = (1, 8), 128
_FEWEST_ROUNDS, _MOST_ROUNDS, _SECONDS = 5, 50, 2.0
# While the best two are within this ratio, noise may decide between them, so timing goes on.
_CLOSE, _SECONDS_IF_CLOSE = 1.15, 20.0


def _typical_inputs(entry: Entry, samples: Sequence[Sample]) -> list[Feeds]:
    """The user's examples; failing those, a small and a larger batch."""
    if given := [sample.feeds for sample in samples if sample.given_by_user]:
        return given[:3]
    # Other inputs might fail a check, or keep a loop from ending.
    if samples and any(node.op in ("check", "while") for node in import_jaxpr(entry.jaxpr).walk()):
        return [sample.feeds for sample in samples[:2]]
    if not (dynamic := entry.dynamic_dims):
        return [random_feeds(entry, {}, 0, gentle=True)]
    leading = dims.variables(shape[0] for shape in entry.input_shapes if shape)
    choices = [
        {name: batch if name in leading else _OTHER_SIZE for name in dims.variables(dynamic)}
        for batch in _BATCHES
    ]
    if not all(map(entry.meets_constraints, choices)):
        choices = two_sizes(entry)
    return [random_feeds(entry, sizes, 0, gentle=True) for sizes in choices]


def fastest(
    entry: Entry,
    ports: Ports,
    samples: Sequence[Sample],
    variables: Sequence[tf.Variable],
    settings: Settings,
    trainable: bool,
) -> tuple[CompileStrategy, dict[str, float]]:
    """The best strategy, and each candidate's milliseconds: the geometric mean over the inputs."""

    def candidate(target: TensorFlowTarget, **flags: bool) -> CompileStrategy:
        target = dataclasses.replace(target, assume_finite=settings.assume_finite)
        return CompileStrategy(target, trainable, **flags)

    strategies = {"plain": candidate(plain_tensorflow()), "xla": candidate(XLA, compile=True)}
    names = {equation.primitive.name for equation in compat.equations(entry.jaxpr)}
    if "conv_general_dilated" in names and not trainable:
        strategies["mixed"] = candidate(COMPILED, mixed=True)
    with contextlib.suppress(UnsupportedError):
        if not trainable and has_cpu_form(strategies["xla"].graph(entry)):
            strategies["xla-cpu"] = dataclasses.replace(strategies["xla"], for_cpu=True)
    inputs = [
        [
            tf.constant((entry.state.initial | feeds)[n].astype(x[1]))
            for n, x in ports.inputs.items()
        ]
        for feeds in _typical_inputs(entry, samples)
    ]
    weights, state, models, failures = WeightVariables(), HeldState(entry.state), {}, []
    for name, strategy in strategies.items():
        settings.progress(f"Timing the {name} graph")
        try:
            body = strategy.convert(entry, variables, weights, state).body
            model = functions.flat_function(entry, ports, body)
            for tensors in inputs:
                _milliseconds(model, tensors)
            models[name] = model
        except (UnsupportedError, tf.errors.OpError) as error:
            failures.append(error)
    if not models:
        raise failures[0]
    times = [_time_interleaved(models, tensors) for tensors in inputs]
    release(weights.variables + state.variables)
    timings = {name: statistics.geometric_mean(each[name] for each in times) for name in models}
    return strategies[min(timings, key=timings.__getitem__)], timings


def _time_interleaved(
    models: Mapping[str, Function], tensors: Sequence[tf.Tensor]
) -> dict[str, float]:
    """Each model's milliseconds, from rounds in which the models take turns in random order."""
    order, shuffler, start = list(models), random.Random(0), time.perf_counter()
    rounds: list[dict[str, float]] = []
    while True:
        rounds.append({name: _milliseconds(models[name], tensors) for name in order})
        shuffler.shuffle(order)
        times = typical_times(rounds)
        best, *others = sorted(times.values())
        seconds = _SECONDS_IF_CLOSE if others and others[0] < _CLOSE * best else _SECONDS
        out_of_time = time.perf_counter() - start > seconds
        if len(rounds) >= (_FEWEST_ROUNDS if out_of_time else _MOST_ROUNDS):
            return times


def typical_times(rounds: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Each candidate's median time, corrected for the machine's speed in each round."""
    means = [statistics.geometric_mean(times.values()) for times in rounds]
    return {
        name: statistics.median(means)
        * statistics.median(times[name] / mean for times, mean in zip(rounds, means))
        for name in rounds[0]
    }


def _milliseconds(model: Function, tensors: Sequence[tf.Tensor]) -> float:
    start = time.perf_counter()
    try:
        for output in model(*tensors).values():
            output.numpy()  # Waits for an accelerator to finish.
    except tf.errors.InvalidArgumentError as error:
        # So many calls may fill a cache that the model checks. It fails at the end of its work.
        if "assertion failed" not in error.message:
            raise
    return 1e3 * (time.perf_counter() - start)
