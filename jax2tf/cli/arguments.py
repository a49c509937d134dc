"""The command line's grammar. Imports nothing heavy, so that --help answers at once."""

import argparse
from typing import NoReturn, TypedDict

from jax2tf import __version__
from jax2tf.backends import FORMATS
from jax2tf.backends.selection import default_format, formats_for, quantization_choices
from jax2tf.cli import format_flags
from jax2tf.cli import language_arguments as language
from jax2tf.cli.values import UsageError, non_negative, seconds


class _Repeated(TypedDict):
    action: str
    default: list[str]


_REPEATED: _Repeated = {"action": "append", "default": []}
_EXAMPLES = """\
examples:
  jax2tf export model.py:CNN --params ckpt/ --input 'image=float32[b,224,224,3]' -o cnn
  jax2tf export nets:load --input 'ids=int32[b,t]' --to tfjs -o web/model
  jax2tf check model.py:CNN --params cnn.msgpack --input 'image=f32[?,28,28,1]'
"""
_EXISTING_EXAMPLES = """\
examples:
  jax2tf export model.py:CNN --params ckpt/ --example real.npz --test-cases -o cnn.tflite
  jax2tf verify cnn.tflite
  jax2tf inspect cnn.tflite --code kotlin
"""


class _Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str, epilog: str = _EXAMPLES, **_: object) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(
            prog, None, description, epilog, formatter_class=formatter, allow_abbrev=False
        )

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}\nSee '{self.prog} --help'.")


def build_parser() -> argparse.ArgumentParser:
    titles = ", ".join(dict.fromkeys(each.title for each in FORMATS.values()))
    parser = _Parser("jax2tf", f"Export a JAX model as one of these: {titles}.")
    parser.add_argument("--version", action="version", version=f"jax2tf {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def add(
        name: str, run: str, summary: str, examples: str = _EXAMPLES
    ) -> argparse.ArgumentParser:
        """Adds a command. `run` names its function, which is imported only when it is called."""
        command = commands.add_parser(name, help=summary, description=summary, epilog=examples)
        command.set_defaults(run=f"jax2tf.cli.{run}")
        return command

    summary = "convert a model, write it, and compare its answers with JAX's"
    _add_model_arguments(command := add("export", "commands:export", summary))
    _add_export_arguments(command)
    _add_app_arguments(command)
    format_flags.add_to(command)
    _add_message_arguments(command)

    summary = "say for each target whether a model converts, and what stands in the way"
    _add_model_arguments(command := add("check", "commands:check", summary))
    command.add_argument(
        "--to",
        choices=formats_for(),
        action="append",
        help="report only on this target; may be repeated (default: all)",
    )
    _add_message_arguments(command)

    summary = "show an export's signatures, ops, precisions, oldest runtime and metadata"
    command = add("inspect", "existing:inspect", summary, _EXISTING_EXAMPLES)
    command.add_argument("path", metavar="PATH", help="an export, or another tool's model")
    command.add_argument(
        "--code",
        nargs="?",
        const="all",
        type=str.lower,
        choices=("all", "python", "javascript", "c++", "kotlin"),
        help="show only the lines that load it, in this language or in all",
    )
    _add_message_arguments(command)

    summary = "run an export on its stored test cases, and compare its answers with JAX's"
    _add_verify_arguments(command := add("verify", "existing:verify", summary, _EXISTING_EXAMPLES))
    _add_message_arguments(command)

    summary = "export a decoder with its tokenizer, and verify that it generates what JAX does"
    command = add("export-language-model", "language:export", summary, language.EXPORT_EXAMPLE)
    language.add_model(command)
    _add_weight_arguments(command)
    language.add_export(command)
    _add_message_arguments(command)

    summary = "talk to an exported language model in the terminal"
    language.add_chat(add("chat", "chat:chat", summary, language.CHAT_EXAMPLE))

    summary = "serve or write a page on which an exported language model chats in the browser"
    language.add_page(add("page", "page:page", summary, language.PAGE_EXAMPLE))
    return parser


