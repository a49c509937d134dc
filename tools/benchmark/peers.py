"""Time exports beside `jax.jit` and ONNX Runtime.

    python -m tools.benchmark peers networks --tf2onnx VENV/bin/python
    python -m tools.benchmark peers kernels --tf2onnx VENV/bin/python
    python -m tools.benchmark peers programs

"ONNX" is our own file on ONNX Runtime. With `--tf2onnx`, the peer "ONNX Runtime" is our SavedModel
as stock tf2onnx converts it. Every contender is checked against JAX, and timed in shuffled rounds.
"""

import sys
from pathlib import Path

import numpy as np

import jax2tf

from . import runners, tables
from .models.networks import KERNELS, NETWORKS
from .models.programs import PROGRAMS
from .timing import race_runtimes

SUITES = {"networks": NETWORKS, "kernels": KERNELS, "programs": PROGRAMS}
FLOAT_EXPORTS = {
    "SavedModel": {},
    "auto": {"jit_compile": "auto"},
    "ONNX": {"to": "onnx"},
    "LiteRT": {"to": "tflite"},
}
INT8 = "LiteRT int8"
COLOURS = dict(zip([*FLOAT_EXPORTS, INT8], ["#b0b7c3", "#6b7689", "#e08a1e", "#2f6fdf", "#12a37f"]))


def time_network(name, model, folder, options):
    reports = {label: model.export(folder / label, **own) for label, own in FLOAT_EXPORTS.items()}
    examples = [{"x": model.input(4)}]
    reports[INT8] = model.export(folder / INT8, to="tflite", quantize="int8", examples=examples)
    contenders = {"jax.jit": runners.in_jax(model)}
    if options.tf2onnx:
        runners.write_onnx(reports["SavedModel"].path, folder / "model.onnx", options.tf2onnx)
        contenders["ONNX Runtime"] = runners.in_onnx_runtime(folder / "model.onnx")
    contenders |= {label: runners.in_own_runtime(report) for label, report in reports.items()}
    return {
        f"{name}, batch {batch}": race_runtimes(contenders, model.input(batch), options.seconds)
        for batch in options.batch
    }


def time_program(name, program, folder, options):
    contenders, inputs = {"jax.jit": runners.in_jax(program)}, {"x": program.x}
    for label, own in FLOAT_EXPORTS.items():
        report = jax2tf.export(program.fn, program.params, folder / label, inputs=inputs, **own)
        contenders[label] = runners.in_own_runtime(report)
    return {name: race_runtimes(contenders, program.x, options.seconds)}


def write_chart(rows, compared, path):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(9, 3.6), layout="constrained")
    for place, (label, peers) in enumerate(compared.items()):
        heights = list(tables.ratios(rows, label, peers).values())
        positions = np.arange(len(rows)) + 0.17 * (place - 2)
        bars = axes.bar(positions, heights, 0.16, color=COLOURS[label], label=label)
        axes.bar_label(bars, fmt="%.2f", fontsize=5, padding=1)
    axes.axhline(1, color="#444", linewidth=0.8, zorder=0, label="best peer")
    axes.set_xticks(range(len(rows)), [name.replace(", ", "\n") for name in rows])
    axes.set_ylabel("time, over the best peer's")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, ncols=6, loc="outside upper center")
    figure.savefig(path, dpi=110)


def add_arguments(parser):
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--model", nargs="+", choices=[*NETWORKS, *KERNELS, *PROGRAMS])
    parser.add_argument("--batch", nargs="+", type=int, default=[1, 8])
    parser.add_argument("--seconds", type=float, default=6, help="at least this long for each row")
    parser.add_argument("--tf2onnx", help="a Python that has tf2onnx")
    parser.add_argument("--chart", type=Path, help="an image to write")


def run(options, folder):
    models, rows = SUITES[options.suite], {}
    if strays := set(options.model or ()) - set(models):
        sys.exit(f"{min(strays)} is not one of the {options.suite}: {', '.join(models)}")
    measure = time_program if options.suite == "programs" else time_network
    for name in options.model or models:
        print(f"Timing {name}", file=sys.stderr)
        rows |= measure(name, models[name](), folder / name, options)
    labels = next(iter(rows.values()))
    peers = [label for label in labels if label not in COLOURS]
    compared = {label: peers for label in labels if label in COLOURS}
    tables.print_times(rows, compared)
    if options.chart:
        write_chart(rows, compared, options.chart)
