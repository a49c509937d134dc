"""`export`, and `check`, which says whether it would work."""

import dataclasses
import os
import string
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Literal

from jax2tf.backends import FORMATS, quantization_choices
from jax2tf.backends.common import destination, interrupts, remote
from jax2tf.backends.common.interface import Settings
from jax2tf.errors import MissingDependencyError, Obstacle, UnsupportedError, listing
from jax2tf.exporting import html, memory, samples, weights
from jax2tf.exporting.job import Job
from jax2tf.exporting.options import (
    all_signatures,
    check_found_state,
    check_options,
    check_time_limit,
    chosen_format,
    misleading_suffix,
)
from jax2tf.exporting.report import Report
from jax2tf.frontend import mutation, notices
from jax2tf.frontend.buckets import Buckets
from jax2tf.frontend.entry import Entry, Signature
from jax2tf.frontend.parameters import Parameters
from jax2tf.frontend.state import State
from jax2tf.frontend.tracing import trace_all
from jax2tf.frontend.trees import Tree
from jax2tf.loading.signatures import as_functions
from jax2tf.quantise.recipe import Recipe, as_recipe, check_names


def export(
    fn: Any,
    params: Tree,
    path: str | os.PathLike[str],
    *,
    inputs: Mapping[str, Tree] = MappingProxyType({}),
    to: str | None = None,
    jit_compile: bool | Literal["auto"] = False,
    trainable: bool = False,
    overwrite: bool = False,
    constraints: Sequence[str] = (),
    examples: Sequence[Mapping[str, Tree]] = (),
    ranges: Mapping[str, tuple[float, float]] | None = None,
    tolerance: float | None = None,
    time_limit: float | None = None,
    quantize: str | Recipe | None = None,
    assume_finite: bool = True,
    exact_dtypes: bool = True,
    signatures: Mapping[str, Signature] | None = None,
    preprocess: Any = None,
    postprocess: Callable[[Tree], Tree] | None = None,
    state: Tree = None,
    explicit_state: bool = False,
    delegate: str | None = None,
    buckets: Mapping[str, Sequence[int]] | None = None,
    pad_values: Mapping[str, float] | None = None,
    save_options: object = None,
    html_report: str | os.PathLike[str] | None = None,
    progress: Callable[[str], None] | None = None,
) -> Report:
    """Export `fn(params, *inputs)`, reload it, and compare it with JAX.

    Args:
      fn: A function, or a model of Flax NNX, Flax linen, Equinox, Haiku or Keras 3. Its outputs
        are named after their dictionary keys. None leaves only the `signatures`.
      params: A pytree of weights, a checkpoint's path, a `Checkpoint`, or None.
      path: A folder, or a file for a format that is one; local, or an address such as
        "gs://bucket/model". It changes only once the export is whole and right.
      inputs: By name, a spec such as "float32[b,224,224,3]", a TensorSpec, a ShapeDtypeStruct or
        an example array; or a pytree of these.
      to: One of $FORMATS. By default the one that the suffix of `path`
        names, or else the first.
      jit_compile: True compiles the graph with XLA, for TPUs and GPUs. "auto" times the
        candidates on this machine and keeps the fastest.
      trainable: Keep the weights as named variables, with JAX's gradient.
      overwrite: Replace an earlier export at `path`.
      constraints: Facts about the dynamic dimensions, such as "t <= 512".
      examples: Dicts of real inputs, on which the export is verified, timed and calibrated.
      ranges: By input, the lowest and the highest value that it takes, as in {"ids": (1, 999)}.
        Verification makes up no input outside them.
      tolerance: The largest relative difference from JAX to accept; by default 1e-3 for an output
        that is computed in float32.
      time_limit: The seconds that each call of the export may take in verification; by default a
        minute, and more for a model on which JAX is slow.
      quantize: A narrower precision, or a `Recipe`: $QUANTIZATIONS. Layers that would break the
        error budget are kept wider.
      assume_finite: Use faster kernels, with which a row of an input that holds NaN or an
        infinity may give NaN where JAX gives a number. False matches JAX element for element.
      exact_dtypes: Keep inputs and outputs in the dtypes given, such as uint8 or int64, where the
        format has them. With False they travel in the types that the runtime computes in.
      signatures: Further functions of the same weights, by name.
      preprocess: A tf.function with an input_signature, from raw inputs to the model's.
      postprocess: A TensorFlow function from the model's outputs to the signature's.
      state: The initial value of a pytree that lives between calls. Every signature is then
        `fn(params, state, *inputs) -> (outputs, new_state)`.
      explicit_state: Make the state pairs of inputs and outputs. By default the export holds it,
        and a signature "reset" restores it.
      delegate: "gpu" keeps to the ops of a phone's GPU delegate, and reports those that cannot.
      buckets: By dynamic dimension, the sizes to which inputs are padded, as in {"b": [1, 8, 32]}.
      pad_values: By input, what it is padded with. A batch needs none.
      save_options: TensorFlow's `SaveOptions`.
      html_report: A file to which the report is written as a page, with a plot of error by layer.
      progress: Called with a line of text as each step begins.
    """
    goal = remote.location(path)
    form = chosen_format(to, goal)
    destination.check_destination(goal, form, overwrite)
    page = html.checked_path(html_report, goal, overwrite) if html_report else None
    settings = Settings(
        jit_compile=jit_compile,
        trainable=trainable,
        quantize=as_recipe(quantize),
        assume_finite=assume_finite,
        exact_dtypes=exact_dtypes,
        buckets=Buckets(buckets, pad_values),
        save_options=save_options,
        delegate=delegate,
        progress=progress or _silent,
    )
    options = {"preprocess": preprocess, "postprocess": postprocess, "ranges": ranges}
    default = Signature(fn, inputs, constraints=constraints, examples=examples, **options)
    wanted = all_signatures(default, signatures or {})
    initial = State(state, explicit=explicit_state)
    check_options(form, settings, wanted, initial, tolerance)
    check_time_limit(time_limit)

    with interrupts.guarded() as guard, notices.collecting() as warnings:
        backend = form.load(dataclasses.replace(settings, progress=guard.before(settings.progress)))
        entries = _traced(wanted, params, initial, backend.settings.progress, warnings)
        check_found_state(form, settings, wanted, entries[0].state)
        settings.buckets.check(entries)
        if settings.quantize:
            check_names(settings.quantize, entries[0].parameters.names)
        script = samples.Script(entries, backend, time_limit)
        suspects = weights.check_weights(entries)
        # Every obstacle is listed before JAX spends time on answers, or runs a callback.
        if found := [obstacle for entry in entries for obstacle in backend.obstacles(entry)]:
            raise UnsupportedError(backend.target.name, found)
        backend.settings.progress("Computing JAX's answers")
        cases = script.run()
        memory.release()
        warnings += weights.check_effect(suspects, cases, assume_finite)
        warnings += misleading_suffix(goal, form)
        with destination.workspace(goal, form) as folder:
            report = Job(form, backend, entries, script, folder).run(tolerance)
            report.warnings = list(dict.fromkeys(warnings + report.warnings))
            guard.commit()
            report.path = destination.put_in_place(report.path, goal, form, overwrite)
            if page:
                html.write(report, page, overwrite)
    return report


