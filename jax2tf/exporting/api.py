"""`export`, and `check`, which says whether it would work."""

import dataclasses
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType

from jax2tf import dtypes
from jax2tf.backends import selection
from jax2tf.backends.common import interrupts
from jax2tf.backends.common.destination import Destination
from jax2tf.backends.common.interface import Backend, Settings
from jax2tf.errors import MissingDependencyError, Obstacle, UnsupportedError, listing
from jax2tf.exporting import html, memory, options, recording, reporting, weights
from jax2tf.exporting.format_docs import with_format_options
from jax2tf.exporting.labels import Labels, fitted, read_about
from jax2tf.exporting.quantised import check_recipe, write_quantised
from jax2tf.exporting.report import Report
from jax2tf.exporting.verify.cases import Cases, make_cases
from jax2tf.exporting.verify.runner import verify
from jax2tf.exporting.verify.samples import plan_inputs
from jax2tf.exporting.verify.tolerances import choose_tolerances
from jax2tf.exporting.workspace import Workspace
from jax2tf.frontend import mutation, notices
from jax2tf.frontend.entry import Entry, Signature
from jax2tf.frontend.parameters import Parameters
from jax2tf.frontend.state import State
from jax2tf.frontend.tracing import trace_all
from jax2tf.frontend.trees import Function, Tree
from jax2tf.loading.signatures import as_functions
from jax2tf.quantise.recipe import Recipe, as_recipe


