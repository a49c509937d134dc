"""Time exports beside `jax.jit` and ONNX Runtime, and leave the files for web_benchmark.mjs.

    python tools/peers_benchmark.py networks out/peers --tf2onnx VENV/bin/python
    python tools/peers_benchmark.py kernels out/kernels --tf2onnx VENV/bin/python
    python tools/peers_benchmark.py programs out/programs
    python tools/peers_benchmark.py guard out/guard

Needs onnxruntime. ONNX Runtime runs our SavedModel, as stock tf2onnx converts it. Every contender
is checked against JAX, and timed in shuffled rounds; the tables are printed in Markdown.
"""

import argparse
import functools
import json
import os
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from benchmark_models import KERNELS, MODELS, example
from benchmark_programs import PROGRAMS

import jax2tf
from jax2tf.backends.savedmodel.tuning import typical_times

NETWORKS = ("resnet50", "mobilenet", "encoder", "lstm")
OURS = {
    "SavedModel": {},
    "auto": {"jit_compile": "auto"},
    "LiteRT": {"to": "tflite"},
    "LiteRT int8": {"to": "tflite", "quantize": "int8"},
}


def loaded(report):
    if report.to == "tflite":
        call = Interpreter(str(report.path), num_threads=os.cpu_count()).get_signature_runner()
        return lambda x: call(x=x)["output"]
    model = tf.saved_model.load(report.path)
    return lambda x: model.signatures["serving_default"](x=x)["output"].numpy()


def in_jax(fn, params):
    jitted, params = jax.jit(fn), jax.device_put(params)
    return lambda x: np.asarray(jitted(params, x))