def _traced(
    signatures: dict[str, Signature],
    params: Tree,
    state: State,
    progress: Callable[[str], None],
    warnings: list[str],
) -> list[Entry]:
    signatures, params = as_functions(signatures, params, state.given, warnings.append)
    progress("Tracing")
    parameters = Parameters(params)
    if layers := mutation.layers_in_training(params):
        warnings.append(
            f"in training mode, and exported so: {listing(layers)}. For inference, call the "
            "model's eval(), or pass it through eqx.nn.inference_mode"
        )
    return trace_all(signatures, parameters, state)


export.__doc__ = string.Template(export.__doc__ or "").substitute(
    FORMATS=", ".join(f'"{name}"' for name in FORMATS), QUANTIZATIONS=quantization_choices()
)


def _silent(step: str) -> None:
    pass


def check(
    fn: Any,
    params: Tree,
    *,
    inputs: Mapping[str, Tree],
    constraints: Sequence[str] = (),
    state: Tree = None,
    progress: Callable[[str], None] | None = None,
) -> dict[str, tuple[Obstacle, ...]]:
    """By format, what stands in the way of an export to it; empty where nothing does.

    Nothing is written. The arguments are `export`'s, and an obstacle has a `primitive`, a `source`
    and a `reason`.
    """
    progress = progress or _silent
    wanted = all_signatures(Signature(fn, inputs, constraints=constraints), {})
    (entry,) = _traced(wanted, params, State(state, explicit=True), progress, [])
    weights.check_weights([entry])
    found: dict[str, tuple[Obstacle, ...]] = {}
    for to, form in FORMATS.items():
        progress(f"Checking {to}")
        try:
            found[to] = form.load(Settings()).obstacles(entry)
        except MissingDependencyError as error:
            found[to] = (Obstacle("the format", "this installation", str(error)),)
    return found
