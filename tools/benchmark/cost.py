"""Measure the converter's own time and memory, each time in a fresh process. Needs Linux.

python -m tools.benchmark cost            # every row
python -m tools.benchmark cost weights    # the rows whose name starts so
"""

import contextlib
import gc
import os
import resource
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import numpy as np

import jax2tf

from .models.model import random_input
from .tables import print_header, print_row


def resident_bytes(process="self"):
    return int(Path(f"/proc/{process}/statm").read_text().split()[1]) * resource.getpagesize()


@contextlib.contextmanager
def sampling_memory():
    """Gives a list that fills with the resident bytes of this process and its children together."""
    sizes, done = [], threading.Event()

    def command(process):
        return Path(f"/proc/{process}/cmdline").read_bytes()

    def sample():
        while not done.wait(0.02):
            with contextlib.suppress(OSError):
                children = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()
                # Until a child starts its own program, it shares our memory.
                started = [child for child in children if command(child) != command("self")]
                sizes.append(sum(map(resident_bytes, ["self", *started])))

    threading.Thread(target=sample, daemon=True).start()
    yield sizes
    done.set()


def graph_cost(module, shape, dtype="float32", convert=None):
    """The seconds, and the growth of memory, to build a Flax module's graph over variables."""
    import tensorflow as tf

    convert = convert or jax2tf.convert
    params = jax.eval_shape(module.init, jax.random.key(0), random_input(shape, dtype, 1))
    variables = jax.tree.map(lambda x: tf.Variable(tf.zeros(x.shape, x.dtype)), params)
    # The first conversion imports modules.
    tf.function(convert(jax.numpy.sin), autograph=False).get_concrete_function(tf.TensorSpec([]))
    gc.collect()
    before, start = resident_bytes(), time.perf_counter()
    converted = convert(module.apply, polymorphic_shapes=[None, "b, ..."])
    function = tf.function(lambda x: converted(variables, x), autograph=False)
    function.get_concrete_function(tf.TensorSpec((None, *shape), dtype))
    return time.perf_counter() - start, f"{(resident_bytes() - before) / 1e6:.0f} MB"


def export_cost(weights, export):
    """The seconds, and the peak memory, of `export(folder)` with its verification."""
    size, start = sum(x.nbytes for x in jax.tree.leaves(weights)), time.perf_counter()
    with tempfile.TemporaryDirectory() as folder, sampling_memory() as sizes:
        report = export(Path(folder))
    peak = max([*sizes, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss])
    memory = f"{peak / size:.2f} times {size / 1e9:.2f} GB; {report.size_bytes / 1e9:.2f} GB file"
    return time.perf_counter() - start, memory


# The networks are imported late, since they import TensorFlow, which a TFLite export does without.
def transformer(layers):
    from .models.networks import Encoder

    return graph_cost(Encoder(layers, width=96), (128,), "int32")


def scan(steps):
    from .models.networks import Lstm

    return graph_cost(Lstm(), (steps, 128))


def resnet50(by_jaxs_exporter):
    from jax.experimental import jax2tf as upstream

    from .models.networks import ConvNet, resnet

    convert = upstream.convert if by_jaxs_exporter else None
    return graph_cost(ConvNet(resnet), (224, 224, 3), convert=convert)


def gated_layers(to="savedmodel", count=15, closed_over=False, width=4096):
    rng = np.random.default_rng(0)
    layers = [
        [jax.numpy.asarray(rng.standard_normal((width, width), np.float32) / 64) for _ in range(3)]
        for _ in range(count)
    ]

    def apply(layers, x):
        for gate, value, out in layers:
            x += 0.1 * ((jax.nn.sigmoid(x @ gate) * (x @ value)) @ out)
        return x

    fn, params = (lambda _, x: apply(layers, x), None) if closed_over else (apply, layers)
    inputs = {"x": f"f32[b,{width}]"}
    return export_cost(
        layers, lambda folder: jax2tf.export(fn, params, folder / "m", inputs=inputs, to=to)
    )


def decoder():
    """A language model of a billion random parameters, in int4."""
    from smollm2_model import Config, SmolLM2, download, with_weights

    rng = np.random.default_rng(0)

    def weight(path, shape):
        # Each layer adds a little, as in a trained model. Else no precision would meet the budget.
        deviation = 0.0001 if path[-2] in ("o_proj", "down_proj") else 0.02
        return (path[-1] == "scale") + deviation * rng.standard_normal(shape, np.float32)

    model = with_weights(Config(49152, 2048, 5632, 21, 32, 4), weight)
    options = {"cache": model.empty_cache(256), "tokenizer": download(), "quantize": "int4"}
    return export_cost(
        model,
        lambda folder: jax2tf.export_language_model(
            SmolLM2.step, model, folder / "m.tflite", **options
        ),
    )


GRAPHS = {
    "transformer, 12 layers": lambda: transformer(12),
    "transformer, 120 layers": lambda: transformer(120),
    "scan, 100 steps": lambda: scan(100),
    "scan, 10,000 steps": lambda: scan(10_000),
    "resnet50, jax2tf": lambda: resnet50(by_jaxs_exporter=False),
    "resnet50, JAX's exporter": lambda: resnet50(by_jaxs_exporter=True),
}
EXPORTS = {
    "weights as parameters": gated_layers,
    "weights closed over": lambda: gated_layers(closed_over=True),
    "weights to TFLite": lambda: gated_layers("tflite"),
    "weights to TF.js": lambda: gated_layers("tfjs"),
    "weights to TFLite, fewer": lambda: gated_layers("tflite", count=3),
    "weights to TF.js, fewer": lambda: gated_layers("tfjs", count=3),
    "weights of a decoder": decoder,
}


def measure(name):
    return (GRAPHS | EXPORTS)[name]()


def print_medians(names, rounds):
    """Prints each row's round of median time. The rows take turns, since a machine drifts."""
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        results = list(pool.map(measure, names * rounds))
    for place, name in enumerate(names):
        seconds, memory = sorted(results[place :: len(names)])[rounds // 2]
        print_row(name, f"{seconds:.2f} s", memory)


def add_arguments(parser):
    parser.add_argument("prefix", nargs="?", default="", help="of the rows to measure")
    parser.add_argument("--rounds", type=int, default=5, help="of the rows that build a graph")


def run(options, folder):
    graphs, exports = ([n for n in x if n.startswith(options.prefix)] for x in (GRAPHS, EXPORTS))
    if not graphs + exports:
        sys.exit(f"no row starts with {options.prefix!r}: {'; '.join(GRAPHS | EXPORTS)}")
    print_header("time", "memory")
    print_medians(graphs, options.rounds)
    print_medians(exports, 1)
