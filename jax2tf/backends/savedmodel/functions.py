"""An entry's model as a TensorFlow function, with frozen or with trainable weights."""

import functools
from collections.abc import Container, Sequence
from typing import NamedTuple

import jax
import numpy as np
import tensorflow as tf

from jax2tf.backends.common.interface import Ports
from jax2tf.backends.savedmodel.processing import checked_cast
from jax2tf.backends.savedmodel.state import HeldState
from jax2tf.backends.savedmodel.variables import WeightVariables, read
from jax2tf.backends.tensorflow import compat as tf_compat
from jax2tf.backends.tensorflow.checks import assert_checks
from jax2tf.backends.tensorflow.context import (
    DimValues,
    FlatFunction,
    Function,
    Tensor,
    TensorFlowTarget,
)
from jax2tf.backends.tensorflow.emit import (
    LARGEST_INLINE_CONSTANT,
    checks_as_output,
    emit_without_assertions,
    tensor_specs,
    weights,
)
from jax2tf.backends.tensorflow.sizes import run_checked, sizes_of
from jax2tf.backends.tensorflow.targets import TENSORFLOW
from jax2tf.frontend import compat
from jax2tf.frontend.entry import Entry
from jax2tf.frontend.importer import trace_flat
from jax2tf.interop import gradients
from jax2tf.interop.program import Mode, Program
from jax2tf.ir import ops
from jax2tf.ir.graph import Graph

# In bytes. Rules may look at the values of constants up to this size.
_LARGEST_KEPT_COPY = 2**20
# In bytes. Constants in a graph are copied several times as it loads.
_LEAST_PACKED, _MOST_PACKED = 2**22, 2**27


class ModelFunction(NamedTuple):
    body: FlatFunction
    # The part of it that XLA compiles.
    compiled: Function | None = None
    # Warnings that say how to make it faster.
    advice: tuple[str, ...] = ()


def _with_checks(entry: Entry, body: FlatFunction, messages: Sequence[str]) -> FlatFunction:
    """Check shapes and the model's failure around a compiled body, as XLA ignores assertions."""
    names, shapes = list(entry.inputs), entry.input_shapes
    return lambda *inputs: run_checked(
        names, shapes, inputs, lambda xs, _: assert_checks(body(*xs), messages)
    )


def _weights_to_inline(graph: Graph, target: TensorFlowTarget) -> dict[int, np.ndarray]:
    """By id, the weights to keep in the graph: oneDNN packs a constant once, and else each call."""
    if target.compiled or not tf_compat.uses_onednn():
        return {}
    layers = [node for node in graph.nodes if node.op in ops.LINEAR_OPS]
    kernels = (node.inputs[1] for node in layers)
    arrays = {id(x.const): x.const for x in kernels if x.const is not None and x.uses == 1}
    size = sum(array.nbytes for array in arrays.values())
    # Without AVX-512, a variable sends a convolution of one image to a kernel 1,000 times as slow.
    least = 0 if any(node.op != "matmul" for node in layers) else _LEAST_PACKED
    return arrays if least <= size <= _MOST_PACKED else {}


def _move_to_variables(
    graph: Graph, target: TensorFlowTarget, store: WeightVariables, inline: Container[int]
) -> list[tuple[tf.Variable, np.dtype]]:
    """Turn large weights into further inputs, in place, and return the variable for each."""
    variables = []
    for value, array in weights(graph, target):
        if array.nbytes > _LARGEST_KEPT_COPY and id(array) not in inline:
            variables.append((store.variable(array), array.dtype))
            graph.inputs.append(value)
            value.const = None  # Frees the array.
    return variables


