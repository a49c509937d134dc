"""Entries as TensorFlow functions, and the object that a SavedModel is saved from."""

import functools
import re
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
import tensorflow as tf

from jax2tf import dtypes
from jax2tf.backends.common.interface import Ports
from jax2tf.backends.savedmodel.files import Weights, read
from jax2tf.backends.savedmodel.processing import narrowed, structured
from jax2tf.backends.savedmodel.state import Body, HeldState
from jax2tf.backends.tensorflow import compat as tf_compat
from jax2tf.backends.tensorflow.checks import enforced
from jax2tf.backends.tensorflow.context import ConcreteFunction, Function, Tensor, TensorFlowTarget
from jax2tf.backends.tensorflow.emit import (
    LARGEST_INLINE_CONSTANT,
    Store,
    emit_as_it_is,
    tensor_specs,
    weights,
    with_failure,
)
from jax2tf.backends.tensorflow.sizes import run_checked, sizes_of
from jax2tf.backends.tensorflow.targets import TENSORFLOW
from jax2tf.frontend import compat
from jax2tf.frontend.entry import Entry
from jax2tf.frontend.importer import trace_flat
from jax2tf.frontend.parameters import Parameters
from jax2tf.frontend.trees import Tree
from jax2tf.interop import gradients
from jax2tf.interop.program import Mode, Program
from jax2tf.ir import ops
from jax2tf.ir.graph import Graph

# In bytes. Rules may look at the values of constants up to this size.
_LARGEST_KEPT_COPY = 2**20
# In bytes. Constants in a graph are copied several times as it loads.
_LEAST_PACKED, _MOST_PACKED = 2**22, 2**27


class Core(NamedTuple):
    body: Body
    # The part of it that XLA compiles.
    compiled: Function | None = None
    advice: tuple[str, ...] = ()


def _checked(entry: Entry, body: Body, messages: Sequence[str]) -> Body:
    """Shapes and the model's failure are checked out here, since XLA would ignore assertions."""
    names, shapes = list(entry.inputs), entry.input_shapes
    return lambda *inputs: run_checked(
        names, shapes, inputs, lambda xs, _: enforced(body(*xs), messages)
    )


def _worth_packing(graph: Graph, target: TensorFlowTarget) -> dict[int, np.ndarray]:
    """By id, the weights to keep in the graph: oneDNN packs a constant once, and else each call."""
    if target.compiled or not tf_compat.uses_onednn():
        return {}
    products = [node for node in graph.nodes if node.op in ops.PRODUCTS]
    factors = (node.inputs[1] for node in products)
    arrays = {id(x.const): x.const for x in factors if x.const is not None and x.uses == 1}
    size = sum(array.nbytes for array in arrays.values())
    # Without AVX-512, a variable sends a convolution of one image to a kernel 1,000 times as slow.
    least = 0 if any(node.op != "matmul" for node in products) else _LEAST_PACKED
    return arrays if least <= size <= _MOST_PACKED else {}


def _moved_to_variables(
    graph: Graph, target: TensorFlowTarget, store: Weights, inline: Container[int]
) -> list[tuple[tf.Variable, np.dtype]]:
    """Makes the large weights further inputs, in place, and frees each once it is stored."""
    variables = []
    for value, array in weights(graph, target):
        if array.nbytes > _LARGEST_KEPT_COPY and id(array) not in inline:
            variables.append((store.variable(array), array.dtype))
            graph.inputs.append(value)
            value.const = None
    return variables


def frozen_body(
    entry: Entry,
    graph: Graph,
    target: TensorFlowTarget,
    store: Store,
    state: HeldState,
    compile: bool,
) -> Core:
    names, shapes = list(entry.inputs), entry.input_shapes
    variables, inline = [], {}
    if isinstance(store, Weights):
        inline = _worth_packing(graph, target) if store.alone else {}
        variables = _moved_to_variables(graph, target, store, inline)
    graph, messages = with_failure(graph)
    around = functools.partial(state.around, may_fail=bool(messages))

    def stored(array: np.ndarray) -> Tensor:
        return tf.constant(array) if id(array) in inline else store(array)

    def run(inputs: Sequence[Tensor], sizes: Mapping[str, int | Tensor]) -> list[Tensor]:
        arguments = [*inputs, *(read(*each) for each in variables)]
        return emit_as_it_is(graph, arguments, target, sizes, stored)

    def body(*inputs: Tensor) -> list[Tensor]:
        return enforced(around(lambda *xs: run_checked(names, shapes, xs, run))(*inputs), messages)

    if not compile:
        if not inline:
            return Core(body)
        # Traced once, since each trace would hold the weights again.
        held = entry.state.initial if entry.state.held else ()
        specs = tensor_specs(
            {n: (x[0], target.physical(x[1])) for n, x in entry.inputs.items() if n not in held}
        )
        return Core(
            tf.function(body, input_signature=specs, autograph=False).get_concrete_function()
        )
    compiled = tf.function(
        around(lambda *inputs: run(inputs, sizes_of(names, shapes, inputs).values)),
        jit_compile=True,
        autograph=False,
    )
    return Core(_checked(entry, compiled, messages), compiled)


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

    def run(args: list[jax.Array], closed_over: dict[int, jax.Array]) -> list[jax.Array]:
        fixed = jax.lax.stop_gradient(closed_over)
        consts = [fixed.get(i, x) for i, x in enumerate(jaxpr.consts)]
        return jax.core.eval_jaxpr(jaxpr.jaxpr, consts, *args)

    arrays = [np.asarray(x, jax.typeof(x).dtype) for x in large.values()]
    return trace_flat(run, [list(jaxpr.in_avals), large])[0], arrays


