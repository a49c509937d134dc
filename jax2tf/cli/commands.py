"""What `export` and `check` do. Cheap checks come first, and TensorFlow is imported last."""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np

from jax2tf.cli import locate
from jax2tf.cli.arguments import TARGETS, UsageError, named_literals, named_texts
from jax2tf.cli.checkpoints import UnnamedArrays, read_checkpoint
from jax2tf.cli.console import Console
from jax2tf.cli.failures import obstacle_fields
from jax2tf.cli.models import load_model
from jax2tf.cli.request import Model, Request
from jax2tf.cli.weights import Checkpoint
from jax2tf.errors import InputError
from jax2tf.specs import parse_inputs

Example = dict[str, np.ndarray]


def export(options: argparse.Namespace, console: Console) -> int:
    from jax2tf.formats.destination import check_destination

    path = Path(options.output).expanduser()
    to = options.to or ("tflite" if path.suffix == ".tflite" else "savedmodel")
    check_destination(path, to, options.overwrite)
    inputs, examples = _read_inputs(options, console)
    model = _load(options, inputs, console)
    console.progress("starting TensorFlow")
    from jax2tf import exporting

    report = exporting.export(
        model.fn,
        model.params,
        path,
        inputs=inputs,
        to=to,
        jit_compile="auto" if options.jit_compile == "auto" else options.jit_compile == "true",
        trainable=options.trainable,
        overwrite=options.overwrite,
        constraints=options.constraint,
        examples=examples,
        tolerance=options.tolerance,
        quantize=options.quantize,
        assume_finite=options.assume_finite,
        progress=console.progress,
    )
    console.report(_as_json(report.to_dict(), console) if options.json else str(report))
    return 0


def check(options: argparse.Namespace, console: Console) -> int:
    inputs, _ = _read_inputs(options, console)
    model = _load(options, inputs, console)
    console.progress("starting TensorFlow")
    from jax2tf import exporting

    found = exporting.check(
        model.fn,
        model.params,
        inputs=inputs,
        constraints=options.constraint,
        progress=console.progress,
    )
    found = {target: found[target] for target in options.to or TARGETS}
    if options.json:
        targets = {
            target: {"converts": not obstacles, "obstacles": obstacle_fields(obstacles)}
            for target, obstacles in found.items()
        }
        console.report(_as_json({"targets": targets}, console))
    else:
        for target, obstacles in found.items():
            console.report(f"{target:<11} {'does not convert' if obstacles else 'converts'}")
            for obstacle in obstacles:
                console.report(f"  - {obstacle}")
    # Asked about particular targets, all must convert; otherwise any one will do.
    return int((any if options.to else all)(found.values()))


def _as_json(fields: dict[str, Any], console: Console) -> str:
    notes = [*console.notes, *fields.get("notes", ())]
    return json.dumps({**fields, "notes": notes}, indent=2)


def _read_inputs(
    options: argparse.Namespace, console: Console
) -> tuple[dict[str, Any], list[Example]]:
    inputs: dict[str, Any] = named_texts("--input", options.input, "image=float32[b,224,224,3]")
    examples = [_read_example(file, list(inputs), console) for file in options.example]
    if not inputs and not examples:
        raise UsageError("describe each input, as in --input 'image=float32[b,224,224,3]'")
    if not inputs:
        console.note(f"no --input, so the shapes are fixed to those in {options.example[0]}")
        inputs = dict(examples[0])
    return inputs, examples


def _read_example(file: str, names: list[str], console: Console) -> Example:
    arrays = read_checkpoint(file, console.note)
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


def _load(options: argparse.Namespace, inputs: dict[str, Any], console: Console) -> Model:
    module_name, name = locate.split_reference(options.model)
    specs = parse_inputs(inputs, options.constraint)
    build = named_literals("--build", options.build)
    constants = named_literals("--kwarg", options.kwarg)
    if options.params is None and (options.params_key or options.ignore_extra_params):
        raise UsageError("--params-key and --ignore-extra-params need --params")
    if options.params is not None and not (
        options.params and Path(options.params).expanduser().exists()
    ):
        raise InputError(f"--params: there is no file or folder {options.params!r}")

    console.progress(f"importing {module_name}")
    module = locate.import_module(module_name)
    options.model_file = getattr(module, "__file__", None)
    found = locate.look_up(module, name)

    # Read after the import, which may configure JAX before its first use.
    checkpoint = None
    if options.params is not None:
        console.progress(f"reading {options.params}")
        checkpoint = Checkpoint(
            read_checkpoint(options.params, console.note),
            options.params,
            console.note,
            options.params_key or "",
            options.ignore_extra_params,
        )
    console.progress(f"loading {name}")
    request = Request(
        name, specs, console.note, checkpoint, build, constants, options.method, options.vmap
    )
    return load_model(found, request)