def frozen_body(
    entry: Entry,
    graph: Graph,
    target: TensorFlowTarget,
    store: WeightVariables,
    state: HeldState,
    compile: bool,
) -> ModelFunction:
    """Emit a lowered graph, whose weights are constants. `compile` puts it under XLA."""
    names, shapes = list(entry.inputs), entry.input_shapes
    inline = _weights_to_inline(graph, target) if store.may_inline else {}
    variables = _move_to_variables(graph, target, store, inline)
    graph, messages = checks_as_output(graph)
    with_state = functools.partial(state.hold_in, may_fail=bool(messages))

    def stored(array: np.ndarray) -> Tensor:
        return tf.constant(array) if id(array) in inline else store(array)

    def run(inputs: Sequence[Tensor], sizes: DimValues) -> list[Tensor]:
        arguments = [*inputs, *(read(*each) for each in variables)]
        return emit_without_assertions(graph, arguments, target, sizes, stored)

    def body(*inputs: Tensor) -> list[Tensor]:
        return assert_checks(
            with_state(lambda *xs: run_checked(names, shapes, xs, run))(*inputs), messages
        )

    if compile:
        unchecked = with_state(lambda *inputs: run(inputs, sizes_of(names, shapes, inputs).values))
        compiled = tf.function(unchecked, jit_compile=True, autograph=False)
        return ModelFunction(_with_checks(entry, compiled, messages), compiled)
    if not inline:
        return ModelFunction(body)
    # Traced once, since each trace would hold the weights again.
    held = entry.state.initial if entry.state.held else ()
    types = {n: (x[0], target.physical(x[1])) for n, x in entry.inputs.items() if n not in held}
    return ModelFunction(
        tf.function(body, tensor_specs(types), autograph=False).get_concrete_function()
    )


def without_gradient(body: FlatFunction) -> FlatFunction:
    message = "this export is not trainable; export it with trainable=True to differentiate it"

    def run(*inputs: Tensor) -> list[Tensor]:
        return gradients.refused_when_run(body(*inputs), inputs, message)

    return run


def _with_weights_as_arguments(jaxpr: compat.Jaxpr) -> tuple[compat.Jaxpr, list[np.ndarray]]:
    """Turn large closed-over constants into last arguments, and return their arrays too.

    As constants they would be stored again, transposed, for the gradient.
    """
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
    store: WeightVariables,
    state: HeldState,
    compile: bool,
) -> ModelFunction:
    """Convert the entry's jaxpr over `variables`, with JAX's gradient."""
    jaxpr, closed_over = _with_weights_as_arguments(entry.jaxpr)
    program = Program(jaxpr, list(entry.inputs), Mode(target), store, reports_failure=True)
    # Now, so that every constant is a tracked variable by the time that saving traces gradients.
    program.store_constants()
    messages = program.checked(target).messages
    with_state = functools.partial(state.hold_in, may_fail=bool(messages))

    # A compiled function is given these as arguments, since a GPU's cannot read them.
    on_host = [i for i, variable in enumerate(variables) if variable.dtype == tf.int32]

    def run(integers: Sequence[Tensor], *inputs: Tensor) -> list[Tensor]:
        given = dict(zip(on_host, integers))
        values = [tf.convert_to_tensor(given.get(i, x)) for i, x in enumerate(variables)]
        return with_state(lambda *xs: program(*xs, *values, *map(store, closed_over)))(*inputs)

    if not compile:
        return ModelFunction(lambda *inputs: assert_checks(run([], *inputs), messages))
    compiled = tf.function(run, jit_compile=True, autograph=False)

    def call(*inputs: Tensor) -> list[Tensor]:
        return list(compiled([tf.convert_to_tensor(variables[i]) for i in on_host], *inputs))

    return ModelFunction(_with_checks(entry, call, messages), compiled)


def flat_function(entry: Entry, ports: Ports, body: FlatFunction) -> Function:
    """A tf.function from the entry's inputs, in order, to a dict of its outputs."""

    def run(*inputs: Tensor) -> dict[str, Tensor]:
        computed_in = [TENSORFLOW.physical(dtype) for _, dtype in entry.inputs.values()]
        return dict(zip(entry.outputs, body(*map(checked_cast, entry.inputs, inputs, computed_in))))

    return tf.function(run, input_signature=tensor_specs(ports.inputs), autograph=False)
