"""`export_language_model`."""

import contextlib
import dataclasses
import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from numbers import Integral

from jax2tf.backends import selection
from jax2tf.backends.common import interrupts, timeouts
from jax2tf.backends.common.interface import Settings
from jax2tf.backends.common.language import Card
from jax2tf.errors import ExportError, InputError
from jax2tf.exporting import html, options, recording, reporting
from jax2tf.exporting.labels import read_about
from jax2tf.exporting.report import Report
from jax2tf.exporting.workspace import Workspace
from jax2tf.frontend import notices
from jax2tf.frontend.trees import Tree
from jax2tf.language import agreement, calibration, engine, verification
from jax2tf.language.cache_roles import SHORTEST_CONTEXT, find_roles
from jax2tf.language.job import Job
from jax2tf.language.quantisation import for_language_model
from jax2tf.language.reference import Reference
from jax2tf.language.signatures import Signatures
from jax2tf.language.step import Step
from jax2tf.language.stored import LanguageReader
from jax2tf.language.tokenizer import Tokenizer
from jax2tf.language.tokenizer_files import AUTO, read_tokenizer
from jax2tf.quantise.recipe import Recipe, as_recipe, check_names

_PREFILL_LENGTHS, _TOLERANCE = (8, 32, 128), 1e-3
# A runtime's first call loads the weights.
_SECONDS, _SECONDS_PER_BYTE = 120.0, 2e-7


def export_language_model(
    step: Tree,
    params: Tree,
    path: str | os.PathLike[str],
    *,
    cache: Tree,
    tokenizer: object,
    to: str | None = None,
    quantize: str | Recipe | None = None,
    examples: Iterable[str] = (),
    context: int | None = None,
    prefill_lengths: Sequence[int] | None = None,
    start_token: str | int | None = AUTO,
    stop_tokens: Sequence[str | int] | None = AUTO,
    chat_template: str | os.PathLike[str] | None = AUTO,
    overwrite: bool = False,
    tolerance: float | None = None,
    time_limit: float | None = None,
    description: str = "",
    test_cases: bool | int = False,
    html_report: str | os.PathLike[str] | None = None,
    progress: Callable[[str], None] | None = None,
    **format_options: object,
) -> Report:
    """Export a decoder with its tokenizer, and verify that it generates what JAX does.

    Args:
      step: `step(params, cache, tokens[1,T], positions[1,T])` returns `(logits[1,T,V], cache)`.
        16-bit floats in it are computed in float32.
      params: A pytree of weights, a checkpoint's path, a `Checkpoint`, or None.
      path: A ".litertlm" or ".tflite" file, or a folder; local, or an address such as
        "gs://bucket/model". It changes only once the export is whole and right.
      cache: The pytree of arrays with which a conversation starts.
      tokenizer: A `tokenizer.json`, a SentencePiece model, a folder with one, or a loaded
        tokenizer. The configuration beside it gives the chat template and the special tokens.
      to: "litertlm", "tflite", "onnx" or "savedmodel". By default the one that the suffix of
        `path` names, or else the last.
      quantize: "float16", "dynamic" for 8 bits, "int4", or a `Recipe`. Not for a SavedModel.
      examples: Texts that calibrate and measure a quantised model. By default it writes its own.
      context: The most tokens in a conversation. By default the length of the cache.
      prefill_lengths: The tokens that each prefill signature reads; by default 8, 32 and 128.
      start_token: The token before plain text, as its text or its id; None if there is none.
      stop_tokens: The tokens that end an answer.
      chat_template: Jinja text as Hugging Face has it, or a file with it; None if there is none.
      overwrite: Replace an earlier export at `path`.
      tolerance: The largest relative difference between float32 logits to accept; by default 1e-3.
        A quantised model's limit is its recipe's budget.
      time_limit: The seconds that each call of the export may take in verification.
      description: What the model does, for the format's metadata.
      test_cases: Store the start of a conversation with JAX's logits, for `verify`. None of the
        `examples` is stored.
      html_report: A file to which the report is written as a page.
      progress: Called with a line of text as each step begins.
      format_options: As for `export`.
    """
    destination = selection.checked_destination(path, to, overwrite, language_model=True)
    destination.check_signatures(2)
    form, notes = destination.form, list[str]()
    page = html.checked_path(html_report, destination.path, overwrite) if html_report else None
    own_options = selection.parsed_options(form, format_options, _KEYWORDS)
    recipe = for_language_model(as_recipe(quantize), notes.append)
    settings = Settings(
        quantize=recipe,
        about=read_about(None, description, None),
        moderate_caches=True,
        progress=progress or (lambda step: None),
    )
    options.check_limits(tolerance, time_limit)
    recording.check_wanted(test_cases, {})
    _check_sizes(context, prefill_lengths)
    selection.check_quantization(form, recipe, has_examples=True)
    selection.check_installed(form)
    texts, limit = calibration.checked_texts(examples), float(tolerance or _TOLERANCE)
    vocabulary = read_tokenizer(
        tokenizer, start_token=start_token, stop_tokens=stop_tokens, chat_template=chat_template
    )
    if form.name == "litertlm":
        engine.check_prefill_lengths(prefill_lengths or ())
        vocabulary = engine.for_engine(vocabulary)

    with interrupts.guarded() as guard, notices.collecting() as warnings:
        say = guard.before(settings.progress)
        warnings += [*notes, *selection.misleading_suffix(destination.path, form)]
        say("Checking the step in JAX")
        reference = Reference(traced := Step(step, params, cache, warnings.append))
        _check_vocabulary(vocabulary, traced.vocab_size, warnings.append)
        if recipe:
            check_names(recipe, traced.parameters.names)
        roles = find_roles(reference, context and int(context), warnings.append)
        lengths = _prefill_lengths(prefill_lengths, roles.context)
        block = agreement.checked_block(reference, roles, limit, warnings.append)
        signatures = Signatures(traced, roles, block, renames_outputs=form.name == "onnx")
        card = Card(
            context=roles.context,
            vocab_size=traced.vocab_size,
            prefill_lengths=lengths,
            cache=signatures.cache_outputs,
            text=vocabulary.text,
        )
        settings = dataclasses.replace(
            settings, progress=say, attachments=vocabulary.attachments(card)
        )
        job = Job(
            form.load(settings, own_options), reference, signatures, card, vocabulary, test_cases
        )
        size = sum(x.nbytes for x in traced.parameters.arrays)
        seconds = timeouts.TimeLimit(time_limit or _SECONDS + _SECONDS_PER_BYTE * size)
        with destination.staging() as folder, _within(seconds):
            report = job.run(form.name, Workspace(folder, destination.staged_name), texts, limit)
            if test_cases:
                reader = LanguageReader(form.read(report.path), card)
                calls = verification.as_test_cases(job.conversation, card, report)
                recording.store(calls, reader, job.backend, report, seconds)
            report.warnings = list(dict.fromkeys(warnings + report.warnings))
            guard.commit()
            reporting.put_in_place(report, destination)
            if page:
                html.write(report, page, overwrite)
    return report


