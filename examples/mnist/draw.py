"""Train the Flax model, export it to TF.js, and serve a page on which it guesses what you draw."""

import argparse
import contextlib
import functools
import hashlib
import json
import shutil
import sys
import tempfile
from base64 import b64encode
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import jax
from mnist_models import MODELS, load, train

import jax2tf

HERE = Path(__file__).resolve().parent
TFJS = HERE.parents[1] / "node_modules" / "@tensorflow" / "tfjs" / "dist" / "tf.min.js"
CHECKSUMS = "draw-checksums.json"


def checksums(site):
    """Yields each file's name and hash, in the form in which a browser checks a download."""
    for file in site.rglob("*"):
        if file.is_file() and file.name not in (CHECKSUMS, ".DS_Store"):
            digest = b64encode(hashlib.sha256(file.read_bytes()).digest()).decode()
            yield file.relative_to(site).as_posix(), f"sha256-{digest}"


def check_replaceable(site):
    """Exits unless `site` is new, empty, or as an earlier run left it."""
    advice = "choose another folder with -o"
    if file := next((x for x in (site, *site.parents) if x.is_file()), None):
        sys.exit(f"{file} is a file; {advice}")
    record = site / CHECKSUMS
    written = record.read_text(errors="replace") if record.is_file() else ""
    for name, checksum in checksums(site):
        if f'"{name}": "{checksum}"' not in written:
            sys.exit(f"{site / name} is not as this script wrote it, so it is kept; {advice}")


def build(site, steps):
    """Writes a folder of static files that any web server can host."""
    if not TFJS.exists():
        sys.exit(f"TF.js is not installed: run `npm ci` in {HERE.parents[1]}")
    check_replaceable(site := site.resolve())
    site.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".draw-", dir=site.parent) as scratch:
        staged = shutil.copytree(HERE / "page", Path(scratch, "new"))
        shutil.copy(TFJS, staged)
        model = MODELS["flax"]
        report = jax2tf.export(
            lambda params, image: jax.nn.softmax(model.apply(params, image)["logits"]),
            train(model, steps),
            staged / "model",
            inputs={"image": "float32[1,28,28,1]"},
            examples=[{"image": load()[1].images[:1]}],
            to="tfjs",
        )
        (staged / CHECKSUMS).write_text(json.dumps(dict(checksums(staged)), indent=1))
        check_replaceable(site)  # Again: training takes a while.
        site.rename(Path(scratch, "old"))
        staged.rename(site)
    print(str(report).replace(str(staged), str(site)))


def server(site, port):
    handler = functools.partial(SimpleHTTPRequestHandler, directory=site.resolve())
    try:
        return ThreadingHTTPServer(("127.0.0.1", port), handler)
    except (OSError, OverflowError) as error:
        sys.exit(f"Cannot serve on port {port}: {error}. Leave out --port to take a free one.")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--port", type=int, default=0, help="by default, any free one")
    parser.add_argument("-o", "--output", type=Path, default=Path("out/draw"))
    options = parser.parse_args(argv)

    with server(options.output, options.port) as running, contextlib.suppress(KeyboardInterrupt):
        build(options.output, options.steps)
        print(f"Open http://127.0.0.1:{running.server_port}/ and draw. Ctrl-C stops.", flush=True)
        running.serve_forever()


if __name__ == "__main__":
    main()