@with_format_options
def export(
    fn: Tree,
    params: Tree,
    path: str | os.PathLike[str],
    *,
    inputs: Mapping[str, Tree] = MappingProxyType({}),
    to: str | None = None,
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
    preprocess: Function | None = None,
    postprocess: Callable[[Tree], Tree] | None = None,
    state: Tree = None,
    explicit_state: bool = False,
    labels: Labels | None = None,
    description: str = "",
    input_descriptions: Mapping[str, str] | None = None,
    test_cases: bool | int = False,
    html_report: str | os.PathLike[str] | None = None,
    progress: Callable[[str], None] | None = None,
    **format_options: object,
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
        `fn(params, state, *inputs) -> (outputs, new_state)`. In explicit state, a spec such as
        "float32[b,64]" may take the place of an array.
      explicit_state: Make the state pairs of inputs and outputs. By default the export holds it,
        and a signature "reset" restores it; a format that cannot may imply this option.
      labels: The names of the classes on an output's last axis, for the format's metadata: a list,
        or a text file with one on each line; or by output, a dict of these.
      description: What the model does, for the format's metadata.
      input_descriptions: By input, what it has to hold, as in {"image": "RGB, from 0 to 1"}.
      test_cases: Store a few inputs with JAX's answers beside the export, for `verify`; or this
        many for each signature. They are taken from `examples`, which may be private.
      html_report: A file to which the report is written as a page, with a plot of error by layer.
      progress: Called with a line of text as each step begins.
    """
    destination = selection.checked_destination(path, to, overwrite)
    form = destination.form
    page = html.checked_path(html_report, destination.path, overwrite) if html_report else None
    own_options = selection.parsed_options(form, format_options, _KEYWORDS)
    settings = Settings(
        quantize=as_recipe(quantize),
        assume_finite=assume_finite,
        exact_dtypes=exact_dtypes,
        progress=progress or _silent,
        keeps_examples=bool(test_cases),
    )
    default = Signature(
        fn,
        inputs,
        constraints=constraints,
        examples=examples,
        ranges=ranges,
        preprocess=preprocess,
        postprocess=postprocess,
    )
    wanted = options.all_signatures(default, signatures or {})
    initial = State(state, explicit=explicit_state or form.state_is_explicit)
    options.check_limits(tolerance, time_limit)
    options.check_format_fits(form, wanted, initial, settings.quantize)
    destination.check_signatures(len(wanted))
    recording.check_wanted(test_cases, wanted)
    about = read_about(labels, description, input_descriptions)

    with interrupts.guarded() as guard, notices.collecting() as warnings:
        settings = dataclasses.replace(settings, progress=guard.before(settings.progress))
        form.load(settings, own_options)  # It refuses settings before the slow steps.
        entries = _trace(wanted, params, initial, settings.progress, warnings)
        options.check_found_state(form, wanted, entries[0].state)
        is_moderate = assume_finite and _takes_no_floats(entries)
        settings = dataclasses.replace(
            settings, about=fitted(about, entries), moderate_caches=is_moderate
        )
        backend = form.load(settings, own_options)
        cases = _run_in_jax(backend, entries, time_limit, warnings)
        warnings += selection.misleading_suffix(destination.path, form)
        with destination.staging() as folder:
            workspace = Workspace(folder, destination.staged_name)
            report = _write_and_verify(
                destination, backend, cases, workspace, tolerance, test_cases
            )
            report.warnings = list(dict.fromkeys(warnings + report.warnings))
            guard.commit()
            reporting.put_in_place(report, destination, reporting.smallest_shapes(cases))
            if page:
                html.write(report, page, overwrite)
    return report


_KEYWORDS = [*inspect.signature(export).parameters]


def _trace(
    signatures: dict[str, Signature],
    params: Tree,
    state: State,
    progress: Callable[[str], None],
    warnings: list[str],
) -> list[Entry]:
    """Loads the model's weights, and traces each signature."""
    signatures, params = as_functions(signatures, params, state.given, warnings.append)
    progress("Tracing")
    parameters = Parameters(params)
    if layers := mutation.layers_in_training(params):
        warnings.append(
            f"in training mode, and exported so: {listing(layers)}. For inference, call the "
            "model's eval(), or pass it through eqx.nn.inference_mode"
        )
    return trace_all(signatures, parameters, state)


def _takes_no_floats(entries: Sequence[Entry]) -> bool:
    """Whether a caller has no way to put NaN or huge numbers into the state."""
    types = (each for entry in entries for each in entry.own_inputs.types.values())
    return not any(dtypes.is_inexact(dtype) for _, dtype in types)


def _run_in_jax(
    backend: Backend, entries: Sequence[Entry], time_limit: float | None, warnings: list[str]
) -> Cases:
    """Returns the calls that verify the export, with JAX's outputs. Cheap refusals come first."""
    settings = backend.settings
    backend.buckets.check(entries)
    if settings.quantize:
        check_recipe(settings.quantize, entries)
    plans = plan_inputs(entries, backend)
    nan_weights = weights.check_weights(entries)
    if found := [obstacle for entry in entries for obstacle in backend.obstacles(entry)]:
        raise UnsupportedError(backend.target.name, found)
    settings.progress("Computing JAX's answers")
    cases = make_cases(entries, plans, backend, time_limit)
    memory.release()
    warnings += weights.check_effect(nan_weights, cases.samples, settings.assume_finite)
    return cases


def _write_and_verify(
    destination: Destination,
    backend: Backend,
    cases: Cases,
    workspace: Workspace,
    tolerance: float | None,
    test_cases: int,
) -> Report:
    """Writes the export into the workspace, and compares it with JAX on its own runtime."""
    form, tolerance = destination.form, None if tolerance is None else float(tolerance)
    is_quantised = backend.settings.quantize is not None
    tolerances = choose_tolerances(cases.entries, tolerance, is_quantised)

    # A quantised model is first verified in floats, since its error budget would hide a fault.
    in_floats, verification = backend.unquantised() if is_quantised else backend, None
    path, written = workspace.write(in_floats, cases.entries, cases.samples)
    report = reporting.describe(form.name, in_floats, cases.entries, path, written)
    if report.verified:
        verification = verify(in_floats, path, cases, tolerances, workspace)
        reporting.add_errors(report, verification, tolerances.loosest)
    if is_quantised:
        report = write_quantised(
            report,
            backend,
            cases.entries,
            cases,
            verification,
            workspace,
            tolerance,
            tolerances.loosest,
        )
    reporting.add_caveats(report, backend, cases, verification)
    report.memory = backend.finish(report.path, destination.path.name)
    if test_cases:
        stable = verification.counted(cases.samples) if verification else cases.samples
        limits = tolerances.on_samples
        calls = recording.choose_calls(test_cases, backend, cases.samples, stable, report, limits)
        recording.store(calls, form.read(report.path), backend, report, cases.time_limit)
    return report


def _silent(step: str) -> None:
    pass


def check(
    fn: Tree,
    params: Tree,
    *,
    inputs: Mapping[str, Tree],
    constraints: Sequence[str] = (),
    state: Tree = None,
    progress: Callable[[str], None] | None = None,
) -> dict[str, tuple[Obstacle, ...]]:
    """Returns, by format, what stands in the way of an export to it; empty where nothing does.

    Nothing is written. The arguments are `export`'s, and an obstacle has a `primitive`, a `source`
    and a `reason`.
    """
    progress = progress or _silent
    wanted = options.all_signatures(Signature(fn, inputs, constraints=constraints), {})
    (entry,) = _trace(wanted, params, State(state, explicit=True), progress, [])
    weights.check_weights([entry])
    found: dict[str, tuple[Obstacle, ...]] = {}
    for to, form in selection.formats_for().items():
        progress(f"Checking {to}")
        try:
            found[to] = form.load(Settings()).obstacles(entry)
        except MissingDependencyError as error:
            found[to] = (Obstacle("the format", "this installation", str(error)),)
    return found
