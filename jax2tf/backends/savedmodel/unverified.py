"""`convert_and_save_model`, for scripts written against JAX's example of that name."""

import os
from collections.abc import Callable, Sequence

import tensorflow as tf

from jax2tf.backends.common import remote
from jax2tf.backends.common.destination import Destination
from jax2tf.backends.savedmodel import SAVED_MODEL, files
from jax2tf.backends.savedmodel.saved_object import reusable_object
from jax2tf.backends.savedmodel.variables import named_variables
from jax2tf.errors import InputError
from jax2tf.frontend.entry import DEFAULT_SIGNATURE
from jax2tf.frontend.parameters import Parameters
from jax2tf.frontend.trees import Tree
from jax2tf.interop.conversion import convert


def convert_and_save_model(
    jax_fn: Callable[[Tree, Tree], Tree],
    params: Tree,
    model_dir: str | os.PathLike[str],
    *,
    input_signatures: Sequence[tf.TensorSpec],
    polymorphic_shapes: str | None = None,
    with_gradient: bool = False,
    enable_xla: bool = True,
    compile_model: bool = True,
    saved_model_options: tf.saved_model.SaveOptions | None = None,
) -> None:
    """Save `jax_fn(params, inputs)` as JAX's example of this name does, without verification.

    The model can be called on each of `input_signatures`; the first is its serving signature.
    """
    if not input_signatures:
        raise InputError("input_signatures needs at least one TensorSpec")
    if polymorphic_shapes is not None and len(input_signatures) > 1:
        raise InputError(
            "with polymorphic_shapes, give one input signature, with None for dynamic dimensions"
        )
    destination = Destination(remote.location(model_dir), SAVED_MODEL, overwrite=True)
    destination.check()
    parameters = Parameters(params)
    variables = named_variables(parameters, train=with_gradient)
    converted = convert(
        lambda arrays, inputs: jax_fn(parameters.with_arrays(arrays), inputs),
        polymorphic_shapes=[None, polymorphic_shapes],
        with_gradient=with_gradient,
        enable_xla=enable_xla,
    )
    root = reusable_object(variables)
    root.__call__ = tf.function(
        lambda inputs: converted(variables, inputs), autograph=False, jit_compile=compile_model
    )
    traces = [root.__call__.get_concrete_function(spec) for spec in input_signatures]
    with destination.staging() as folder:
        files.write(root, {DEFAULT_SIGNATURE: traces[0]}, folder / "export", saved_model_options)
        destination.put(folder / "export")