def in_onnx_runtime(folder, python):
    import onnxruntime

    files = ["--saved-model", folder / "SavedModel", "--output", folder / "model.onnx"]
    command = [python, "-m", "tf2onnx.convert", "--opset", "18", *files]
    subprocess.run(command, check=True, capture_output=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = os.cpu_count()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(folder / "model.onnx", options)
    return lambda x: session.run(None, {"x": x})[0]


def race(contenders, x, seconds):
    want = next(iter(contenders.values()))(x)
    for label, run in contenders.items():
        error = np.sqrt(np.mean((run(x) - want) ** 2)) / want.std()
        assert error < (0.1 if "int8" in label else 1e-3), (label, error)
    rounds, deadline = [], time.perf_counter() + seconds
    while len(rounds) < 5 or time.perf_counter() < deadline:
        rounds.append({})
        for label, run in random.sample(list(contenders.items()), len(contenders)):
            time.sleep(0.03)  # The last contender's threads spin for a while.
            if x.size < 2**18:
                run(x)
            start = time.perf_counter()
            run(x)
            rounds[-1][label] = 1e3 * (time.perf_counter() - start)
    times = typical_times(rounds)
    return {label: times[label] for label in contenders}


def networks(options):
    for name in options.only or (KERNELS if options.suite == "kernels" else NETWORKS):
        (fn, params, _, shape, dtype), folder = (MODELS | KERNELS)[name](), options.folder / name
        x, contenders = example(shape, dtype, 1), {"jax.jit": in_jax(fn, params)}

        def export(label, spec, fn=fn, params=params, folder=folder, **settings):
            return jax2tf.export(
                fn, params, folder / label, inputs={"x": spec}, overwrite=True, **settings
            )

        free, examples = tf.TensorSpec((None, *shape), dtype), [{"x": example(shape, dtype, 4)}]
        ours = {
            label: loaded(export(label, free, **settings, examples=examples * ("int8" in label)))
            for label, settings in OURS.items()
        }
        contenders |= {"ONNX Runtime": in_onnx_runtime(folder, options.tf2onnx), **ours}
        export("fixed.tflite", x, to="tflite")
        export("tfjs", free, to="tfjs")
        arrays = {"x": x, "y": contenders["jax.jit"](x)}
        listed = {key: array.ravel().tolist() for key, array in arrays.items()}
        (folder / "call.json").write_text(json.dumps(listed | {"shape": x.shape, "dtype": dtype}))
        for batch in (1, 8):
            yield (
                f"{name}, batch {batch}",
                race(contenders, example(shape, dtype, batch), options.seconds),
            )


def programs(options):
    for name in options.only or PROGRAMS:
        fn, params, x = PROGRAMS[name]()
        contenders = {"jax.jit": in_jax(fn, params)}
        for label in ("SavedModel", "auto", "LiteRT"):
            path = options.folder / name / label
            contenders[label] = loaded(
                jax2tf.export(fn, params, path, inputs={"x": x}, overwrite=True, **OURS[label])
            )
        yield name, race(contenders, x, options.seconds)


def guard(options):
    """The default and the exact kernels, over the fast kernels with their guard left out."""
    print("| | SavedModel | exact | LiteRT | exact |\n| --- | --: | --: | --: | --: |")
    for name in options.only or NETWORKS:
        (fn, params, _, shape, dtype), ratios = MODELS[name](), {1: [], 8: []}
        settings = {"inputs": {"x": tf.TensorSpec((None, *shape), dtype)}, "overwrite": True}
        for to in ("savedmodel", "tflite"):
            export = functools.partial(jax2tf.export, fn, params, to=to, **settings)
            folder = options.folder / name / to
            with mock.patch("jax2tf.passes.guard._with_alarms", lambda graph, guards: graph):
                contenders = {"bare": loaded(export(folder / "bare"))}
            contenders["default"] = loaded(export(folder / "default"))
            contenders["exact"] = loaded(export(folder / "exact", assume_finite=False))
            for batch, row in ratios.items():
                times = race(contenders, example(shape, dtype, batch), options.seconds)
                row += [f"{times[label] / times['bare']:.2f}" for label in ("default", "exact")]
        for batch, row in ratios.items():
            print(f"| {name}, batch {batch} | {' | '.join(row)} |", flush=True)


def table(rows):
    """Milliseconds, and for ours in brackets their ratio to the best peer."""
    labels, ratios = list(next(iter(rows.values()))), {label: [] for label in OURS}
    lines = [["", *labels], ["---", *["--:"] * len(labels)]]
    for name, times in rows.items():
        best = min(ms for label, ms in times.items() if label not in OURS)
        lines.append([name])
        for label, ms in times.items():
            ratios.get(label, []).append(ms / best)
            lines[-1].append(f"{ms:.1f}" + f" ({ms / best:.2f})" * (label in OURS))
    means = (f"{statistics.geometric_mean(ratios[x]):.2f}" if x in OURS else "" for x in labels)
    return "\n".join(f"| {' | '.join(line)} |" for line in [*lines, ["geometric mean", *means]])


def chart(rows, path):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(9, 3.6), layout="constrained")
    best = [min(ms for label, ms in times.items() if label not in OURS) for times in rows.values()]
    for place, (label, colour) in enumerate(
        zip(OURS, ["#b0b7c3", "#6b7689", "#2f6fdf", "#12a37f"])
    ):
        heights = np.array([times[label] for times in rows.values()]) / best
        bars = axes.bar(
            np.arange(len(rows)) + 0.21 * (place - 1.5), heights, 0.2, color=colour, label=label
        )
        axes.bar_label(bars, fmt="%.2f", fontsize=6, padding=1)
    axes.axhline(1, color="#444", linewidth=0.8, zorder=0, label="best peer")
    axes.set_xticks(range(len(rows)), [name.replace(", ", "\n") for name in rows])
    axes.set_ylabel("time, over the best peer's")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, ncols=5, loc="outside upper center")
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("suite", choices=["networks", "kernels", "programs", "guard"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=[*NETWORKS, *KERNELS, *PROGRAMS])
    parser.add_argument("--tf2onnx", default=sys.executable, help="a Python that has tf2onnx")
    parser.add_argument("--seconds", type=float, default=6, help="at least this long for each row")
    parser.add_argument("--chart", type=Path, help="for the networks, an image to write")
    options, rows = parser.parse_args(), {}
    if options.suite == "guard":
        return guard(options)
    for name, times in (programs if options.suite == "programs" else networks)(options):
        print(name, times, file=sys.stderr)
        rows[name] = times
    print(table(rows))
    if options.chart:
        chart(rows, options.chart)


if __name__ == "__main__":
    main()
