"""Export SmolLM2 in int4, and serve a page on which it chats, in the browser, through LiteRT.js."""

import argparse
import contextlib
import functools
import json
import shutil
import sys
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import generate
from smollm2_model import download, pretrained
from tokenizers import Tokenizer

HERE = Path(__file__).resolve().parent
PACKAGES = HERE.parents[1] / "node_modules"
LIBRARIES = {
    "litert.js": "@litertjs/core/dist/index.js",
    "wasm-utils.js": "@litertjs/wasm-utils/dist/index.js",
    "tokenizers.js": "@huggingface/tokenizers/dist/tokenizers.min.mjs",
}


def build(site, quantize, context, quick):
    """Writes a folder of static files that any web server can host."""
    if not all((PACKAGES / file).exists() for file in LIBRARIES.values()):
        sys.exit(f"LiteRT.js or the tokenizer is not installed: run `npm ci` in {HERE.parents[1]}")
    model, folder = pretrained(), download()
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    print("Letting the model write its own calibration text", flush=True)
    examples = generate.calibration(model, tokenizer, context, 2 if quick else None)
    path = site / "smollm2.tflite"
    print(generate.export(model, path, context, examples, quantize=quantize, progress=print))
    assemble(site, quantize, context)


def assemble(site, quantize, context):
    """Copies the page, its libraries and the tokenizer beside the model."""
    shutil.copytree(HERE / "page", site, dirs_exist_ok=True)
    shutil.copytree(PACKAGES / "@litertjs/core/wasm", site / "wasm", dirs_exist_ok=True)
    for name, file in LIBRARIES.items():
        shutil.copyfile(PACKAGES / file, site / name)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(download() / name, site / name)
    settings = {
        "bytes": (site / "smollm2.tflite").stat().st_size,
        "precision": quantize or "float32",
        "context": context,
        "chunk": generate.CHUNK,
        "system": generate.SYSTEM,
        "endOfTurn": generate.END_OF_TURN,
    }
    (site / "settings.json").write_text(json.dumps(settings))


class CrossOriginIsolated(SimpleHTTPRequestHandler):
    """Serves files with the headers that a page needs to share memory between threads."""

    def end_headers(self):
        self.send_header("Cross-Origin-Opener-Policy", "same-origin")
        self.send_header("Cross-Origin-Embedder-Policy", "require-corp")
        super().end_headers()


def server(site, port):
    handler = functools.partial(CrossOriginIsolated, directory=site)
    return ThreadingHTTPServer(("127.0.0.1", port), handler)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quantize", choices=["int4", "dynamic", "float16"], default="int4")
    parser.add_argument("--context", type=int, default=512, help="the tokens that it remembers")
    parser.add_argument("--port", type=int, default=0, help="by default, any free one")
    parser.add_argument("--reuse", action="store_true", help="serve what an earlier run built")
    parser.add_argument("--quick", action="store_true", help="calibrate on a quarter of the text")
    parser.add_argument("--no-serve", action="store_true", help="only build the site")
    parser.add_argument("-o", "--output", type=Path, default=Path("out/chat"))
    options = parser.parse_args(argv)
    if options.context < 256:
        parser.error("--context is at least 256")

    if not (options.reuse and (options.output / "settings.json").exists()):
        build(options.output, options.quantize, options.context, options.quick)
    if options.no_serve:
        return
    with server(options.output, options.port) as running, contextlib.suppress(KeyboardInterrupt):
        print(f"Open http://127.0.0.1:{running.server_port}/ and ask. Ctrl-C stops.", flush=True)
        running.serve_forever()


if __name__ == "__main__":
    main()
