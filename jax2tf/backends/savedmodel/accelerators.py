"""What a SavedModel needs, and what it cannot promise, on GPUs and TPUs."""

import copy
from collections.abc import Iterator, Mapping

import tensorflow as tf
from jax import lax

from jax2tf import dtypes
from jax2tf.backends.tensorflow.context import Function
from jax2tf.errors import InputError
from jax2tf.frontend import compat
from jax2tf.frontend.entry import DEFAULT_SIGNATURE, Entry
from jax2tf.frontend.importer import physical
from jax2tf.frontend.source import Source

# Google's inference converter moves the function of this alias to the TPU.
TPU_ALIAS = "tpu_func"


def check_save_options(options: object) -> None:
    if options is not None and not isinstance(options, tf.saved_model.SaveOptions):
        raise InputError(
            f"save_options is a tf.saved_model.SaveOptions, not a {type(options).__name__}"
        )


def with_aliases(options: object, functions: Mapping[str, Function]) -> tf.saved_model.SaveOptions:
    """A copy of the user's save options, with a TPU alias for each signature's function."""
    merged: tf.saved_model.SaveOptions = copy.copy(options) or tf.saved_model.SaveOptions()
    aliases = {
        TPU_ALIAS if name == DEFAULT_SIGNATURE else f"{TPU_ALIAS}_{name}": function
        for name, function in functions.items()
    }
    merged.function_aliases = aliases | dict(merged.function_aliases)
    return merged


def lost_precision(entry: Entry) -> Iterator[str]:
    """Warn if the model asks for a precision that a plain graph's matmuls cannot be given."""
    for equation in compat.equations(entry.jaxpr):
        precision = equation.params.get("precision")
        is_raised = isinstance(precision, tuple) and lax.Precision.HIGHEST in precision
        if is_raised and physical(equation.outvars[0].aval)[1] == dtypes.FLOAT32:
            yield (
                f"{equation.primitive.name} at {Source.of(equation)} asks "
                "for precision=HIGHEST, and on NVIDIA GPUs since Ampere a plain graph multiplies "
                "in TF32; export with jit_compile=True, or serve with NVIDIA_TF32_OVERRIDE=0"
            )
            return
