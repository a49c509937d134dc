"""Running a model's lowered graphs on datasets, for the planner to calibrate on."""

import functools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from jax2tf import dtypes
from jax2tf.backends.common.interface import Sample, in_sequence
from jax2tf.backends.common.quantising import QuantisingBackend
from jax2tf.errors import InputError
from jax2tf.exporting.quantised.datasets import Dataset, Split
from jax2tf.frontend.entry import Entry
from jax2tf.frontend.inputs import Feeds
from jax2tf.frontend.state import output_name
from jax2tf.ir.graph import Graph, Value
from jax2tf.quantise.candidates import Layer
from jax2tf.quantise.coverage import Reach
from jax2tf.quantise.evaluate import Evaluator, Observer
from jax2tf.quantise.integer_only import Port
from jax2tf.quantise.planner import CalibrationData, Planner
from jax2tf.quantise.recipe import BITS, FULL

_PROGRESS_LINES, _CALLS_FOR_STATE = 4, 512


def calibrate(
    planner: Planner,
    backend: QuantisingBackend,
    entries: Sequence[Entry],
    split: Split,
    probes: Sequence[Dataset],
) -> None:
    """Calibrate the planner; raise if an integer input or output gets no scale."""
    graphs, progress = planner.graphs, backend.settings.progress
    ports = [] if planner.io_dtype is None else list(_float_ports(entries, graphs))

    def run(data: Dataset, observe: Observer) -> None:
        total = len(data.calls)
        for number, _ in enumerate(_evaluate(backend, graphs, data, observe)):
            if data is split.calibration and number % -(-total // _PROGRESS_LINES) == 0:
                progress(f"Calibrating on sample {number + 1} of {total}")
        progress(
            f"Checking ranges on {data.description}"
            if data.description
            else "Fitting the weights to their inputs"
        )

    data = CalibrationData(
        functools.partial(run, split.calibration) if split.calibration.counted else None,
        is_trusted=split.has_examples,
        may_fit=split.is_independent,
        probes={probe.description: functools.partial(run, probe) for probe in probes},
        evaluate=lambda graph, x: Evaluator(backend.target)(graph, [x], {}, _unobserved)[0],
        shuffled=functools.partial(run, stream) if ports and (stream := _shuffled(split)) else None,
    )
    planner.calibrate(data, ports)
    scaled = planner.quantise(dict.fromkeys(planner.layers, FULL), (), ports).ports
    for signature, side, name, *_ in (port for port in ports if not port.state):
        if name not in scaled.get((signature, side), ()):
            raise InputError(
                f"{name} of {signature} has no real example, or holds numbers beyond a million, "
                "and cannot be quantised; scale it, keep masks out of it, or drop integer_io"
            )


def _shuffled(split: Split) -> Dataset | None:
    """A longer stream of the inputs that calibrate, if they are few and there is state."""
    given = split.calibration.counted
    if not split.calibration.sequence or not 0 < len(given) < _CALLS_FOR_STATE:
        return None
    kinds = [(x.entry, [y.shape for y in x.feeds.values()]) for x in given]
    alike = [x for x, kind in zip(given, kinds) if kind == kinds[0]]
    order = np.random.default_rng(0).integers(len(alike), size=_CALLS_FOR_STATE)
    calls = [alike[place]._replace(fresh=not number) for number, place in enumerate(order)]
    return Dataset("the examples in another order", calls, calls)


def _unobserved(value: Value, x: np.ndarray) -> None:
    pass


def _float_ports(entries: Sequence[Entry], graphs: Mapping[str, Graph]) -> Iterator[Port]:
    for entry in entries:
        graph, parts = graphs[entry.name], entry.state.names
        for side, names, values, states in (
            ("inputs", entry.inputs, graph.inputs, {name: name for name in parts}),
            ("outputs", entry.outputs, graph.outputs, {output_name(name): name for name in parts}),
        ):
            for name, x in zip(names, values):
                if dtypes.is_float(x.dtype):
                    yield Port(entry.name, side, name, x, states.get(name, ""), entry.state.held)


def keep_unreached_in_floats(
    planner: Planner, backend: QuantisingBackend, datasets: Sequence[Dataset]
) -> list[Layer]:
    """Leave in float32, and return, the layers whose error no measured input would show."""
    reach, pending = Reach(planner.graphs.values()), [x for x in planner.layers if x.weight]
    pending = [x for x in pending if x.choices[0] != FULL and not x.is_set_by_recipe]
    for data in datasets:
        counted = set(map(id, data.counted))
        for sample in _evaluate(backend, planner.graphs, data, reach.observe) if pending else ():
            if id(sample) in counted:
                reached = reach.reached()
                pending = [x for x in pending if not reached.issuperset(x.nodes)]
            if not pending:
                break
    for layer in pending:
        layer.rule_out(BITS, "no example or probe takes the branch that it is in")
    return pending


def _evaluate(
    backend: QuantisingBackend, graphs: Mapping[str, Graph], data: Dataset, observe: Observer
) -> Iterator[Sample]:
    """Yield each call once it has run. `observe` is shown the values of those that count."""
    evaluator, calls = Evaluator(backend.target), iter(data.calls)
    counted = set(map(id, data.counted))

    def step(entry: Entry, feeds: Feeds) -> Feeds:
        arrays = [feeds[name] for name in entry.inputs]
        observer = observe if id(next(calls)) in counted else _unobserved
        results = evaluator(graphs[entry.name], arrays, entry.sizes_of(feeds), observer)
        return dict(zip(entry.outputs, results))

    return (sample for sample, _ in in_sequence(data.calls, step))
