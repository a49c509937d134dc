"""The command line's grammar. Imports nothing heavy, so that --help answers at once."""

import argparse
import ast
import contextlib
import math
from collections.abc import Iterable
from typing import Any, NoReturn

from jax2tf import __version__
from jax2tf.backends import DEFAULT_FORMAT, FORMATS, quantization_choices
from jax2tf.errors import InputError

_MAX_LITERAL_LENGTH = 4096
_EXAMPLES = """\
examples:
  jax2tf export model.py:CNN --params ckpt/ --input 'image=float32[b,224,224,3]' -o cnn
  jax2tf export nets:load --input 'ids=int32[b,t]' --to tfjs -o web/model
  jax2tf check model.py:CNN --params cnn.msgpack --input 'image=f32[?,28,28,1]'
"""


class UsageError(InputError):
    """The command line itself is malformed."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}\nSee '{self.prog} --help'.")


def build_parser() -> argparse.ArgumentParser:
    style: dict[str, Any] = {
        "epilog": _EXAMPLES,
        "formatter_class": argparse.RawDescriptionHelpFormatter,
        "allow_abbrev": False,
    }
    parser = _Parser(
        prog="jax2tf",
        description="Turn a JAX model into a SavedModel, a TF.js model or a TFLite model.",
        **style,
    )
    parser.add_argument("--version", action="version", version=f"jax2tf {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in (
        ("export", "convert a model, write it, and compare its answers with JAX's"),
        ("check", "say for each target whether a model converts, and what stands in the way"),
    ):
        command = commands.add_parser(name, help=summary, description=summary, **style)
        _add_model_arguments(command)
        if name == "export":
            _add_export_arguments(command)
        else:
            command.add_argument(
                "--to",
                choices=FORMATS,
                action="append",
                help="report only on this target; may be repeated (default: all)",
            )
        output = command.add_argument_group("messages").add_argument
        output("--json", action="store_true", help="print the report, or the error, as JSON")
        output("-q", "--quiet", action="store_true", help="show no progress")
        output("--debug", action="store_true", help="show tracebacks and TensorFlow's own logs")
    return parser


def _add_model_arguments(command: argparse.ArgumentParser) -> None:
    repeated: dict[str, Any] = {"action": "append", "default": []}
    model = command.add_argument_group("model").add_argument
    model(
        "model",
        metavar="MODULE:NAME",
        help="a dotted module or a .py file, and in it a function, a Flax, Equinox, Haiku, Keras "
        "or transformers model, a (model, params) pair, or a factory of one of these",
    )
    model(
        "--build",
        metavar="NAME=VALUE",
        help="an argument for the class or factory, such as num_classes=10",
        **repeated,
    )
    model("--method", metavar="NAME", help="the module's method to call (default: __call__)")
    model(
        "--kwarg",
        metavar="NAME=VALUE",
        help="a constant argument for the call, such as train=False",
        **repeated,
    )
    model(
        "--vmap",
        action="store_true",
        help="the model takes one example: map it over the first axis of every input",
    )

    weights = command.add_argument_group("weights").add_argument
    weights("--params", metavar="PATH", help="an Orbax, msgpack, safetensors, npz or .eqx file")
    weights("--params-key", metavar="KEY", help="the part of it to use, such as ema_params")
    weights(
        "--ignore-extra-params",
        action="store_true",
        help="accept a checkpoint that holds weights which the model lacks",
    )

    weights(
        "--ignore-missing-params",
        action="store_true",
        help="let variables that the checkpoint lacks keep the model's own values",
    )

    inputs = command.add_argument_group("inputs").add_argument
    inputs(
        "-i",
        "--input",
        metavar="NAME=SPEC",
        help="one for each input, such as 'image=float32[b,224,224,3]'; "
        "a name, ?, None or -1 is a dynamic dimension",
        **repeated,
    )
    inputs("--constraint", metavar="TEXT", help="such as 't <= 512'", **repeated)
    inputs(
        "--example",
        metavar="FILE",
        help="real inputs to verify and calibrate on: an .npz with one array for each input, "
        "or an .npy",
        **repeated,
    )


def _add_export_arguments(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("export").add_argument
    add("-o", "--output", metavar="PATH", required=True, help="where to write the export")
    add(
        "--to",
        choices=FORMATS,
        help=f"the format (default: the one that PATH's suffix names, or else {DEFAULT_FORMAT})",
    )
    add("--overwrite", action="store_true", help="replace an earlier export at PATH")
    add(
        "--jit-compile",
        nargs="?",
        choices=("true", "false", "auto"),
        type=str.lower,
        const="true",
        default="false",
        help="compile with XLA; auto times the candidates and keeps the fastest",
    )
    add("--trainable", action="store_true", help="keep variables and gradients, for fine-tuning")
    add(
        "--quantize",
        choices=dict.fromkeys(name for each in FORMATS.values() for name in each.quantizations),
        help=quantization_choices(),
    )
    add(
        "--quantize-weight",
        metavar="NAME=KIND",
        action="append",
        default=[],
        help="the precision of the weights of that name, such as 'head/*=float32'",
    )
    add("--budget", type=_tolerance, metavar="X", help="the error allowed, over an output's spread")
    add("--integer-io", action="store_true", help="inputs and outputs travel as int8 or int16 too")
    add("--html-report", metavar="FILE", help="write the report as a page, with error by layer")
    add(
        "--exact-dtypes",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="keep inputs and outputs such as uint8 or int64 in that type (the default), "
        "or let them travel in 32 bits",
    )
    add(
        "--explicit-state",
        action="store_true",
        help="make what the model changes pairs of inputs and outputs, and not part of the export",
    )
    add(
        "--delegate",
        choices=dict.fromkeys(name for each in FORMATS.values() for name in each.delegates),
        help="keep to the ops of this delegate, and report those that cannot",
    )
    add(
        "--bucket",
        metavar="NAME=SIZES",
        action="append",
        default=[],
        help="the sizes to which a dynamic dimension is padded, such as b=1,8,32",
    )
    add(
        "--pad-value",
        metavar="NAME=VALUE",
        action="append",
        default=[],
        help="what an input is padded with, such as mask=0",
    )
    add("--tolerance", type=_tolerance, metavar="X", help="the largest error allowed against JAX")
    add(
        "--range",
        metavar="NAME=LOW,HIGH",
        action="append",
        default=[],
        help="the values that an input takes, such as ids=1,999; verification makes up no others",
    )
    add(
        "--time-limit",
        type=_seconds,
        metavar="SECONDS",
        help="for each call of the export in verification (default: a minute or more)",
    )
    add(
        "--no-assume-finite",
        dest="assume_finite",
        action="store_false",
        help="match JAX element for element on inputs with NaN or infinity, at some cost in speed",
    )


def _tolerance(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not value >= 0:
        raise argparse.ArgumentTypeError(f"give a number of at least 0, such as 1e-3, not {text!r}")
    return value


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise argparse.ArgumentTypeError(f"give a number of seconds above 0, not {text!r}")


def named_ranges(items: Iterable[str]) -> dict[str, tuple[float, float]]:
    ranges = {}
    for name, text in named_texts("--range", items, "ids=1,999").items():
        try:
            low, high = map(float, text.strip("()[]").split(","))
        except ValueError:
            raise UsageError(
                f"--range {name} needs the lowest and the highest value, as in --range {name}=0,255"
            ) from None
        ranges[name] = low, high
    return ranges


def named_texts(flag: str, items: Iterable[str], example: str) -> dict[str, str]:
    """Reads repeated NAME=TEXT options."""
    named: dict[str, str] = {}
    for item in items:
        name, equals, text = (part.strip() for part in item.partition("="))
        if not (equals and name):
            raise UsageError(f"{flag} {item!r:.80} needs a name, as in {flag} '{example}'")
        if name in named:
            raise UsageError(f"{flag} {name} is given twice")
        named[name] = text
    return named


def named_literals(flag: str, items: Iterable[str]) -> dict[str, Any]:
    """Reads repeated NAME=VALUE options, whose values are parsed and never evaluated."""
    texts = named_texts(flag, items, "train=False")
    return {name: _literal(f"{flag} {name}", text) for name, text in texts.items()}


def _literal(option: str, text: str) -> object:
    if len(text) > _MAX_LITERAL_LENGTH:
        raise UsageError(f"{option} is longer than {_MAX_LITERAL_LENGTH} characters")
    # Left as a string, "false" would count as true.
    words = {"true": True, "false": False, "none": None, "null": None}
    words_and_numbers = {**words, "inf": math.inf, "-inf": -math.inf, "nan": math.nan}
    if text.lower() in words_and_numbers:
        return words_and_numbers[text.lower()]
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if text and not set(text) & set("()[]{}'\""):
            return text
    raise UsageError(
        f"{option}: cannot read {text!r:.80}; give a number, True, False, None, a word, "
        "a quoted string, or a tuple, list or dict of these"
    )
