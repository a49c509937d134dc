"""Entries as TensorFlow functions, and the object that a SavedModel is saved from."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import tensorflow as tf

from jax2tf import dtypes, gradients
from jax2tf.emit import LARGEST_INLINE_CONSTANT, Store, emit, weights
from jax2tf.errors import InputError
from jax2tf.exporting.entry import Entry, Parameters, output_names
from jax2tf.exporting.samples import model_inputs
from jax2tf.formats.savedmodel import Weights
from jax2tf.frontend import compat
from jax2tf.ir.graph import Graph
from jax2tf.passes.pipeline import lower
from jax2tf.program import Mode, Program, run_checked, trace_flat
from jax2tf.rules.context import Tensor
from jax2tf.sizes import Sizes
from jax2tf.targets import TENSORFLOW, Target

# From an entry's input tensors to its output tensors, both flat.
Body = Callable[..., list[Tensor]]
# In bytes. Rules may look at the values of constants up to this size.
_LARGEST_KEPT_COPY = 2**20


def evaluate_now(graph: Graph) -> list[np.ndarray]:
    """The results of a graph with no inputs."""
    with tf.init_scope():
        results = emit(lower(graph, TENSORFLOW), [], TENSORFLOW, {}, tf.constant)
        return [
            np.asarray(x.numpy()).astype(y.dtype, copy=False)
            for x, y in zip(results, graph.outputs)
        ]


def _checked(entry: Entry, target: Target, body: Body) -> Body:
    """Shapes are checked out here, since XLA would ignore the assertions."""
    names, shapes = list(entry.inputs), [shape for shape, _ in entry.inputs.values()]
    return lambda *inputs: run_checked(names, shapes, inputs, target, lambda xs, _: body(*xs))


def _moved_to_variables(graph: Graph, target: Target, store: Weights) -> list[tf.Variable]:
    """Makes the large weights further inputs, in place, and frees each once it is stored."""
    variables = []
    for value, array in weights(graph, target):
        if array.nbytes > _LARGEST_KEPT_COPY:
            variables.append(store.variable(array))
            graph.inputs.append(value)
            value.const = None
    return variables


def frozen_body(entry: Entry, graph: Graph, target: Target, store: Store, compile: bool) -> Body:
    names, shapes = list(entry.inputs), [shape for shape, _ in entry.inputs.values()]
    variables = _moved_to_variables(graph, target, store) if isinstance(store, Weights) else []

    def run(inputs: Sequence[Tensor], sizes: Mapping[str, Any]) -> list[Tensor]:
        return emit(graph, [*inputs, *map(tf.convert_to_tensor, variables)], target, sizes, store)

    if not compile:
        return lambda *inputs: run_checked(names, shapes, inputs, target, run)
    compiled = tf.function(
        lambda *inputs: run(inputs, Sizes(names, shapes, inputs).values),
        jit_compile=True,
        autograph=False,
    )
    return _checked(entry, target, compiled)


def without_gradient(body: Body) -> Body:
    message = "this export is not trainable; export it with trainable=True to differentiate it"

    def run(*inputs: Tensor) -> list[Tensor]:
        return gradients.refused_when_run(body(*inputs), inputs, message)

    return run


def named_variables(parameters: Parameters, train: bool = True) -> list[tf.Variable]:
    """Copies of the parameters, under their names in the tree."""
    variables = []
    for name, learned, array in zip(parameters.names, parameters.learned, parameters.host_arrays()):
        legal = re.sub(r"[^A-Za-z0-9_./-]", "_", name)
        variables.append(
            tf.Variable(
                array.astype(TENSORFLOW.physical(array.dtype), copy=False),
                trainable=train and learned and dtypes.is_inexact(array.dtype),
                name=legal if legal[0].isalnum() else f"v{legal}",
            )
        )
    return variables


def _with_weights_as_arguments(jaxpr: compat.Jaxpr) -> tuple[compat.Jaxpr, list[np.ndarray]]:
    """As constants, closed-over weights would be stored again, transposed, for the gradient."""
    large = {
        i: x
        for i, x in enumerate(jaxpr.consts)
        if not compat.key_impl(x) and getattr(x, "nbytes", 0) > LARGEST_INLINE_CONSTANT
    }
    if not large:
        return jaxpr, []

    def run(args: list[Any], closed_over: dict[int, Any]) -> Any:
        fixed = jax.lax.stop_gradient(closed_over)
        consts = [fixed.get(i, x) for i, x in enumerate(jaxpr.consts)]
        return jax.core.eval_jaxpr(jaxpr.jaxpr, consts, *args)

    arrays = [np.asarray(x, jax.typeof(x).dtype) for x in large.values()]
    return trace_flat(run, [list(jaxpr.in_avals), large])[0], arrays


def trainable_body(
    entry: Entry, variables: Sequence[tf.Variable], target: Target, store: Store, compile: bool
) -> Body:
    jaxpr, closed_over = _with_weights_as_arguments(entry.jaxpr)
    program = Program(jaxpr, list(entry.inputs), Mode(target), store)
    # Now, so that every constant is a tracked variable by the time that saving traces gradients.
    program.store_constants()

    def run(*inputs: Tensor) -> list[Tensor]:
        return program(*inputs, *map(tf.convert_to_tensor, variables), *map(store, closed_over))

    if not compile:
        return run
    return _checked(entry, target, tf.function(run, jit_compile=True, autograph=False))


def by_name(specs: Sequence[tf.TensorSpec], function: Callable[..., Any]) -> Any:
    """A tf.function whose parameters are called as the specs are, capitals included."""

    def call(**tensors: Tensor) -> Any:
        return function(*(tensors[spec.name] for spec in specs))

    traced = tf.function(call, autograph=False)
    return traced.get_concrete_function(**{spec.name: spec for spec in specs})


def flat_function(entry: Entry, body: Body, target: Target) -> Any:
    """From the entry's inputs in order, to a dict of its outputs."""
    return tf.function(
        lambda *inputs: dict(zip(entry.outputs, body(*inputs))),
        input_signature=entry.tensor_specs(target.physical),
        autograph=False,
    )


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


