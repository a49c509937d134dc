"""What `export` and `check` do. Cheap checks come first."""

import argparse
import json
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType

import numpy as np

from jax2tf.backends import selection
from jax2tf.cli import format_flags, locate, wording
from jax2tf.cli.console import Console
from jax2tf.cli.examples import read_example
from jax2tf.cli.failures import obstacle_fields, reworded
from jax2tf.cli.values import UsageError, named_literals, named_ranges, named_texts
from jax2tf.errors import InputError
from jax2tf.exporting import api, html
from jax2tf.exporting.labels import Labels, read_about
from jax2tf.exporting.report import Report
from jax2tf.frontend.specs import InputSpec, parse_inputs
from jax2tf.frontend.trees import Tree
from jax2tf.loading.checkpoints import Checkpoint, existing_path
from jax2tf.loading.files import UnnamedArrays
from jax2tf.loading.models import load_model
from jax2tf.loading.request import Model, Request
from jax2tf.quantise.recipe import FULL, Recipe

Example = dict[str, np.ndarray]


def export(options: argparse.Namespace, console: Console) -> int:
    destination = selection.checked_destination(options.output, options.to, options.overwrite)
    form, page = destination.form, None
    if options.html_report:
        page = html.checked_path(options.html_report, destination.path, options.overwrite)
    recipe = recipe_of(options)
    format_options: dict[str, Tree] = format_flags.keywords(options)
    selection.parsed_options(form, format_options)
    selection.check_quantization(form, recipe, has_examples=bool(options.example))
    selection.check_installed(form)
    ranges, labels = named_ranges(options.range), _labels(options.labels)
    meanings = named_texts("--input-description", options.input_description, "image=RGB")
    read_about(labels, options.description, meanings)
    inputs, examples = _read_inputs(options, console)
    model = load(import_model(options, console), options, inputs, console)
    report = api.export(
        model.fn,
        model.params,
        options.output,
        inputs=inputs,
        to=form.name,
        overwrite=options.overwrite,
        examples=examples,
        ranges=ranges,
        tolerance=options.tolerance,
        time_limit=options.time_limit,
        quantize=recipe,
        assume_finite=options.assume_finite,
        exact_dtypes=options.exact_dtypes,
        explicit_state=options.explicit_state,
        labels=labels,
        description=options.description,
        input_descriptions=meanings,
        test_cases=options.test_cases,
        progress=console.progress,
        **format_options,
    )
    return show(report, page, options, console)


def show(report: Report, page: Path | None, options: argparse.Namespace, console: Console) -> int:
    report = wording.report_for_command(report, console.typed)
    if page:
        html.write(report, page, options.overwrite)
    console.report(_as_json(report.to_dict(), console) if options.json else str(report))
    return 0


def _labels(items: list[str]) -> Labels | None:
    """One file, whose name may have an equals sign, or files by output."""
    if len(items) == 1 and ("=" not in items[0] or Path(items[0]).exists()):
        return items[0]
    return named_texts("--labels", items, "logits=labels.txt") or None


def recipe_of(options: argparse.Namespace) -> Recipe | None:
    weights = named_texts("--quantize-weight", options.quantize_weight, "head/*=float32")
    if not options.quantize and (
        options.budget is not None or options.integer_io or options.logits
    ):
        raise UsageError("--budget, --logits and --integer-io need --quantize")
    wishes = {"weights": weights, "budget": options.budget, "integer_io": options.integer_io}
    wishes["logits"] = options.logits or None
    return Recipe(options.quantize or FULL, **wishes) if options.quantize or weights else None


def check(options: argparse.Namespace, console: Console) -> int:
    inputs, _ = _read_inputs(options, console)
    model = load(import_model(options, console), options, inputs, console)
    found = api.check(
        model.fn,
        model.params,
        inputs=inputs,
        progress=console.progress,
    )
    found = {target: found[target] for target in options.to or found}
    if options.json:
        targets = {
            target: {"converts": not obstacles, "obstacles": obstacle_fields(obstacles)}
            for target, obstacles in found.items()
        }
        console.report(_as_json({"targets": targets}, console))
    else:
        for target, obstacles in found.items():
            console.report(f"{target:<11} {'does not convert' if obstacles else 'converts'}")
            for obstacle in reworded(obstacles):
                console.report(f"  - {obstacle}")
    # Asked about particular targets, all must convert; otherwise any one will do.
    return int((any if options.to else all)(found.values()))


def _as_json(fields: Mapping[str, object], console: Console) -> str:
    return json.dumps({**fields, "notes": console.notes}, indent=2)


def _read_inputs(
    options: argparse.Namespace, console: Console
) -> tuple[dict[str, InputSpec], list[Example]]:
    inputs: Mapping[str, object] = named_texts(
        "--input", options.input, "image=float32[b,224,224,3]"
    )
    examples = [_read_example(file, list(inputs), console) for file in options.example]
    if not inputs and not examples:
        raise UsageError("describe each input, as in --input 'image=float32[b,224,224,3]'")
    if not inputs:
        console.note(f"no --input, so the shapes are fixed to those in {options.example[0]}")
        inputs = examples[0]
    return parse_inputs(inputs, options.constraint), examples


def _read_example(file: str, names: list[str], console: Console) -> Example:
    arrays = read_example(file, console.note)
    if isinstance(arrays, UnnamedArrays) and len(arrays) == len(names) == 1:
        return {names[0]: arrays[0]}
    if not isinstance(arrays, dict) or (names and set(arrays) != set(names)):
        held = ", ".join(map(str, arrays)) if isinstance(arrays, dict) else "no names"
        call = ", ".join(f"{name}=..." for name in names or ["name"])
        raise InputError(
            f"--example {file} must hold one array for each input, and holds {held}; "
            f"save it with np.savez(file, {call})"
        )
    return arrays


def import_model(options: argparse.Namespace, console: Console) -> ModuleType:
    """Imports the user's module, which may be slow, after checking the flags about it."""
    module_name, _ = locate.split_reference(options.model)
    _request(options, {}, console)
    console.progress(f"importing {module_name}")
    module = locate.import_module(module_name)
    options.model_file = getattr(module, "__file__", None)
    return module


def load(
    module: ModuleType, options: argparse.Namespace, specs: Mapping[str, Tree], console: Console
) -> Model:
    request = _request(options, specs, console)
    found = locate.look_up(module, request.name)
    console.progress(f"loading {request.name}" + f" from {options.params}" * bool(options.params))
    return load_model(found, request)


def _request(options: argparse.Namespace, specs: Mapping[str, Tree], console: Console) -> Request:
    _, name = locate.split_reference(options.model)
    build = named_literals("--build", options.build)
    constants = named_literals("--kwarg", options.kwarg)
    wishes = {
        "key": options.params_key or "",
        "ignore_extra": options.ignore_extra_params,
        "ignore_missing": options.ignore_missing_params,
    }
    if options.params is None and any(wishes.values()):
        raise UsageError(
            "--params-key, --ignore-extra-params and --ignore-missing-params need --params"
        )
    checkpoint = None
    if options.params is not None:
        existing_path(options.params)
        checkpoint = Checkpoint(options.params, **wishes)
    return Request(
        name, specs, console.note, checkpoint, build, constants, options.method, options.vmap
    )
