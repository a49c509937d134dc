"""What `export-language-model` does. Cheap checks come first."""

import argparse
from pathlib import Path

import jax

from jax2tf.backends import selection
from jax2tf.cli import commands, format_flags, locate
from jax2tf.cli.console import Console
from jax2tf.cli.values import UsageError
from jax2tf.errors import InputError
from jax2tf.exporting import html
from jax2tf.frontend.trees import Tree
from jax2tf.language.api import export_language_model
from jax2tf.language.tokenizer_files import AUTO, read_tokenizer
from jax2tf.loading import calling


def export(options: argparse.Namespace, console: Console) -> int:
    destination = selection.checked_destination(
        options.output, options.to, options.overwrite, language_model=True
    )
    destination.check_signatures(2)
    form, page = destination.form, None
    if options.html_report:
        page = html.checked_path(options.html_report, destination.path, options.overwrite)
    recipe = commands.recipe_of(options)
    format_options: dict[str, Tree] = format_flags.keywords(options)
    selection.parsed_options(form, format_options)
    selection.check_quantization(form, recipe, has_examples=True)
    selection.check_installed(form)
    stops = [_token(text) for text in options.stop_token or [None]]
    text: dict[str, Tree] = {
        "start_token": _token(options.start_token),
        "stop_tokens": [token for token in stops if token is not None],
        "chat_template": _token(options.chat_template),
    }
    read_tokenizer(options.tokenizer, **text)
    examples = [_read_text(file) for file in options.example]

    module = commands.import_model(options, console)
    holder, _, name = options.cache.rpartition(":")
    is_elsewhere = holder and not options.model.startswith(f"{holder}:")
    found = locate.look_up(locate.import_module(holder) if is_elsewhere else module, name)
    cache = _cache(found, options.context)
    one = jax.ShapeDtypeStruct((1, 1), "int32")
    inputs = {"cache": jax.eval_shape(lambda: cache), "tokens": one, "positions": one}
    model = commands.load(module, options, inputs, console)
    report = export_language_model(
        model.fn,
        model.params,
        options.output,
        cache=cache,
        tokenizer=options.tokenizer,
        to=form.name,
        quantize=recipe,
        examples=examples,
        context=options.context,
        prefill_lengths=options.prefill_length,
        overwrite=options.overwrite,
        tolerance=options.tolerance,
        time_limit=options.time_limit,
        description=options.description,
        test_cases=options.test_cases,
        progress=console.progress,
        **text,
        **format_options,
    )
    return commands.show(report, page, options, console)


def _token(text: str | None) -> str | int | None:
    if text is None:
        return AUTO
    return None if text.lower() == "none" else int(text) if text.isdecimal() else text


def _cache(found: Tree, context: int | None) -> Tree:
    """Returns the cache, from the object that --cache names."""
    if not (callable(found) and jax.tree_util.all_leaves([found])):
        return found
    parameters = calling.parameters_of(found)
    needed, names = calling.required(parameters), calling.names_of(parameters)
    if len(needed) > (context is not None):
        raise UsageError(
            f"the function of --cache needs {', '.join(needed)}; it may take one argument, the "
            "number of tokens, which --context gives"
        )
    if needed:
        return found(**{needed[0]: context})
    return found(context=context) if context and "context" in names else found()


def _read_text(file: str) -> str:
    try:
        return Path(file).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot read --example {file} ({error}); give a text in UTF-8") from None