def trainable_body(
    entry: Entry,
    variables: Sequence[tf.Variable],
    target: TensorFlowTarget,
    store: Store,
    state: HeldState,
    compile: bool,
) -> Core:
    jaxpr, closed_over = _with_weights_as_arguments(entry.jaxpr)
    program = Program(jaxpr, list(entry.inputs), Mode(target), store, reports_failure=True)
    # Now, so that every constant is a tracked variable by the time that saving traces gradients.
    program.store_constants()
    messages = program.checked(target).messages
    around = functools.partial(state.around, may_fail=bool(messages))

    # A compiled function is given these as arguments, since a GPU's cannot read them.
    on_host = [i for i, variable in enumerate(variables) if variable.dtype == tf.int32]

    def run(integers: Sequence[Tensor], *inputs: Tensor) -> list[Tensor]:
        given = dict(zip(on_host, integers))
        values = [tf.convert_to_tensor(given.get(i, x)) for i, x in enumerate(variables)]
        return around(lambda *xs: program(*xs, *values, *map(store, closed_over)))(*inputs)

    if not compile:
        return Core(lambda *inputs: enforced(run([], *inputs), messages))
    compiled = tf.function(run, jit_compile=True, autograph=False)

    def call(*inputs: Tensor) -> list[Tensor]:
        return compiled([tf.convert_to_tensor(variables[i]) for i in on_host], *inputs)

    return Core(_checked(entry, call, messages), compiled)


def flat_function(entry: Entry, ports: Ports, body: Body) -> Function:
    """From the entry's inputs in order, to a dict of its outputs."""

    def run(*inputs: Tensor) -> dict[str, Tensor]:
        computed_in = [TENSORFLOW.physical(dtype) for _, dtype in entry.inputs.values()]
        return dict(zip(entry.outputs, body(*map(narrowed, entry.inputs, inputs, computed_in))))

    return tf.function(run, input_signature=tensor_specs(ports.inputs), autograph=False)


def reusable_object(variables: list[tf.Variable]) -> tf.Module:
    """An object with the attributes of the Reusable SavedModel interface."""
    root = tf_compat.trackable()
    root.variables = variables
    root.trainable_variables = [variable for variable in variables if variable.trainable]
    root.regularization_losses = []
    return root


def saved_object(
    entries: Sequence[Entry],
    models: Sequence[Function],
    signatures: Sequence[ConcreteFunction],
    variables: list[tf.Variable],
) -> tf.Module:
    """Calling it runs the first entry's model."""
    root = reusable_object(variables)
    root.models = {entry.name: model for entry, model in zip(entries, models)}
    root.processing = _resources(signatures)
    entry, model = entries[0], models[0]
    specs = list(model.input_signature)
    names = [spec.name for spec in specs]

    def call(inputs: Tree, training: bool = False) -> Tree:
        tensors = [inputs[name] for name in names] if isinstance(inputs, Mapping) else [inputs]
        outputs = model(*tensors)
        tree = structured(entry, outputs)
        return tree if _can_be_saved(tree) and len(outputs) == len(entry.own_outputs) else outputs

    root.__call__ = tf.function(call, autograph=False)
    for training in (False, True):
        root.__call__.get_concrete_function(
            specs[0] if len(specs) == 1 else dict(zip(names, specs)), training
        )
    return root


def _can_be_saved(tree: Tree) -> bool:
    """A SavedModel cannot describe containers of the user's own, or keys that are no strings."""
    keys = (key for path, _ in jax.tree.leaves_with_path(tree) for key in path)
    has_names = all(isinstance(getattr(key, "key", ""), str) for key in keys)
    return has_names and all(map(tf.is_tensor, tf.nest.flatten(tree)))


def _resources(signatures: Sequence[ConcreteFunction]) -> list[object]:
    """The variables and tables that the signatures use, which have to be reachable to be saved."""
    found = [variable for signature in signatures for variable in signature.variables]
    handles = [handle for signature in signatures for handle in signature.captured_inputs]
    return found + tf_compat.owners(handles)
