"""JAX's own gradient, as the gradient that TensorFlow sees."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import tensorflow as tf
from jax.core import ShapedArray

from jax2tf.backends.tensorflow.checks import fail
from jax2tf.backends.tensorflow.compat import in_save_context, let_gradient_die_with_graph
from jax2tf.backends.tensorflow.context import FlatFunction, Tensor
from jax2tf.errors import Jax2TfError, UnsupportedError
from jax2tf.frontend import compat
from jax2tf.frontend.differentiable import in_differentiable_form
from jax2tf.frontend.trees import Function, Tree


class NoGradientError(Jax2TfError):
    """JAX itself cannot differentiate the function."""


# A function with no gradient must still be saved. Any other error is ours, and is raised.
NO_GRADIENT = (NoGradientError, UnsupportedError)


def has_gradient(x: Tensor | tf.Variable) -> bool:
    return x.dtype.is_floating or x.dtype.is_complex


def inexact_indices(avals: Sequence[ShapedArray | jax.Array]) -> list[int]:
    """The positions of the float and complex values, which are those that have gradients."""
    typed = ((i, aval.dtype) for i, aval in enumerate(avals) if hasattr(aval, "dtype"))
    return [i for i, dtype in typed if jnp.issubdtype(dtype, jnp.inexact)]


def vjp_jaxpr(jaxpr: compat.Jaxpr) -> compat.Jaxpr:
    """The VJP: from the inputs and the inexact results' cotangents, to the inexact inputs'."""
    jaxpr = in_differentiable_form(jaxpr)
    sources, results = inexact_indices(jaxpr.in_avals), inexact_indices(jaxpr.out_avals)

    def vjp(args: list[jax.Array], cotangents: list[jax.Array]) -> list[jax.Array]:
        def primal(*varying: jax.Array) -> list[jax.Array]:
            given = dict(zip(sources, varying))
            outputs = compat.evaluate(jaxpr, *(given.get(i, x) for i, x in enumerate(args)))
            return [outputs[i] for i in results]

        pull_back = jax.vjp(primal, *(args[i] for i in sources))[1]
        # For complex numbers, TensorFlow's gradient is the conjugate of JAX's.
        return [x.conj() for x in map(jnp.asarray, pull_back([x.conj() for x in cotangents]))]

    try:
        return jax.make_jaxpr(vjp)(list(jaxpr.in_avals), [jaxpr.out_avals[i] for i in results])
    except Exception as error:  # Only JAX runs here, and a custom rule may raise anything.
        raise NoGradientError(str(error)) from error


def in_saved_gradient() -> bool:
    """Whether saving is tracing a gradient, when it is too late to save one of a higher order."""
    return in_save_context() and tf.compat.v1.get_default_graph().name == "internal_grad_fn"


def failing_gradients(inputs: Sequence[Tensor], message: str) -> list[Tensor | None]:
    """Gradients for `inputs` that can be saved, and that fail if they are ever computed."""
    if tf.executing_eagerly():
        raise LookupError(message)
    with tf.control_dependencies([fail(message)]):
        # NaN, in case a compiler drops the check.
        return [x * tf.constant(np.nan, x.dtype) if has_gradient(x) else None for x in inputs]


def call_with_gradient(
    forward: FlatFunction,
    backward: Callable[[], FlatFunction],
    jaxpr: compat.Jaxpr,
    tensors: Sequence[Tensor],
) -> list[Tensor]:
    """Call `forward`, with the gradient that `backward()` computes if one is asked for."""
    sources, results = inexact_indices(jaxpr.in_avals), inexact_indices(jaxpr.out_avals)
    # Kept from TensorFlow's own differentiation, which knows nothing of custom_vjp.
    outputs = forward(*(tf.stop_gradient(x) if i in sources else x for i, x in enumerate(tensors)))
    if not sources:
        return outputs
    outputs = [tf.stop_gradient(y) if i in results else y for i, y in enumerate(outputs)]

    def gradient(*upstream: Tensor) -> list[Tensor | None]:
        cotangents = [_cotangent(x, outputs[i]) for i, x in zip(results, upstream)]
        # Brought into the gradient's own graph, where the next order looks for them.
        inputs = list(map(tf.identity, tensors))
        try:
            return list(backward()(*inputs, *cotangents))
        except NO_GRADIENT as error:
            reason = " ".join(str(error).split())[:400]
            message = f"the converted function has no gradient: {reason}"
            return failing_gradients([inputs[i] for i in sources], message)

    marked = _with_gradient([outputs[i] for i in results], [tensors[i] for i in sources], gradient)
    replaced = dict(zip(results, marked))
    return [replaced.get(i, output) for i, output in enumerate(outputs)]


def _cotangent(upstream: Tensor | None, output: Tensor) -> Tensor:
    if upstream is None:
        return tf.zeros_like(output)
    upstream = tf.convert_to_tensor(upstream)
    if output.shape.is_fully_defined() or not in_saved_gradient():
        return upstream
    # For an unused result, a reloaded model passes zeros whose dynamic dimensions are 1.
    return tf.broadcast_to(upstream, tf.shape(output))


def _with_gradient(outputs: list[Tensor], inputs: list[Tensor], gradient: Function) -> list[Tensor]:
    """The outputs, with `gradient` registered as their gradient with respect to the inputs."""

    def named(*upstream: Tensor, variables: Sequence[tf.Variable] | None = None) -> Tree:
        # TensorFlow finds variables by walking the graph. Those that matter are among the inputs.
        computed = gradient(*upstream)
        return computed if variables is None else (computed, [None] * len(variables))

    marked = tf.custom_gradient(lambda *_: ([tf.identity(y) for y in outputs], named))(*inputs)
    if marked and tf.is_symbolic_tensor(marked[0]):
        let_gradient_die_with_graph(marked[0].op)
    return marked


def without_gradient(
    forward: FlatFunction, tensors: Sequence[Tensor], message: str
) -> list[Tensor]:
    """Call `forward`, so that differentiating its results raises LookupError."""
    if tf.executing_eagerly():
        return refused_when_run(forward(*tensors), tensors, message)
    return [
        tf.raw_ops.PreventGradient(input=y, message=message) if has_gradient(y) else y
        for y in forward(*tensors)
    ]


def refused_when_run(outputs: list[Tensor], inputs: Sequence[Tensor], message: str) -> list[Tensor]:
    """The outputs, with a gradient that fails when it runs. Other converters accept its ops."""
    floats = [x for x in inputs if has_gradient(x)]
    if not floats:
        return outputs
    stopped = [tf.stop_gradient(y) for y in outputs]
    return _with_gradient(stopped, floats, lambda *_: failing_gradients(floats, message))