_KEYWORDS = [*inspect.signature(export_language_model).parameters]


@contextlib.contextmanager
def _within(limit: timeouts.TimeLimit) -> Iterator[None]:
    try:
        with timeouts.limited(limit):
            yield
    except timeouts.OutOfTime as error:
        raise ExportError(
            f"the export gave no answer in {error.seconds:,.4g} s. If the model is only slow, "
            f"allow more, as with time_limit={10 * max(error.seconds, 6):.0f}; if not, it hangs."
        ) from None


def _check_sizes(context: object, lengths: object) -> None:
    if context is not None and not (
        isinstance(context, Integral) and int(context) >= SHORTEST_CONTEXT
    ):
        raise InputError(
            f"context is a number of tokens, {SHORTEST_CONTEXT} or more, not {context!r}"
        )
    listed = lengths if isinstance(lengths, Sequence) and lengths else [None]
    if lengths is not None and not all(isinstance(n, Integral) and int(n) > 1 for n in listed):
        raise InputError(f"`prefill_lengths` are numbers above 1, as in [8, 128], not {lengths!r}")


def _prefill_lengths(given: Sequence[int] | None, context: int) -> list[int]:
    if given and max(given) > context // 2:
        raise InputError(
            f"`prefill_lengths` has {max(given)}, and may have up to half the context of {context}"
        )
    return sorted({int(n) for n in given or _PREFILL_LENGTHS if n <= context // 2})


def _check_vocabulary(tokenizer: Tokenizer, size: int, note: Callable[[str], None]) -> None:
    """A model may have rows to spare, and a tokenizer special tokens that the model never sees."""
    text = tokenizer.text
    used = [*tokenizer.prompt([{"role": "user", "content": "Hello"}]), *text.stop_tokens]
    beyond = {*range(size, tokenizer.size)} - {*text.special_tokens.values()}
    if beyond or max(used, default=0) >= size:
        raise InputError(
            f"the step gives {size:,} logits, and the tokenizer writes ids up to "
            f"{max([*beyond, *used]):,}; give the tokenizer that the model was trained with"
        )
    if size > 1.1 * tokenizer.size + 256:
        note(
            f"the step gives {size:,} logits, and the tokenizer has {tokenizer.size:,} tokens; "
            "check that it is the one that the model was trained with"
        )
