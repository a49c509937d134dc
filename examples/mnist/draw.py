"""Train the Flax model, export it to TF.js, and serve a page on which it guesses what you draw."""

import argparse
import contextlib
import functools
import shutil
import sys
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import jax
from mnist_models import MODELS, load, train

import jax2tf

HERE = Path(__file__).resolve().parent
TFJS = HERE.parents[1] / "node_modules" / "@tensorflow" / "tfjs" / "dist" / "tf.min.js"


def build(site, steps):
    """Writes a folder of static files that any web server can host."""
    if not TFJS.exists():
        sys.exit(f"TF.js is not installed: run `npm ci` in {HERE.parents[1]}")
    model = MODELS["flax"]
    report = jax2tf.export(
        lambda params, image: jax.nn.softmax(model.apply(params, image)["logits"]),
        train(model, steps),
        site / "model",
        inputs={"image": "float32[1,28,28,1]"},
        examples=[{"image": load()[1].images[:1]}],
        to="tfjs",
        overwrite=True,
    )
    print(report)
    shutil.copytree(HERE / "page", site, dirs_exist_ok=True)
    shutil.copy(TFJS, site)


def server(site, port):
    handler = functools.partial(SimpleHTTPRequestHandler, directory=site)
    return ThreadingHTTPServer(("127.0.0.1", port), handler)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--port", type=int, default=0, help="by default, any free one")
    parser.add_argument("-o", "--output", type=Path, default=Path("out/draw"))
    options = parser.parse_args(argv)

    build(options.output, options.steps)
    with server(options.output, options.port) as running, contextlib.suppress(KeyboardInterrupt):
        print(f"Open http://127.0.0.1:{running.server_port}/ and draw. Ctrl-C stops.", flush=True)
        running.serve_forever()


if __name__ == "__main__":
    main()
