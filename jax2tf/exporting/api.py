"""The functions that users call."""

import dataclasses
import itertools
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np
import tensorflow as tf

from jax2tf.conversion import convert
from jax2tf.errors import (
    InputError,
    MissingDependencyError,
    Obstacle,
    UnsupportedError,
    VerificationError,
)
from jax2tf.exporting import functions, samples, verification, writers
from jax2tf.exporting.entry import Entry, Feeds, Parameters, Signature
from jax2tf.exporting.plan import Plan, Settings
from jax2tf.exporting.report import Report
from jax2tf.exporting.samples import Sample
from jax2tf.exporting.verification import Error
from jax2tf.formats import destination, savedmodel, serving

DEFAULT_SIGNATURE = "serving_default"
_QUANTIZATIONS = {"tfjs": ("float16", "uint8"), "tflite": ("float16", "dynamic", "int8")}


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
      path: A folder; for TFLite, a file. Nothing appears there unless the export is whole and right.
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
    wanted = _signatures(default, signatures or {})
    _check_options(settings, wanted, tolerance)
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
        report = _Job(entries, cases, settings, tolerance, folder).run()
        if to == "serving":
            report.path = serving.publish(report.path, path)
        else:
            destination.put_in_place(report.path, path.resolve(), to, overwrite)
            report.path = path
    return report


def _silent(step: str) -> None:
    pass


def _signatures(default: Signature, others: Mapping[str, Signature]) -> dict[str, Signature]:
    for name, signature in others.items():
        if name == DEFAULT_SIGNATURE or not re.fullmatch(r"[A-Za-z][\w.-]*", str(name), re.ASCII):
            raise InputError(
                f"{name!r} cannot name a further signature; use letters, digits and '_', "
                f"and leave '{DEFAULT_SIGNATURE}' to fn"
            )
        if not isinstance(signature, Signature):
            raise InputError(f"signatures[{name!r}] must be a jax2tf.Signature(fn, inputs)")
    return {DEFAULT_SIGNATURE: default, **others}


def _check_options(settings: Settings, signatures: Mapping[str, Signature], tolerance: Any) -> None:
    to = settings.to
    if settings.jit_compile != "auto" and not isinstance(settings.jit_compile, bool):
        raise InputError(f"jit_compile is True, False or 'auto', not {settings.jit_compile!r}")
    if tolerance is not None and not (isinstance(tolerance, int | float) and tolerance >= 0):
        raise InputError(f"tolerance is a number, 0 or more, not {tolerance!r}")
    if settings.quantize is not None and settings.quantize not in _QUANTIZATIONS.get(to, ()):
        choices = "; ".join(f"{k} takes {' or '.join(v)}" for k, v in _QUANTIZATIONS.items())
        raise InputError(f"cannot quantize a {to} export to {settings.quantize!r}: {choices}")
    if to not in _QUANTIZATIONS:
        return
    processing = any(
        s.preprocess is not None or s.postprocess is not None for s in signatures.values()
    )
    for option, used in (
        ("jit_compile", settings.jit_compile),
        ("trainable", settings.trainable),
        ("preprocess and postprocess", processing),
    ):
        if used:
            raise InputError(f"only a SavedModel can have {option}; leave it out for {to}")
    if to == "tfjs" and len(signatures) > 1:
        raise InputError("a TF.js model has one signature; export each function by itself")


def _refuse_early(entries: Sequence[Entry], settings: Settings) -> None:
    """List every obstacle before JAX spends time on answers, or runs a callback."""
    target = dataclasses.replace(settings, jit_compile=bool(settings.jit_compile)).target
    found = [obstacle for entry in entries for obstacle in Plan(target).obstacles(entry)]
    if found:
        raise UnsupportedError(target.name, found)


