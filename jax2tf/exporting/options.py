"""Refusing options of `export` that are malformed or do not go together."""

import dataclasses
import re
from collections.abc import Iterable, Iterator, Mapping
from numbers import Number, Real
from pathlib import Path

import jax

from jax2tf.backends import DEFAULT_FORMAT, FORMATS, Format, check_choices, format_named
from jax2tf.backends.common.format import Option
from jax2tf.backends.common.interface import Settings
from jax2tf.errors import InputError, listing
from jax2tf.frontend.entry import DEFAULT_SIGNATURE, Signature
from jax2tf.frontend.state import State
from jax2tf.frontend.trees import check_depth

_SUFFIXES_OF_MODELS = {
    *(each.suffix for each in FORMATS.values()),
    *(".onnx", ".h5", ".keras", ".pb", ".pt", ".pth", ".mlmodel", ".mlpackage", ".gguf"),
}


def chosen_format(to: str | None, path: Path) -> Format:
    by_suffix = (form.name for form in FORMATS.values() if form.suffix == path.suffix.lower())
    return format_named(next(by_suffix, DEFAULT_FORMAT) if to is None else to)


def all_signatures(default: Signature, others: Mapping[str, Signature]) -> dict[str, Signature]:
    if not isinstance(others, Mapping):
        raise InputError("signatures is a dict from names to jax2tf.Signature(fn, inputs)")
    for name, signature in others.items():
        if name == DEFAULT_SIGNATURE or not re.fullmatch(r"[A-Za-z][\w.-]*", str(name), re.ASCII):
            raise InputError(
                f"{name!r} cannot name a further signature; use letters, digits and '_', "
                f"and leave '{DEFAULT_SIGNATURE}' to fn"
            )
        if not isinstance(signature, Signature):
            raise InputError(f"signatures[{name!r}] must be a jax2tf.Signature(fn, inputs)")
    every = {DEFAULT_SIGNATURE: default, **others}
    if default.fn is None and others:
        processing = default.preprocess or default.postprocess
        if default.inputs or default.examples or default.ranges or processing:
            raise InputError(
                "with no fn, inputs, examples and ranges belong in each jax2tf.Signature"
            )
        del every[DEFAULT_SIGNATURE]
    for signature in every.values():
        check_depth(signature.inputs, "inputs")
    return {name: _with_listed_examples(signature) for name, signature in every.items()}


def _with_listed_examples(signature: Signature) -> Signature:
    examples = signature.examples
    if not isinstance(examples, Iterable) or hasattr(examples, "shape"):
        raise InputError("examples is a list of dicts, each with an array for every input")
    listed = [examples] if isinstance(examples, Mapping) else list(examples)
    return dataclasses.replace(signature, examples=listed)


def check_options(
    form: Format,
    settings: Settings,
    signatures: Mapping[str, Signature],
    state: State,
    tolerance: object,
) -> None:
    if not isinstance(state.explicit, bool):
        raise InputError(f"explicit_state is True or False, not {state.explicit!r}")
    if settings.jit_compile != "auto" and not isinstance(settings.jit_compile, bool):
        raise InputError(f"jit_compile is True, False or 'auto', not {settings.jit_compile!r}")
    if not isinstance(settings.exact_dtypes, bool):
        raise InputError(f"exact_dtypes is True or False, not {settings.exact_dtypes!r}")
    if tolerance is not None and not (isinstance(tolerance, Real) and float(tolerance) >= 0):
        raise InputError(f"tolerance is a number, 0 or more, not {tolerance!r}")
    if not callable(settings.progress):
        raise InputError("progress is a function that takes a line of text, such as print")
    if any(s.postprocess is not None and not callable(s.postprocess) for s in signatures.values()):
        raise InputError("postprocess is a function from the model's outputs to the signature's")
    used: dict[Option, object] = {
        "jit_compile": settings.jit_compile,
        "trainable": settings.trainable,
        "preprocess": any(s.preprocess is not None for s in signatures.values()),
        "postprocess": any(s.postprocess is not None for s in signatures.values()),
        "signatures": len(signatures) > 1,
        "state": state.held,
        "buckets": settings.buckets,
        "save_options": settings.save_options is not None,
        "delegate": settings.delegate,
    }
    if state.explicit and state.initial and (used["preprocess"] or used["postprocess"]):
        raise InputError(
            "preprocess and postprocess need the state in the export; drop explicit_state"
        )
    check_choices(form, used, settings.quantize, all(map(_has_real_inputs, signatures.values())))


def check_time_limit(seconds: object) -> None:
    is_number = isinstance(seconds, Real) and not isinstance(seconds, bool)
    if seconds is not None and not (is_number and float(seconds) > 0):  # type: ignore[arg-type]
        raise InputError(f"time_limit is a number of seconds above 0, not {seconds!r}")


def _has_real_inputs(signature: Signature) -> bool:
    """Arrays that stand in for the specs count as an example."""
    specs = jax.tree.leaves(signature.inputs)
    arrays = (getattr(spec, "example", spec) for spec in specs)
    return bool(signature.examples) or all(
        hasattr(x, "__array__") or isinstance(x, Number) for x in arrays
    )


def check_found_state(
    form: Format, settings: Settings, signatures: Mapping[str, Signature], state: State
) -> None:
    """What a module changes is known only once it is traced."""
    try:
        if state.found:
            check_options(form, settings, signatures, state, None)
    except InputError as error:
        names = listing(name.removeprefix("state_") for name in state.found.values())
        raise InputError(f"the model changes {names}, and {error}") from None


def misleading_suffix(path: Path, form: Format) -> Iterator[str]:
    if (suffix := path.suffix.lower()) in _SUFFIXES_OF_MODELS and suffix != form.suffix:
        yield f"{path.name} is a {form.title}, whatever its suffix says; `to` chooses the format"