def _add_message_arguments(command: argparse.ArgumentParser) -> None:
    output = command.add_argument_group("messages").add_argument
    output("--json", action="store_true", help="print the report, or the error, as JSON")
    output("-q", "--quiet", action="store_true", help="show no progress")
    output("--debug", action="store_true", help="show tracebacks and TensorFlow's own logs")


def _add_verify_arguments(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("path", metavar="PATH", help="an export that was made with --test-cases")
    add("--cases", metavar="FILE", help="its test cases, if they have been moved")
    add("--allow-changed", action="store_true", help="run it even if another tool has changed it")
    add("--time-limit", type=seconds, metavar="SECONDS", help="for each call")


def _add_app_arguments(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("for the app").add_argument
    add(
        "--labels",
        metavar="[OUTPUT=]FILE",
        help="a text file with the name of a class on each line",
        **_REPEATED,
    )
    add("--description", metavar="TEXT", default="", help="what the model does")
    add(
        "--input-description",
        metavar="NAME=TEXT",
        help="what an input has to hold, such as 'image=RGB, from 0 to 1'",
        **_REPEATED,
    )
    add(
        "--test-cases",
        nargs="?",
        type=int,
        const=True,
        default=False,
        metavar="N",
        help="store a few inputs, or N, with JAX's answers for 'jax2tf verify'; "
        "they include --example files, which may be private",
    )


def _add_model_arguments(command: argparse.ArgumentParser) -> None:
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
        **_REPEATED,
    )
    model("--method", metavar="NAME", help="the module's method to call (default: __call__)")
    model(
        "--kwarg",
        metavar="NAME=VALUE",
        help="a constant argument for the call, such as train=False",
        **_REPEATED,
    )
    model(
        "--vmap",
        action="store_true",
        help="the model takes one example: map it over the first axis of every input",
    )

    _add_weight_arguments(command)

    inputs = command.add_argument_group("inputs").add_argument
    inputs(
        "-i",
        "--input",
        metavar="NAME=SPEC",
        help="one for each input, such as 'image=float32[b,224,224,3]'; "
        "a name, ?, None or -1 is a dynamic dimension",
        **_REPEATED,
    )
    inputs("--constraint", metavar="TEXT", help="such as 't <= 512'", **_REPEATED)
    inputs(
        "--example",
        metavar="FILE",
        help="real inputs to verify and calibrate on: an .npz with one array for each input, "
        "or an .npy",
        **_REPEATED,
    )


def _add_weight_arguments(command: argparse.ArgumentParser) -> None:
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


def _add_export_arguments(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("export").add_argument
    add("-o", "--output", metavar="PATH", required=True, help="where to write the export")
    default = f"the one that PATH's suffix names, or else {default_format().name}"
    add("--to", choices=FORMATS, help=f"the format (default: {default})")
    add("--overwrite", action="store_true", help="replace an earlier export at PATH")
    add(
        "--quantize",
        choices=dict.fromkeys(name for each in FORMATS.values() for name in each.quantizations),
        help=quantization_choices(),
    )
    add(
        "--quantize-weight",
        metavar="NAME=KIND",
        **_REPEATED,
        help="the precision of the weights of that name, such as 'head/*=float32'",
    )
    add(
        "--budget",
        type=non_negative,
        metavar="X",
        help="the error allowed, over an output's spread",
    )
    add("--integer-io", action="store_true", help="inputs and outputs travel as int8 or int16 too")
    add("--logits", metavar="NAME", **_REPEATED, help="an output to judge as a softmax's input")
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
    add("--tolerance", type=non_negative, metavar="X", help="the largest error allowed against JAX")
    add(
        "--range",
        metavar="NAME=LOW,HIGH",
        **_REPEATED,
        help="the values that an input takes, such as ids=1,999; verification makes up no others",
    )
    add(
        "--time-limit",
        type=seconds,
        metavar="SECONDS",
        help="for each call of the export in verification (default: a minute or more)",
    )
    add(
        "--no-assume-finite",
        dest="assume_finite",
        action="store_false",
        help="match JAX element for element on inputs with NaN or infinity, at some cost in speed",
    )
