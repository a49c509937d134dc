"""Measure exports, and print Markdown tables. `SUBCOMMAND --help` describes each benchmark."""

import argparse
import importlib
import sys
import tempfile
from pathlib import Path

# Each is a module with `add_arguments(parser)` and `run(options, folder)`. Only the chosen one is
# imported, since most import TensorFlow, which would distort the memory that `cost` measures.
SUBCOMMANDS = {
    "peers": "speed beside jax.jit and ONNX Runtime",
    "web": "speed in Chromium, beside ONNX Runtime Web",
    "converters": "speed beside hand-written TensorFlow and JAX's own exporter",
    "decoder": "speed of a language model, beside jax.jit and llama.cpp",
    "guard": "the cost of keeping NaN",
    "quantisation": "size and quality of quantised models",
    "cost": "the converter's own time and memory",
}


def main(argv):
    parser = argparse.ArgumentParser("python -m tools.benchmark", description=__doc__)
    subparsers = parser.add_subparsers(required=True, metavar="SUBCOMMAND")
    for name, summary in SUBCOMMANDS.items():
        subparser = subparsers.add_parser(
            name, help=summary, formatter_class=argparse.RawDescriptionHelpFormatter
        )
        if argv[:1] == [name]:
            module = importlib.import_module(f"{__package__}.{name}")
            subparser.description = module.__doc__
            subparser.set_defaults(run=module.run)
            module.add_arguments(subparser)
    options = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as folder:
        options.run(options, Path(folder))


if __name__ == "__main__":
    main(sys.argv[1:])
