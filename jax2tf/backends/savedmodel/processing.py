"""TensorFlow code of the user's before and after the model."""

import contextlib
import inspect
from collections.abc import Callable, Mapping, Sequence

import jax
import numpy as np
import tensorflow as tf

from jax2tf.backends.tensorflow.checks import require
from jax2tf.backends.tensorflow.context import ConcreteFunction, Function, Tensor
from jax2tf.errors import InputError
from jax2tf.frontend.entry import Entry
from jax2tf.frontend.inputs import Feeds
from jax2tf.frontend.trees import Tree, output_names


def is_processed(entry: Entry) -> bool:
    return entry.signature.preprocess is not None or entry.signature.postprocess is not None


def prepared(entry: Entry, example: object) -> tuple[Feeds | None, object]:
    """Return an example before preprocessing, if it was given so, and as the model takes it."""
    if not (specs := raw_specs(entry)):
        return None, example
    names = [spec.name for spec in specs]
    own = entry.own_inputs
    choices = set(names), set(own.types), set(own.trees.arguments)
    if not (isinstance(example, Mapping) and set(example) in choices):
        raise InputError(
            f"an example is a dict with the keys of preprocess, {names}, "
            f"or of the model, {own.trees.arguments}"
        )
    if set(example) != set(names):
        return None, example
    raw = {spec.name: _raw_array(spec.name, example[spec.name], spec) for spec in specs}
    inputs = _model_inputs(entry, entry.signature.preprocess(*raw.values()))
    return raw, dict(zip(own.types, inputs))


def _model_inputs(entry: Entry, prepared: Tree) -> list[Tensor]:
    """What a preprocessing function returned, in the order of the model's inputs."""
    own = entry.own_inputs
    is_in_order = isinstance(prepared, list | tuple) and len(prepared) == len(own.trees.arguments)
    if is_in_order and not (
        len(prepared) == 1 and len(own.types) > 1 and tf.is_tensor(prepared[0])
    ):
        candidates = [dict(zip(own.trees.arguments, prepared))]
    else:
        candidates = [prepared, dict.fromkeys(own.trees.arguments[:1], prepared)]
    for candidate in candidates:
        with contextlib.suppress(InputError):
            values = [own.flat_example(candidate)[name] for name in own.types]
            if not any(map(tf.nest.is_nested, values)):
                return values
    raise InputError(
        f"preprocess must return the model's inputs {own.trees.arguments}, in order or as a dict"
    )


def checked_cast(name: str, x: Tensor, dtype: np.dtype | tf.DType) -> Tensor:
    """Cast the input `name`, and fail the call if an integer would wrap."""
    y = tf.cast(x, dtype)
    if not (x.dtype.is_integer and x.dtype.size > y.dtype.size):
        return y
    fits = tf.reduce_all(tf.equal(tf.cast(y, x.dtype), x))
    message = f"{name} holds a number beyond {y.dtype.name}, in which JAX computes without x64"
    with tf.control_dependencies([require(fits, message)]):
        return tf.identity(y)


def _raw_array(name: str, value: object, spec: tf.TensorSpec) -> np.ndarray:
    try:
        tensor = tf.ensure_shape(tf.constant(value, spec.dtype), spec.shape)
    except (TypeError, ValueError, tf.errors.InvalidArgumentError):
        raise InputError(f"the example for {name} does not fit preprocess's {spec}") from None
    return np.asarray(tensor.numpy(), spec.dtype.as_numpy_dtype)


def _trace_with_keywords(
    specs: Sequence[tf.TensorSpec], function: Callable[[list[Tensor]], Tree]
) -> ConcreteFunction:
    """A tf.function whose parameters are called as the specs are, capitals included."""

    def call(**tensors: Tensor) -> Tree:
        return function([tensors[spec.name] for spec in specs])

    traced = tf.function(call, autograph=False)
    return traced.get_concrete_function(**{spec.name: spec for spec in specs})


def raw_specs(entry: Entry) -> list[tf.TensorSpec]:
    """The inputs of the entry's preprocessing, if it has any."""
    if (preprocess := entry.signature.preprocess) is None:
        return []
    specs = getattr(preprocess, "input_signature", None)
    if specs is None or not all(isinstance(spec, tf.TensorSpec) for spec in specs):
        raise InputError(
            "preprocess is a tf.function with one TensorSpec for each of its parameters: "
            "tf.function(decode, input_signature=[tf.TensorSpec([None], tf.string, 'jpeg')])"
        )
    names = [*inspect.signature(preprocess.python_function).parameters, *[None] * len(specs)]
    return [
        tf.TensorSpec(spec.shape, spec.dtype, spec.name or name or f"input_{i}")
        for i, (spec, name) in enumerate(zip(specs, names))
    ]


def structured(entry: Entry, outputs: Mapping[str, Tensor]) -> Tree:
    """The model's outputs in the tree in which it returned them."""
    return entry.output_tree.unflatten(outputs[name] for name in entry.own_outputs)


def postprocessed(entry: Entry, outputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    if entry.signature.postprocess is None:
        return dict(outputs)
    results = entry.signature.postprocess(structured(entry, outputs))
    return dict(zip(output_names(results), map(tf.convert_to_tensor, jax.tree.leaves(results))))


def signature_function(entry: Entry, model: Function) -> ConcreteFunction:
    """The function that is served: preprocessing, the model, and postprocessing."""

    def fitted(spec: tf.TensorSpec, x: Tensor) -> Tensor:
        x = tf.convert_to_tensor(x)
        is_feature = x.dtype == tf.int64 and spec.dtype.is_integer
        given = entry.own_inputs.specs[spec.name]
        if is_feature or x.dtype in (given.dtype, entry.inputs[spec.name][1]):
            x = checked_cast(spec.name, x, spec.dtype)
        if not spec.is_compatible_with(x):
            raise InputError(f"preprocess returns {x} for the model's input {spec}")
        return x

    def serve(inputs: list[Tensor]) -> dict[str, Tensor]:
        if entry.signature.preprocess is not None:
            made = _model_inputs(entry, entry.signature.preprocess(*inputs))
            inputs = list(map(fitted, model.input_signature, made))
        return postprocessed(entry, model(*inputs))

    return _trace_with_keywords(raw_specs(entry) or model.input_signature, serve)


def processed_sides(entry: Entry, signature: ConcreteFunction) -> dict[str, dict[str, str]]:
    """Specs of the signature's inputs and outputs, where they are not the model's own."""

    def text(x: Tensor | tf.TensorSpec) -> str:
        sizes = ["..."] if x.shape.rank is None else ["?" if n is None else str(n) for n in x.shape]
        return f"{x.dtype.name}[{','.join(sizes)}]"

    sides = {}
    if entry.signature.preprocess is not None:
        sides["inputs"] = {spec.name: text(spec) for spec in raw_specs(entry)}
    if entry.signature.postprocess is not None:
        sides["outputs"] = {name: text(x) for name, x in signature.structured_outputs.items()}
    return sides
