"""Refusing options of `export` that are malformed or do not go together."""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from numbers import Number, Real

import jax
import numpy as np

from jax2tf.backends import selection
from jax2tf.backends.common import timeouts
from jax2tf.backends.common.format import Format
from jax2tf.errors import InputError, listing
from jax2tf.exporting.quantised.datasets import is_placeholder
from jax2tf.frontend import compat
from jax2tf.frontend.entry import DEFAULT_SIGNATURE, Signature
from jax2tf.frontend.state import State
from jax2tf.frontend.trees import Tree, check_depth
from jax2tf.quantise.recipe import Recipe


def all_signatures(default: Signature, others: Mapping[str, Signature]) -> dict[str, Signature]:
    """Returns the signatures by name, the default one first, each with a list of examples."""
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
        if signature.postprocess is not None and not callable(signature.postprocess):
            raise InputError(
                "postprocess is a function from the model's outputs to the signature's"
            )
    return {name: _with_listed_examples(signature) for name, signature in every.items()}


def _with_listed_examples(signature: Signature) -> Signature:
    examples = signature.examples
    if not isinstance(examples, Iterable) or hasattr(examples, "shape"):
        raise InputError("examples is a list of dicts, each with an array for every input")
    listed = [examples] if isinstance(examples, Mapping) else list(examples)
    return dataclasses.replace(signature, examples=listed)


def check_limits(tolerance: object, seconds: object) -> None:
    if tolerance is not None and not (isinstance(tolerance, Real) and float(tolerance) >= 0):
        raise InputError(f"tolerance is a number, 0 or more, not {tolerance!r}")
    timeouts.check_seconds(seconds)


def check_format_fits(
    form: Format, signatures: Mapping[str, Signature], state: State, recipe: Recipe | None
) -> None:
    """Raises unless the format can hold this model, and can be written here."""
    for each in signatures.values():
        if each.preprocess is not None:
            selection.check_capability(form, "preprocess")
        if each.postprocess is not None:
            selection.check_capability(form, "postprocess")
    if len(signatures) > 1:
        selection.check_capability(form, "signatures")
    _check_state(form, signatures, state)
    has_examples = not recipe or all(map(_has_real_inputs, signatures.values()))
    selection.check_quantization(form, recipe, has_examples=has_examples)
    selection.check_installed(form)


def _check_state(form: Format, signatures: Mapping[str, Signature], state: State) -> None:
    if not isinstance(state.explicit, bool):
        raise InputError(f"explicit_state is True or False, not {state.explicit!r}")
    if state.held:
        selection.check_capability(form, "state")
    steps = (step for each in signatures.values() for step in (each.preprocess, each.postprocess))
    if state.explicit and state.names and any(step is not None for step in steps):
        raise InputError(
            "preprocess and postprocess need the state in the export; drop explicit_state"
        )


def check_found_state(form: Format, signatures: Mapping[str, Signature], state: State) -> None:
    """Checks the state that tracing found: the variables that a module changes."""
    try:
        _check_state(form, signatures, state)
    except InputError as error:
        names = listing(name.removeprefix("state_") for name in state.found.values())
        raise InputError(f"the model changes {names}, and {error}") from None


def _has_real_inputs(signature: Signature) -> bool:
    """Whether there are examples, or arrays of varied values in the place of all the specs."""
    arrays: list[Tree] = [
        getattr(spec, "example", spec) for spec in jax.tree.leaves(signature.inputs)
    ]
    if signature.examples or not arrays:
        return True
    if not all(hasattr(x, "__array__") or isinstance(x, Number) for x in arrays):
        return False
    data = (jax.random.key_data(x) if compat.key_impl(x) else x for x in arrays)
    return not is_placeholder([{str(place): np.asarray(x) for place, x in enumerate(data)}])
