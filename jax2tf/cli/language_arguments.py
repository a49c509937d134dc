"""The grammar of the commands for language models."""

import argparse

from jax2tf.backends.selection import formats_for
from jax2tf.cli import format_flags
from jax2tf.cli.values import fraction, non_negative, positive_integer, seconds, whole_number

EXPORT_EXAMPLE = """\
example:
  jax2tf export-language-model model.py:step --params ckpt/ --cache empty_cache --context 2048 \\
      --tokenizer tokenizer.json --quantize int4 -o model.litertlm
"""
CHAT_EXAMPLE = """\
examples:
  jax2tf chat model.litertlm
  echo 'Why is the sky blue?' | jax2tf chat model.tflite --temperature 0
"""
PAGE_EXAMPLE = """\
examples:
  jax2tf page model.tflite
  jax2tf page model.litertlm --system 'Answer in French.' -o site
"""


def add_model(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("model").add_argument
    add(
        "model",
        metavar="MODULE:NAME",
        help="step(params, cache, tokens[1,T], positions[1,T]) -> (logits[1,T,V], cache), "
        "a (step, params) pair, or a factory of one of these",
    )
    add(
        "--cache",
        metavar="NAME",
        required=True,
        help="in that module, or as MODULE:NAME: the empty cache, or a function that returns it",
    )
    add(
        "--context",
        type=positive_integer,
        metavar="N",
        help="the most tokens in a conversation, also passed to the function of --cache "
        "(default: the cache's length)",
    )
    for flag, help_text in (("--build", "for the factory"), ("--kwarg", "for each step")):
        add(
            flag, metavar="NAME=VALUE", action="append", default=[], help=f"an argument {help_text}"
        )
    command.set_defaults(method=None, vmap=False)

    text = command.add_argument_group("text", "By default these are read beside the tokenizer.")
    add = text.add_argument
    add(
        "--tokenizer",
        metavar="PATH",
        required=True,
        help="a tokenizer.json, a SentencePiece model, or its folder",
    )
    add("--chat-template", metavar="FILE", help="a Jinja template, or none")
    add("--start-token", metavar="TOKEN", help="its text or id, or none")
    add("--stop-token", metavar="TOKEN", action="append", help="likewise; may be repeated")


def add_export(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("export").add_argument
    add("-o", "--output", metavar="PATH", required=True, help="where to write the export")
    formats = formats_for(language_model=True)
    add("--to", choices=formats, help="the format (default: as for export)")
    add("--overwrite", action="store_true", help="replace an earlier export at PATH")
    add("--quantize", choices=formats["litertlm"].quantizations, help="not for a SavedModel")
    add(
        "--quantize-weight",
        metavar="NAME=KIND",
        action="append",
        default=[],
        help="the precision of the weights of that name, such as 'embed=dynamic'",
    )
    add(
        "--budget",
        type=non_negative,
        metavar="X",
        help="the error allowed, over the logits' spread",
    )
    add(
        "--example",
        metavar="FILE",
        action="append",
        default=[],
        help="a text to calibrate and measure on (default: the model writes its own)",
    )
    add(
        "--prefill-length",
        type=positive_integer,
        metavar="N",
        action="append",
        help="the tokens that one prefill signature reads; may be repeated",
    )
    add("--description", metavar="TEXT", default="", help="what the model does")
    add("--html-report", metavar="FILE", help="write the report as a page")
    add("--tolerance", type=non_negative, metavar="X", help="the largest error allowed against JAX")
    add("--time-limit", type=seconds, metavar="SECONDS", help="for each call in verification")
    add(
        "--test-cases", action="store_true", help="store a few of JAX's logits, for 'jax2tf verify'"
    )
    command.set_defaults(integer_io=False, logits=[])
    format_flags.add_to(command)


def add_chat(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("path", metavar="PATH", help="what export-language-model wrote")
    add("--system", metavar="TEXT", help="the system message")
    add("--max-tokens", type=positive_integer, metavar="N", help="the longest answer")
    add("--threads", type=positive_integer, metavar="N", help="default: one for each core")
    add = command.add_argument_group("sampling").add_argument
    add(
        "--temperature",
        type=non_negative,
        default=0.7,
        metavar="X",
        help="0 is greedy (default: 0.7)",
    )
    add("--top-k", type=whole_number, default=40, metavar="N", help="0 is no limit (default: 40)")
    add("--top-p", type=fraction, default=0.95, metavar="X", help="1 is no limit (default: 0.95)")
    add("--seed", type=whole_number, metavar="N", help="makes the answers repeatable")
    command.add_argument(
        "--debug", action="store_true", help="show tracebacks and the runtime's logs"
    )
    command.set_defaults(json=False, quiet=True)


def add_page(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("path", metavar="PATH", help="what export-language-model wrote, or a page's folder")
    add("-o", "--output", metavar="FOLDER", help="write the page there; serve it only with --port")
    add("--overwrite", action="store_true", default=None, help="replace an earlier page")
    add("--port", type=whole_number, metavar="N", help="on 127.0.0.1 (default: any free one)")
    add("--system", metavar="TEXT", help="the system message")
    add("--temperature", type=non_negative, metavar="X", help="0 is greedy (default: 0.7)")
    add("--debug", action="store_true", help="show tracebacks")
    command.set_defaults(json=False, quiet=False)
