"""The converter's own time and memory. Each measurement has a fresh process.

python tools/converter_cost.py            # every row
python tools/converter_cost.py weights    # rows whose name starts so
"""

import contextlib
import gc
import os
import resource
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path


def peak_bytes():
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def resident_bytes(process="self"):
    with open(f"/proc/{process}/statm") as sizes:
        return int(sizes.read().split()[1]) * resource.getpagesize()


@contextlib.contextmanager
def watching():
    """Samples the memory of this process together with its children."""
    sizes, done = [], threading.Event()

    def command(process):
        return Path(f"/proc/{process}/cmdline").read_bytes()

    def sample():
        while not done.wait(0.02):
            with contextlib.suppress(OSError):
                children = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()
                # Until a child starts its own program, its memory is ours.
                started = [child for child in children if command(child) != command("self")]
                sizes.append(sum(map(resident_bytes, ["self", *started])))

    threading.Thread(target=sample, daemon=True).start()
    yield sizes
    done.set()


def traced(convert, fn, params, spec):
    """Seconds, and growth of memory, to build the graph of `fn` over variables."""
    import jax
    import tensorflow as tf

    variables = jax.tree.map(lambda x: tf.Variable(tf.zeros(x.shape, x.dtype)), params)
    # First calls import modules.
    tf.function(convert(jax.numpy.sin), autograph=False).get_concrete_function(tf.TensorSpec([]))
    gc.collect()
    before, start = resident_bytes(), time.perf_counter()
    converted = convert(fn, polymorphic_shapes=[None, "b, ..."])
    tf.function(lambda x: converted(variables, x), autograph=False).get_concrete_function(spec)
    return f"{time.perf_counter() - start:.2f} s, {(resident_bytes() - before) / 1e6:.0f} MB"


def network(module, shape, dtype, upstream=False):
    import jax
    import tensorflow as tf
    from benchmark_models import example
    from jax.experimental import jax2tf as theirs

    import jax2tf

    params = jax.eval_shape(module.init, jax.random.key(0), example(shape, dtype, 1))
    convert = (theirs if upstream else jax2tf).convert
    return traced(convert, module.apply, params, tf.TensorSpec((None, *shape), dtype))


def transformer(layers):
    from benchmark_models import Encoder

    return network(Encoder(layers, width=96), (128,), "int32")


def scan(steps):
    from benchmark_models import Lstm

    return network(Lstm(), (steps, 128), "float32")


def resnet(upstream):
    import benchmark_models

    return network(
        benchmark_models.ConvNet(benchmark_models.resnet), (224, 224, 3), "float32", upstream
    )


def weights(closed_over, to="savedmodel", count=15):
    """The peak of the process and its children, while gated layers are exported and verified."""
    import jax
    import numpy as np

    import jax2tf

    width, rng = 4096, np.random.default_rng(0)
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
    return peak(
        layers, lambda folder: jax2tf.export(fn, params, folder / "m", inputs=inputs, to=to)
    )


def decoder():
    """Of a billion random parameters, with `prefill` and `decode` over one cache."""
    import numpy as np

    sys.path.append(str(Path(__file__).parents[1] / "examples" / "smollm2"))
    import generate
    from smollm2_model import Config, with_weights

    rng = np.random.default_rng(0)
    config = Config(32000, 2048, 5632, 22, 32, 4)
    model = with_weights(config, lambda path, shape: rng.standard_normal(shape, np.float32) / 64)
    return peak(model, lambda folder: generate.export(model, folder / "m.tflite"))


def peak(weights, export):
    import jax

    size, start = sum(x.nbytes for x in jax.tree.leaves(weights)), time.perf_counter()
    with tempfile.TemporaryDirectory() as folder, watching() as sizes:
        report = export(Path(folder))
    return (
        f"{time.perf_counter() - start:.0f} s, peak {max(*sizes, peak_bytes()) / size:.2f} times "
        f"{size / 1e9:.2f} GB, {report.size_bytes / 1e9:.2f} GB on disk"
    )


ROWS = {
    "transformer, 12 layers": lambda: transformer(12),
    "transformer, 120 layers": lambda: transformer(120),
    "scan, 100 steps": lambda: scan(100),
    "scan, 10,000 steps": lambda: scan(10_000),
    "resnet50, jax2tf": lambda: resnet(upstream=False),
    "resnet50, JAX's exporter": lambda: resnet(upstream=True),
    "weights as parameters": lambda: weights(closed_over=False),
    "weights closed over": lambda: weights(closed_over=True),
    "weights to TFLite": lambda: weights(closed_over=False, to="tflite"),
    "weights to TF.js": lambda: weights(closed_over=False, to="tfjs"),
    "weights to TFLite, fewer": lambda: weights(closed_over=False, to="tflite", count=3),
    "weights to TF.js, fewer": lambda: weights(closed_over=False, to="tfjs", count=3),
    "weights of a decoder": decoder,
}


def report(names, rounds):
    """For each row, the round that took the median time. Rounds are interleaved."""
    results = {name: [] for name in names}
    for name in names * rounds:
        command = [sys.executable, __file__, "--once", name]
        results[name].append(subprocess.check_output(command, text=True).splitlines()[-1])
    for name, lines in results.items():
        lines.sort(key=lambda line: float(line.split()[0]))
        print(f"{name:28}{lines[rounds // 2]}", flush=True)


if __name__ == "__main__":
    wanted = sys.argv[-1] if len(sys.argv) > 1 else ""
    if "--once" in sys.argv:
        print(ROWS[wanted]())
    else:
        names = [name for name in ROWS if name.startswith(wanted)]
        report([name for name in names if not name.startswith("weights")], rounds=5)
        report([name for name in names if name.startswith("weights")], rounds=1)
