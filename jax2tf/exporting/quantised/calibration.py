"""Running a model's lowered graphs on datasets, for the planner to calibrate on."""

import functools
from collections.abc import Iterator, Mapping, Sequence

from jax2tf import dtypes
from jax2tf.backends.common.interface import Sample, in_sequence
from jax2tf.backends.common.quantising import QuantisingBackend
from jax2tf.errors import InputError
from jax2tf.exporting.quantised.datasets import Dataset, Split
from jax2tf.frontend.entry import Entry
from jax2tf.frontend.inputs import Feeds
from jax2tf.ir.graph import Graph, Value
from jax2tf.quantise.candidates import Layer
from jax2tf.quantise.coverage import Reach
from jax2tf.quantise.evaluate import Evaluator, Observer
from jax2tf.quantise.planner import CalibrationData, Planner
from jax2tf.quantise.recipe import BITS, FULL
from jax2tf.quantise.result import QuantisedPorts
from jax2tf.quantise.rounding import Quantiser

_PROGRESS_LINES = 4


def calibrate(
    planner: Planner, backend: QuantisingBackend, split: Split, probes: Sequence[Dataset]
) -> QuantisedPorts:
    """Calibrate the planner, and return the quantisers of integer inputs and outputs."""
    recipe, graphs, progress = backend.settings.quantize, planner.graphs, backend.settings.progress
    ports = list(_float_ports([*split.typical], graphs)) if recipe and recipe.integer_io else []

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
    )
    planner.calibrate(data, {value for *_, value in ports})
    quantisers: dict[tuple[str, str], dict[str, Quantiser]] = {}
    for key, name, value in ports:
        if not (quantiser := planner.port_quantiser(value)):
            raise InputError(
                f"{name} of {key[0]} has no real example, or holds numbers beyond a million, and "
                "cannot be quantised; scale it, keep masks out of it, or drop integer_io"
            )
        quantisers.setdefault(key, {})[name] = quantiser
    return quantisers


def _float_ports(
    entries: Sequence[Entry], graphs: Mapping[str, Graph]
) -> Iterator[tuple[tuple[str, str], str, Value]]:
    for entry in entries:
        graph = graphs[entry.name]
        for side, names, values in (
            ("inputs", entry.own_inputs.trees.leaves, graph.inputs),
            ("outputs", entry.own_outputs, graph.outputs),
        ):
            floats = ((n, x) for n, x in zip(names, values) if dtypes.is_float(x.dtype))
            yield from (((entry.name, side), name, x) for name, x in floats if x.const is None)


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
        observer = observe if id(next(calls)) in counted else lambda value, x: None
        results = evaluator(graphs[entry.name], arrays, entry.sizes_of(feeds), observer)
        return dict(zip(entry.outputs, results))

    return (sample for sample, _ in in_sequence(data.calls, step))
