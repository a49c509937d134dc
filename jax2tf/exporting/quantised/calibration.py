"""Running a model's lowered graphs on examples, for the planner to calibrate on."""

import collections
import functools
from collections.abc import Iterator, Mapping, Sequence

from jax2tf import dtypes
from jax2tf.backends.common.interface import in_sequence
from jax2tf.backends.common.quantising import QuantisingBackend
from jax2tf.errors import InputError
from jax2tf.exporting.quantised.datasets import Dataset
from jax2tf.frontend.entry import Entry
from jax2tf.frontend.inputs import Feeds
from jax2tf.ir.graph import Graph, Value
from jax2tf.quantise.evaluate import Evaluator, Observer
from jax2tf.quantise.planner import Planner
from jax2tf.quantise.result import QuantisedPorts
from jax2tf.quantise.rounding import Quantiser

_PROGRESS_LINES = 4


def calibrate(
    planner: Planner, backend: QuantisingBackend, entries: Sequence[Entry], data: Dataset
) -> QuantisedPorts:
    """Calibrate the planner, and return the quantisers of integer inputs and outputs."""
    recipe = backend.settings.quantize
    real = [sample for sample in data.counted if sample.given_by_user]
    ports = list(_float_ports(entries, planner.graphs)) if recipe and recipe.integer_io else []
    data = Dataset.of(real, data.calls) if real else data
    run = functools.partial(_run, backend, planner.graphs, data)
    planner.calibrate(run, is_real=bool(real), ports={value for *_, value in ports})
    quantisers: dict[tuple[str, str], dict[str, Quantiser]] = {}
    for key, name, value in ports:
        if not (quantiser := planner.port_quantiser(value)):
            raise InputError(
                f"{name} of {key[0]} holds infinities or masks, and cannot be quantised; "
                "drop integer_io, or keep those out of it"
            )
        quantisers.setdefault(key, {})[name] = quantiser
    return quantisers


def _float_ports(
    entries: Sequence[Entry], graphs: Mapping[str, Graph]
) -> Iterator[tuple[tuple[str, str], str, Value]]:
    for entry in entries:
        graph = graphs[entry.name]
        for side, names, values in (
            ("inputs", entry.own_inputs.types, graph.inputs),
            ("outputs", entry.own_outputs, graph.outputs),
        ):
            floats = ((n, x) for n, x in zip(names, values) if dtypes.is_float(x.dtype))
            yield from (((entry.name, side), name, x) for name, x in floats if x.const is None)


def _run(
    backend: QuantisingBackend, graphs: Mapping[str, Graph], data: Dataset, observe: Observer
) -> None:
    """Run the calls, and show `observe` the values of those that count."""
    evaluator, numbered = Evaluator(backend.target), enumerate(data.calls)
    counted, total = set(map(id, data.counted)), len(data.calls)

    def step(entry: Entry, feeds: Feeds) -> Feeds:
        number, sample = next(numbered)
        if number % -(-total // _PROGRESS_LINES) == 0:
            backend.settings.progress(f"Calibrating on sample {number + 1} of {total}")
        arrays = [feeds[name] for name in entry.inputs]
        observer = observe if id(sample) in counted else lambda value, x: None
        results = evaluator(graphs[entry.name], arrays, entry.sizes_of(feeds), observer)
        return dict(zip(entry.outputs, results))

    collections.deque(in_sequence(data.calls, step), maxlen=0)
    backend.settings.progress("Fitting the weights to their inputs")
