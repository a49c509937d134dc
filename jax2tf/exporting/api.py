"""`export`, and `check`, which says whether it would work."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from jax2tf.errors import MissingDependencyError, Obstacle, UnsupportedError
from jax2tf.exporting import functions, samples
from jax2tf.exporting.entry import DEFAULT_SIGNATURE, Entry, Parameters, Signature
from jax2tf.exporting.job import Job
from jax2tf.exporting.options import all_signatures, check_options
from jax2tf.exporting.plan import Plan, Settings
from jax2tf.exporting.report import Report
from jax2tf.formats import destination, savedmodel, serving


def export(
    fn: Callable[..., Any],
    params: Any,
    path: str | os.PathLike[str],
    *,
    inputs: Mapping[str, Any],
    to: str = "savedmodel",
    jit_compile: bool | Literal["auto"] = False,
    trainable: bool = False,
    overwrite: bool = False,
    constraints: Sequence[str] = (),
    examples: Sequence[Mapping[str, Any]] = (),
    tolerance: float | None = None,
    quantize: str | None = None,
    assume_finite: bool = True,
    signatures: Mapping[str, Signature] | None = None,
    preprocess: Any = None,
    postprocess: Callable[[Any], Any] | None = None,
    progress: Callable[[str], None] | None = None,
) -> Report:
    """Export `fn(params, *inputs)`, reload it, and compare it with JAX.

    Args:
      fn: The model. Its outputs are named after their dictionary keys.
      params: A pytree of weights, or None.
      path: A folder; for TFLite, a file. It changes only once the export is whole and right.
      inputs: By name, a spec such as "float32[b,224,224,3]", a TensorSpec, a ShapeDtypeStruct or
        an example array.
      to: "savedmodel", "serving", "tfjs" or "tflite".
      jit_compile: True compiles the graph with XLA, for TPUs and GPUs. "auto" times the
        candidates on this machine and keeps the fastest.
      trainable: Keep the weights as named variables, with JAX's gradient.
      overwrite: Replace an earlier export at `path`.
      constraints: Facts about the free dimensions, such as "t <= 512".
      examples: Dicts of real inputs, on which the export is verified, timed and calibrated.
      tolerance: The largest relative difference from JAX to accept; by default 1e-3 for float32.
      quantize: "float16" or "uint8" for TF.js; "float16", "dynamic" or "int8" for TFLite.
      assume_finite: Allow faster kernels that differ from JAX on NaN and minus infinity.
      signatures: Further functions of the same weights, by name.
      preprocess: A tf.function with an input_signature, from raw inputs to the model's.
      postprocess: A TensorFlow function from the model's outputs to the signature's.
      progress: Called with a line of text as each step begins.
    """
    path = Path(path).expanduser()
    destination.check_destination(path, to, overwrite)
    settings = Settings(to, jit_compile, trainable, quantize, assume_finite, progress or _silent)
    options = {"preprocess": preprocess, "postprocess": postprocess}
    default = Signature(fn, inputs, constraints=constraints, examples=examples, **options)
    wanted = all_signatures(default, signatures or {})
    check_options(settings, wanted, tolerance)
    if to == "serving":
        serving.next_version(path)
        if reason := serving.missing():
            raise MissingDependencyError(reason)

    settings.progress("Tracing")
    parameters = Parameters(params)
    entries = [Entry(name, signature, parameters) for name, signature in wanted.items()]
    _refuse_early(entries, settings)
    settings.progress("Computing JAX's answers")
    cases = {
        entry.name: samples.collect(entry, [spec.name for spec in functions.raw_specs(entry)])
        for entry in entries
    }
    with destination.workspace(path.resolve(), to) as folder, savedmodel.quietly():
        report = Job(entries, cases, settings, folder).run(tolerance)
        if to == "serving":
            report.path = serving.publish(report.path, path)
        else:
            destination.put_in_place(report.path, path.resolve(), to, overwrite)
            report.path = path
    return report


def _silent(step: str) -> None:
    pass


def _refuse_early(entries: Sequence[Entry], settings: Settings) -> None:
    """List every obstacle before JAX spends time on answers, or runs a callback."""
    target = dataclasses.replace(settings, jit_compile=bool(settings.jit_compile)).target
    found = [obstacle for entry in entries for obstacle in Plan(target).obstacles(entry)]
    if found:
        raise UnsupportedError(target.name, found)


def check(
    fn: Callable[..., Any],
    params: Any,
    *,
    inputs: Mapping[str, Any],
    constraints: Sequence[str] = (),
    progress: Callable[[str], None] | None = None,
) -> dict[str, tuple[Obstacle, ...]]:
    """For each format, what stands in the way of an export to it."""
    progress = progress or _silent
    progress("Tracing")
    signature = Signature(fn, inputs, constraints=constraints)
    entry = Entry(DEFAULT_SIGNATURE, signature, Parameters(params))
    found: dict[str, tuple[Obstacle, ...]] = {}
    for to in destination.FORMATS:
        progress(f"Checking {to}")
        same = found["savedmodel"] if to == "serving" else None
        found[to] = Plan(Settings(to).target).obstacles(entry) if same is None else same
    return found