@dataclasses.dataclass
class _Job:
    entries: Sequence[Entry]
    cases: Mapping[str, list[Sample]]
    settings: Settings
    tolerance: float | None
    folder: Path
    _numbers: Any = dataclasses.field(default_factory=itertools.count)

    def run(self) -> Report:
        settings, limit = self.settings, self.tolerance
        strict = verification.default_tolerance(self.entries) if limit is None else limit
        missing = writers.missing_runtime(settings.to)
        if settings.quantize and limit is None and not missing:
            # Quantisation may move the answers by any amount, and would hide a real fault.
            exact = dataclasses.replace(settings, quantize=None)
            self._verify(self._write(self.entries, exact), exact, strict)
        else:
            limit = strict
        written = self._write(self.entries, settings)
        report = Report(
            written.path,
            settings.to,
            destination.size_on_disk(written.path),
            {entry.name: entry.describe(settings.target.physical) for entry in self.entries},
            written.op_counts,
            verified=not missing,
            verification=missing or "",
            jit_compile=written.jit_compile,
            timings=written.timings,
            warnings=[text for entry in self.entries for text in entry.warnings] + written.warnings,
        )
        expected = [x for c in self.cases.values() for s in c for x in s.expected.values()]
        if any(np.isnan(x).any() for x in expected):
            report.warnings.append("JAX's answers hold NaN, which verifies little; give examples")
        if not missing:
            error, report.verification = self._verify(written, settings, limit)
            report.max_error, report.max_abs_error, report.tolerance = *error, limit
        return report

    def _write(self, entries: Sequence[Entry], settings: Settings) -> writers.Written:
        cases = self.cases if entries is self.entries else {}
        return writers.write(entries, cases, settings, self.folder / str(next(self._numbers)))

    def _verify(
        self, written: writers.Written, settings: Settings, limit: float | None
    ) -> tuple[Error, str]:
        worst = Error()
        with writers.runtimes(written.path, settings, self.entries) as runtimes:
            for (where, runtime), entry in itertools.product(runtimes.items(), self.entries):
                settings.progress(f"Verifying {entry.name} on {where}")
                for sample in self.cases[entry.name]:
                    for output, error in _errors(runtime, entry, sample):
                        worst = worst.merged(error)
                        if limit is not None and error.relative > limit:
                            text = verification.mismatch(entry, sample, output, error, limit, where)
                            cause = self._cause(entry, sample, settings, limit, where)
                            raise VerificationError(f"On {text} {cause} Nothing was exported.")
        labels = dict.fromkeys(sample.label for case in self.cases.values() for sample in case)
        return worst, f"on {' and '.join(runtimes)} against JAX, with {'; '.join(labels)}"

    def _cause(
        self, entry: Entry, sample: Sample, settings: Settings, limit: float, where: str
    ) -> str:
        if settings.quantize:
            return "Raise the tolerance, or quantize less."
        settings.progress("Looking for the first equation that diverges")
        to = "savedmodel" if settings.to == "serving" else settings.to
        compile = settings.jit_compile is True
        plain = dataclasses.replace(settings, to=to, jit_compile=compile, progress=_silent)

        def run(probe: Entry, feeds: Feeds) -> Feeds:
            with writers.runtimes(self._write([probe], plain).path, plain, [probe]) as runtimes:
                return runtimes[where].model(probe.name, feeds)

        advice = "If that is only rounding, raise the tolerance"
        advice += (
            "; if NaN or infinity is involved, set assume_finite=False."
            if (settings.assume_finite)
            else "."
        )
        return f"{verification.first_divergence(entry, sample, limit, run)} {advice}"


def _errors(runtime: writers.Runtime, entry: Entry, sample: Sample) -> list[tuple[str, Error]]:
    errors = verification.compare(runtime.model(entry.name, sample.feeds), sample.expected)
    signature = entry.signature
    given = sample.feeds if signature.preprocess is None else sample.raw
    processed = signature.preprocess is not None or signature.postprocess is not None
    if not processed or given is None or runtime.signature is None:
        return list(errors.items())
    expected = functions.postprocessed(entry, jax.tree.map(tf.constant, sample.expected))
    expected = {name: np.asarray(tensor.numpy()) for name, tensor in expected.items()}
    whole = verification.compare(runtime.signature(entry.name, given), expected)
    return [*errors.items(), *whole.items()]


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


def convert_and_save_model(
    jax_fn: Callable[..., Any],
    params: Any,
    model_dir: str | os.PathLike[str],
    *,
    input_signatures: Sequence[tf.TensorSpec],
    polymorphic_shapes: str | None = None,
    with_gradient: bool = False,
    enable_xla: bool = True,
    compile_model: bool = True,
    saved_model_options: tf.saved_model.SaveOptions | None = None,
) -> None:
    """Save `jax_fn(params, inputs)` as JAX's example of this name does, without verification.

    The model can be called on each of `input_signatures`; the first is its serving signature.
    """
    if not input_signatures:
        raise InputError("input_signatures needs at least one TensorSpec")
    if polymorphic_shapes is not None and len(input_signatures) > 1:
        raise InputError(
            "with polymorphic_shapes, give one input signature, with None for free sizes"
        )
    path = Path(model_dir).resolve()
    destination.check_destination(path, "savedmodel", overwrite=True)
    parameters = Parameters(params)
    variables = functions.named_variables(parameters, train=with_gradient)
    converted = convert(
        lambda arrays, inputs: jax_fn(parameters.with_arrays(arrays), inputs),
        polymorphic_shapes=[None, polymorphic_shapes],
        with_gradient=with_gradient,
        enable_xla=enable_xla,
    )
    root = functions.reusable_object(variables)
    root.__call__ = tf.function(
        lambda inputs: converted(variables, inputs), autograph=False, jit_compile=compile_model
    )
    traces = [root.__call__.get_concrete_function(spec) for spec in input_signatures]
    with destination.workspace(path, "savedmodel") as folder:
        savedmodel.write(
            root, {DEFAULT_SIGNATURE: traces[0]}, folder / "export", saved_model_options
        )
        destination.put_in_place(folder / "export", path, "savedmodel", overwrite=True)