def structured(entry: Entry, outputs: Mapping[str, Any]) -> Any:
    return entry.output_tree.unflatten(outputs[name] for name in entry.outputs)


def postprocessed(entry: Entry, outputs: Mapping[str, Any]) -> dict[str, Any]:
    if entry.signature.postprocess is None:
        return dict(outputs)
    results = entry.signature.postprocess(structured(entry, outputs))
    return dict(zip(output_names(results), map(tf.convert_to_tensor, jax.tree.leaves(results))))


def signature_function(entry: Entry, model: Any) -> Any:
    def serve(*inputs: Tensor) -> dict[str, Tensor]:
        if entry.signature.preprocess is not None:
            inputs = tuple(model_inputs(entry, entry.signature.preprocess(*inputs)))
            for spec, x in zip(model.input_signature, inputs):
                if not spec.is_compatible_with(x):
                    raise InputError(f"preprocess returns {x} for the model's input {spec}")
        return postprocessed(entry, model(*inputs))

    return by_name(raw_specs(entry) or model.input_signature, serve)


def processed_sides(entry: Entry, signature: Any) -> dict[str, dict[str, str]]:
    """Specs of the signature's inputs and outputs, where they are not the model's own."""

    def text(x: Any) -> str:
        sizes = ["..."] if x.shape.rank is None else ["?" if n is None else str(n) for n in x.shape]
        return f"{x.dtype.name}[{','.join(sizes)}]"

    sides = {}
    if entry.signature.preprocess is not None:
        sides["inputs"] = {spec.name: text(spec) for spec in raw_specs(entry)}
    if entry.signature.postprocess is not None:
        sides["outputs"] = {name: text(x) for name, x in signature.structured_outputs.items()}
    return sides


def reusable_object(variables: list[tf.Variable]) -> Any:
    """An object with the attributes of the Reusable SavedModel interface."""
    root = tf.__internal__.tracking.AutoTrackable()
    root.variables = variables
    root.trainable_variables = [variable for variable in variables if variable.trainable]
    root.regularization_losses = []
    return root


def saved_object(
    entries: Sequence[Entry], models: Sequence[Any], signatures: Sequence[Any], variables: list[Any]
) -> Any:
    """Calling it runs the first entry's model."""
    root = reusable_object(variables)
    root.models = {entry.name: model for entry, model in zip(entries, models)}
    root.processing = _resources(signatures)
    entry, model = entries[0], models[0]
    names, specs = list(entry.inputs), list(model.input_signature)

    def call(inputs: Any, training: bool = False) -> Any:
        tensors = [inputs[name] for name in names] if isinstance(inputs, Mapping) else [inputs]
        outputs = model(*tensors)
        tree = structured(entry, outputs)
        # A SavedModel cannot describe containers of the user's own.
        return tree if all(map(tf.is_tensor, tf.nest.flatten(tree))) else outputs

    root.__call__ = tf.function(call, autograph=False)
    for training in (False, True):
        root.__call__.get_concrete_function(
            specs[0] if len(specs) == 1 else dict(zip(names, specs)), training
        )
    return root


def _resources(signatures: Sequence[Any]) -> list[Any]:
    """The variables and tables that the signatures use, which have to be reachable to be saved."""
    found = [variable for signature in signatures for variable in signature.variables]
    handles = [handle for signature in signatures for handle in signature.captured_inputs]
    # The link through which TensorFlow itself names an untracked table in its error message.
    owners = [x._parent_trackable() for x in handles if hasattr(x, "_parent_trackable")]
    return found + [owner for owner in owners if owner is not None]
