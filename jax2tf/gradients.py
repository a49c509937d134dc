"""JAX's own gradient, as the gradient that TensorFlow sees."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tensorflow as tf

from jax2tf.frontend import compat
from jax2tf.rules.checks import require
from jax2tf.rules.context import Tensor

Flat = Callable[..., list[Tensor]]
# What JAX raises for a function that it cannot differentiate, and we for one we cannot convert.
NO_GRADIENT = (ValueError, TypeError, NotImplementedError)


def _differentiable(avals: Sequence[Any]) -> list[int]:
    return [i for i, aval in enumerate(avals) if jnp.issubdtype(aval.dtype, jnp.inexact)]


def vjp_jaxpr(jaxpr: compat.Jaxpr) -> compat.Jaxpr:
    """From the inputs and the cotangents of the inexact results, to those of the inexact inputs."""
    sources, results = _differentiable(jaxpr.in_avals), _differentiable(jaxpr.out_avals)

    def vjp(args: list[Any], cotangents: list[Any]) -> list[Any]:
        def primal(*varying: Any) -> list[Any]:
            given = dict(zip(sources, varying))
            outputs = compat.evaluate(jaxpr, *(given.get(i, x) for i, x in enumerate(args)))
            return [outputs[i] for i in results]

        pull_back = jax.vjp(primal, *(args[i] for i in sources))[1]
        # For complex numbers, TensorFlow's gradient is the conjugate of JAX's.
        return [x.conj() for x in map(jnp.asarray, pull_back([x.conj() for x in cotangents]))]

    return jax.make_jaxpr(vjp)(list(jaxpr.in_avals), [jaxpr.out_avals[i] for i in results])


def failing(inputs: Sequence[Tensor], message: str) -> list[Tensor | None]:
    """Gradients that can be saved, and fail if they are ever computed."""
    if tf.executing_eagerly():
        raise LookupError(message)
    with tf.control_dependencies([require(tf.constant(False), message)]):
        # NaN, in case a compiler drops the check.
        return [
            x * tf.constant(np.nan, x.dtype) if x.dtype.is_floating or x.dtype.is_complex else None
            for x in inputs
        ]


def attach(
    forward: Flat, backward: Callable[[], Flat], jaxpr: compat.Jaxpr, tensors: Sequence[Tensor]
) -> list[Tensor]:
    """Call `forward`, with the gradient that `backward()` computes if one is asked for."""
    sources, results = _differentiable(jaxpr.in_avals), _differentiable(jaxpr.out_avals)
    # Kept from TensorFlow's own differentiation, which knows nothing of custom_vjp.
    outputs = forward(*(tf.stop_gradient(x) if i in sources else x for i, x in enumerate(tensors)))
    if not sources:
        return outputs

    def gradient(*upstream: Tensor) -> list[Tensor | None]:
        cotangents = [
            tf.zeros_like(outputs[i]) if x is None else tf.convert_to_tensor(x)
            for i, x in zip(results, upstream)
        ]
        try:
            return list(backward()(*tensors, *cotangents))
        except NO_GRADIENT as error:
            reason = " ".join(str(error).split())[:400]
            message = f"the converted function has no gradient: {reason}"
            return failing([tensors[i] for i in sources], message)

    marked = _with_gradient([outputs[i] for i in results], [tensors[i] for i in sources], gradient)
    replaced = dict(zip(results, marked))
    return [replaced.get(i, output) for i, output in enumerate(outputs)]


def _with_gradient(outputs: list[Tensor], inputs: list[Tensor], gradient: Any) -> list[Tensor]:
    def named(*upstream: Tensor, variables: Sequence[Any] | None = None) -> Any:
        # Variables that call_tf reads are constants to JAX.
        computed = gradient(*upstream)
        return computed if variables is None else (computed, [None] * len(variables))

    return tf.custom_gradient(lambda *_: ([tf.identity(y) for y in outputs], named))(*inputs)


def forbidden(forward: Flat, tensors: Sequence[Tensor]) -> list[Tensor]:
    message = "this function was converted with with_gradient=False; convert it again with True"
    return [
        tf.raw_ops.PreventGradient(input=y, message=message)
        if y.dtype.is_floating or y.dtype.is_complex
        else y
        for y in forward(*tensors)
    ]


def refused_when_run(outputs: list[Tensor], inputs: Sequence[Tensor], message: str) -> list[Tensor]:
    """Like `forbidden`, with only ops that TensorFlow's other converters accept."""
    floats = [x for x in inputs if x.dtype.is_floating or x.dtype.is_complex]
    if not floats:
        return outputs
    stopped = [tf.stop_gradient(y) for y in outputs]
    return _with_gradient(stopped, floats, lambda *_: failing(floats, message))
