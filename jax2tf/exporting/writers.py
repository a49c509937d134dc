"""For each format: writing entries into a folder, and running what was written."""

import contextlib
import dataclasses
import gc
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from jax2tf.emit import captured
from jax2tf.errors import ExportError
from jax2tf.exporting import functions, tuning, webgl
from jax2tf.exporting.entry import Entry, Feeds
from jax2tf.exporting.plan import Plan, Settings
from jax2tf.exporting.samples import Sample
from jax2tf.formats import savedmodel, serving, tfjs, tfjs_runtime, tflite
from jax2tf.targets import TFJS_OPS, TFLITE, Target

Run = Callable[[str, Feeds], Feeds]


class Runtime(NamedTuple):
    """Runs an entry, by name: its model alone, or with its pre- and post-processing."""

    model: Run
    signature: Run | None = None


@dataclasses.dataclass
class Written:
    path: Path
    op_counts: dict[str, int]
    jit_compile: bool | str = False
    timings: dict[str, float] = dataclasses.field(default_factory=dict)
    warnings: list[str] = dataclasses.field(default_factory=list)
    # By signature, the "inputs" or "outputs" that pre- or post-processing put in the model's place.
    processed: dict[str, dict[str, dict[str, str]]] = dataclasses.field(default_factory=dict)


def write(
    entries: Sequence[Entry], samples: Mapping[str, list[Sample]], settings: Settings, folder: Path
) -> Written:
    folder.mkdir()
    path = folder / "export"
    if settings.to == "tfjs":
        return _write_tfjs(entries[0], settings, path)
    if settings.to != "tflite":
        return _write_saved_model(entries, samples, settings, path)
    _write_saved_model(entries, samples, settings, folder / "source")
    settings.progress("Running the TFLite converter")
    calibration = {
        entry.name: [
            carried(s.feeds, TFLITE) for s in samples.get(entry.name, ()) if s.given_by_user
        ]
        for entry in entries
    }
    counts = tflite.write(
        folder / "source", path, quantize=settings.quantize, calibration=calibration
    )
    shutil.rmtree(folder / "source")
    return Written(path, counts)


def _write_tfjs(entry: Entry, settings: Settings, path: Path) -> Written:
    target = settings.target
    body = Plan(target).body(entry, [], captured)
    function = functions.flat_function(entry, body, target).get_concrete_function()
    path.mkdir()
    counts = tfjs.write(function, path, quantize=settings.quantize)
    if foreign := sorted(set(counts) - TFJS_OPS):
        raise ExportError(f"a rule made ops that TF.js does not have: {', '.join(foreign)}")
    return Written(path, counts, warnings=webgl.warnings(entry))


def _write_saved_model(
    entries: Sequence[Entry], samples: Mapping[str, list[Sample]], settings: Settings, path: Path
) -> Written:
    weights, target, written = savedmodel.Weights(), settings.target, Written(path, {})
    variables = functions.named_variables(entries[0].parameters) if settings.trainable else []
    models = []
    for entry in entries:
        settings.progress(f"Converting {entry.name}")
        plan = Plan(target, settings.trainable, settings.jit_compile is True)
        if settings.jit_compile == "auto":
            plan, timings = tuning.fastest(entry, samples.get(entry.name, []), variables, settings)
            prefix = f"{entry.name}: " * (len(entries) > 1)
            written.timings |= {prefix + name: ms for name, ms in timings.items()}
        if entry is entries[0]:
            written.jit_compile = "mixed" if plan.mixed else plan.compile
        body = plan.body(entry, variables, weights)
        if not settings.trainable and settings.to != "tflite":
            body = functions.without_gradient(body)
        models.append(functions.flat_function(entry, body, plan.target))
        models[-1].get_concrete_function()
    signatures = [functions.signature_function(*pair) for pair in zip(entries, models)]
    by_name = {entry.name: signature for entry, signature in zip(entries, signatures)}
    written.processed = {e.name: functions.processed_sides(e, by_name[e.name]) for e in entries}
    written.op_counts = savedmodel.count_ops(signatures)
    if settings.jit_compile is False and any(op.startswith("Xla") for op in written.op_counts):
        raise ExportError("a rule made XLA ops in a plain graph; export with jit_compile=True")

    settings.progress("Writing the SavedModel")
    root = functions.saved_object(entries, models, signatures, variables)
    root.constants = weights.variables
    savedmodel.write(root, by_name, path)
    savedmodel.release(variables + weights.variables)
    if settings.to == "serving":
        written.warnings += serving.batching_warnings(by_name)
        written.warnings += _write_warmup(entries, samples, path)
    gc.collect()
    return written


def _write_warmup(
    entries: Sequence[Entry], samples: Mapping[str, list[Sample]], path: Path
) -> list[str]:
    requests, warnings = [], []
    for entry in entries:
        takes_raw = entry.signature.preprocess is not None
        feeds = [s.raw if takes_raw else s.feeds for s in samples.get(entry.name, ())]
        requests += [(entry.name, each) for each in feeds if each is not None]
        if takes_raw and not any(feeds):
            warnings.append(f"{entry.name} has no warm-up request; give it example inputs")
    if requests:
        serving.write_warmup(path, requests)
    return warnings


def carried(feeds: Feeds, target: Target) -> Feeds:
    return {name: x.astype(target.physical(x.dtype), copy=False) for name, x in feeds.items()}


def missing_runtime(to: str) -> str | None:
    return tfjs_runtime.missing() if to == "tfjs" else tflite.missing() if to == "tflite" else None


@contextlib.contextmanager
def runtimes(
    path: Path, settings: Settings, entries: Sequence[Entry]
) -> Iterator[dict[str, Runtime]]:
    """The export, reloaded on each runtime that it is meant for, by that runtime's name."""
    target = settings.target
    if settings.to == "tflite":
        yield {
            "LiteRT": Runtime(lambda name, feeds: tflite.run(path, name, carried(feeds, target)))
        }
    elif settings.to == "tfjs":
        with tfjs_runtime.Runtime() as node:

            def on(backend: str) -> Run:
                return lambda name, feeds: node.run(path, carried(feeds, target), backend)

            yield {f"TF.js ({backend})": Runtime(on(backend)) for backend in node.backends}
    else:
        loaded = savedmodel.load(path)
        by_name = {entry.name: entry for entry in entries}

        def whole(name: str, feeds: Feeds) -> Feeds:
            return savedmodel.run(loaded.signatures[name], feeds)

        def model(name: str, feeds: Feeds) -> Feeds:
            signature = by_name[name].signature
            if signature.preprocess is None and signature.postprocess is None:
                return whole(name, carried(feeds, target))
            return savedmodel.run(lambda **xs: loaded.models[name](*xs.values()), feeds)

        try:
            yield {"TensorFlow": Runtime(model, whole)}
        finally:
            savedmodel.release([*loaded.variables, *loaded.constants])
