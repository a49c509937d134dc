"""Time exports against the same networks written by hand, and against JAX's own exporter.

    python -m tools.benchmark converters tensorflow
    python -m tools.benchmark converters tflite
    python -m tools.benchmark converters tfjs --stock-converter VENV/bin/tensorflowjs_converter

Every contender is saved, reloaded, checked against JAX, and timed in shuffled rounds.
"""

import contextlib
import functools
import os
import subprocess
import sys
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
import tensorflow as tf
from jax.experimental import jax2tf as upstream

import jax2tf
from jax2tf.backends.tfjs.runtime import TfjsRuntime

from .models.networks import NETWORKS, PRETRAINED
from .runners import in_jax, in_litert, in_tensorflow, only_output
from .tables import print_times
from .timing import milliseconds, race

UNSEEN_BATCH = 3
# For each runtime: each of our contenders, and the peers whose best time it is divided by.
COMPARED = {
    "tensorflow": {
        "export": ["hand"],
        "auto": ["hand", "upstream"],
        "plain": ["hand"],
        "xla": ["upstream"],
    },
    "tflite": {"export": ["upstream"]},
    "tfjs": {"export": ["hand"]},
}


class Contender(NamedTuple):
    """Two functions of the input: one gives the output, the other the time of a call."""

    run: Callable
    clock: Callable


def timed_here(run):
    return Contender(run, functools.partial(milliseconds, run))


def save(model, function, path, jit_compile=False, batch=None):
    """Saves `function(variables, x)` as a SavedModel over live variables."""
    variables = jax.tree.map(lambda array: tf.Variable(np.asarray(array)), model.params)
    root = tf.Module()
    root.variables_ = jax.tree.leaves(variables)
    spec = tf.TensorSpec((batch, *model.shape), model.dtype, "x")
    root.serve = tf.function(
        lambda x: function(variables, x), [spec], jit_compile=jit_compile, autograph=False
    )
    tf.saved_model.save(root, path, root.serve.get_concrete_function())
    return path


@contextlib.contextmanager
def on_tensorflow(model, folder, options):
    def converted(convert, **mode):
        return convert(model.fn, polymorphic_shapes=[None, "b, ..."], with_gradient=False, **mode)

    paths = {"hand": save(model, model.by_hand, folder / "hand")} if model.by_hand else {}
    paths |= {
        "upstream": save(model, converted(upstream.convert), folder / "upstream", jit_compile=True),
        "export": model.export(folder / "export").path,
        "auto": model.export(folder / "auto", jit_compile="auto").path,
        "plain": save(model, converted(jax2tf.convert, enable_xla=False), folder / "plain"),
        "xla": save(model, converted(jax2tf.convert), folder / "xla", jit_compile=True),
    }
    yield {label: timed_here(in_tensorflow(path)) for label, path in paths.items()}


@contextlib.contextmanager
def on_tflite(model, folder, options):
    def by_jaxs_exporter(batch):
        """Has a fixed batch size: with a dynamic one, it fails or is several times slower."""
        function = upstream.convert(model.fn, with_gradient=False)
        source = save(model, function, folder / f"upstream{batch}", batch=batch)
        flatbuffer = source.with_suffix(".tflite")
        flatbuffer.write_bytes(tf.lite.TFLiteConverter.from_saved_model(str(source)).convert())
        return in_litert(flatbuffer)

    by_batch = {batch: by_jaxs_exporter(batch) for batch in options.batch}
    yield {
        "upstream": timed_here(lambda x: by_batch[len(x)](x)),
        "export": timed_here(in_litert(model.export(folder / "export", to="tflite").path)),
    }


@contextlib.contextmanager
def on_tfjs(model, folder, options):
    paths = {}
    if model.by_hand and options.stock_converter:
        source, paths["hand"] = save(model, model.by_hand, folder / "hand"), folder / "hand.tfjs"
        subprocess.run(
            [options.stock_converter, "--input_format=tf_saved_model", source, paths["hand"]],
            env={**os.environ, "TF_ENABLE_ONEDNN_OPTS": "0", "PYTHONPATH": ""},
            check=True,
            capture_output=True,
        )
    paths["export"] = model.export(folder / "export", to="tfjs").path

    def contender(path):
        return Contender(
            lambda x: only_output(node.run(path, {"x": x}, "wasm")),
            lambda x: 1e3 * node.time(path, {"x": x}, "wasm", 1)[0],
        )

    # One process runs both: the same model differs by a tenth from one process to the next.
    with TfjsRuntime() as node:
        yield {label: contender(path) for label, path in paths.items()}


RUNTIMES = {"tensorflow": on_tensorflow, "tflite": on_tflite, "tfjs": on_tfjs}


def check_and_race(contenders, model, batch, options):
    x = model.input(batch)
    want = in_jax(model)(x)
    for label, each in contenders.items():
        np.testing.assert_allclose(each.run(x), want, atol=2e-3 * abs(want).max(), err_msg=label)
    clocks = {label: functools.partial(each.clock, x) for label, each in contenders.items()}
    return race(clocks, options.seconds, options.rounds)


def add_arguments(parser):
    models = [*NETWORKS, *PRETRAINED]
    parser.add_argument("runtime", choices=RUNTIMES)
    parser.add_argument("--model", nargs="+", choices=models, default=models)
    parser.add_argument("--batch", nargs="+", type=int, default=[1, 8])
    parser.add_argument("--rounds", type=int, default=15, help="at least this many")
    parser.add_argument("--seconds", type=float, default=10, help="at least this long for each row")
    parser.add_argument("--stock-converter", help="the path of tensorflowjs_converter")


def run(options, folder):
    rows, first_calls = {}, {}
    for name in options.model:
        print(f"Timing {name}", file=sys.stderr)
        model = (NETWORKS | PRETRAINED)[name]()
        with RUNTIMES[options.runtime](model, folder / name, options) as contenders:
            for batch in options.batch:
                rows[f"{name}, batch {batch}"] = check_and_race(contenders, model, batch, options)
            if options.runtime == "tensorflow":
                x = model.input(UNSEEN_BATCH)
                first_calls[name] = {n: contenders[n].clock(x) for n in ("upstream", "export")}
    print_times(rows, COMPARED[options.runtime])
    if first_calls:
        print("\nThe first call at a new batch size:")
        print_times(first_calls, {"export": ["upstream"]})
