"""`call_tf`: a TensorFlow function as a JAX primitive."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import tensorflow as tf
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.tree_util import PyTreeDef
from jax.typing import ArrayLike

from jax2tf.backends.tensorflow.compat import eager_mode
from jax2tf.backends.tensorflow.context import ConcreteFunction, Tensor
from jax2tf.backends.tensorflow.emit import tensor_spec
from jax2tf.errors import InputError, InputTypeError
from jax2tf.frontend import compat, compat_callback
from jax2tf.frontend.trees import Function, Tree, plain_containers
from jax2tf.interop.gradients import has_gradient, inexact_indices
from jax2tf.ir.ops import CALL_TF

_INFERRED = object()


class VariableTracers:
    """By TensorFlow variable, the JAX value that receives its gradient within `convert`."""

    def __init__(
        self, variables: Sequence[tf.Variable] = (), values: Sequence[jax.Array] = ()
    ) -> None:
        self.values = {variable.ref(): value for variable, value in zip(variables, values)}


# A context of JAX's own, so that a jitted function is traced again when it changes.
VARIABLE_TRACERS = jax.make_user_context(VariableTracers())


def call_tf(
    callable_tf: Function,
    has_side_effects: bool = True,
    ordered: bool = False,
    output_shape_dtype: Tree = _INFERRED,
    call_tf_graph: bool = False,
) -> Function:
    """Turn a function of TensorFlow tensors into one that JAX can call and transform.

    Args:
      callable_tf: Takes and returns pytrees of numeric tensors. It may use variables.
      has_side_effects: Whether a call has to run even if its results are not used.
      ordered: Whether calls have to run in the program's order.
      output_shape_dtype: The results, as a pytree of objects with `shape` and `dtype`. Needed
        where TensorFlow cannot infer their shapes, as with dynamic dimensions.
      call_tf_graph: Makes no difference, since `convert` always restores the original ops.
    """
    if not callable(callable_tf):
        raise InputError(f"call_tf() takes a function, not {type(callable_tf).__name__}")
    effect: compat_callback.HostEffect | None = (
        compat_callback.UNORDERED if has_side_effects else None
    )
    effect = compat_callback.ORDERED if ordered else effect
    callees: dict[Hashable, _Callee] = {}

    def called(*args: Tree, **kwargs: Tree) -> Tree:
        leaves, tree = jax.tree.flatten(plain_containers((args, kwargs)))
        arrays = list(map(_as_array, leaves))

        def flat(*tensors: Tensor) -> Tree:
            args, kwargs = jax.tree.unflatten(tree, tensors)
            return callable_tf(*args, **kwargs)

        inputs = tuple(map(_aval, arrays))
        key = (tree, inputs, compat.x64_is_on())
        callee = callees.setdefault(key, _Callee(flat, inputs, output_shape_dtype, effect))
        tracers = VARIABLE_TRACERS.value.values
        variables = [v for v in callee.variables if v.ref() in tracers] if tracers else []
        results = _apply(callee, variables, [tracers[v.ref()] for v in variables], arrays)
        return callee.result_tree.unflatten(results)

    called.__name__ = getattr(callable_tf, "__name__", "call_tf")
    called.__doc__ = getattr(callable_tf, "__doc__", None)
    return called


def variables_in(jaxpr: compat.Jaxpr) -> list[tf.Variable]:
    """The trainable variables that a jaxpr's `call_tf` equations use."""
    calls = compat.equations(jaxpr)
    callees = (call.params["callee"] for call in calls if call.primitive is call_tf_p)
    return list({v.ref(): v for callee in callees for v in callee.variables}.values())


def _as_array(value: Tree) -> jax.Array:
    try:
        array = jnp.asarray(value.numpy() if tf.is_tensor(value) else value)
        tf.as_dtype(array.dtype)
    except (TypeError, ValueError, AttributeError, NotImplementedError):
        raise InputTypeError(
            f"a function under call_tf takes numeric arrays, not {value!r:.80}; bind other "
            "arguments beforehand, and pass keys as jax.random.key_data(key)"
        ) from None
    return array


def _aval(spec: Tree) -> ShapedArray:
    dtype = getattr(spec.dtype, "as_numpy_dtype", spec.dtype)
    return jax.core.ShapedArray(tuple(spec.shape), jax.dtypes.canonicalize_dtype(dtype))


def _tensor_spec(aval: ShapedArray) -> tf.TensorSpec:
    return tensor_spec(aval.shape, aval.dtype)


class _Callee:
    """A TensorFlow function of flat arguments, at one set of argument types."""

    result_tree: PyTreeDef

    def __init__(
        self,
        function: Function,
        inputs: Sequence[Tree],
        declared: Tree,
        effect: compat_callback.HostEffect | None,
    ) -> None:
        self.function, self.inputs, self.declared, self.effect = function, inputs, declared, effect
        self._x64 = compat.x64_is_on()

    def run(self, *tensors: Tensor) -> list[Tensor]:
        results = self.function(*tensors)
        results = None if isinstance(results, tf.Operation) else results
        leaves, self.result_tree = jax.tree.flatten(plain_containers(results))
        leaves = list(map(self._canonical, leaves))
        if self.declared is _INFERRED:
            return leaves
        declared, tree = jax.tree.flatten(self.declared)
        specs = [_tensor_spec(_aval(spec)) for spec in declared]
        if tree != self.result_tree or not all(
            map(tf.TensorSpec.is_compatible_with, specs, leaves)
        ):
            got = self.result_tree.unflatten(map(tf.TensorSpec.from_tensor, leaves))
            raise InputError(
                f"the function under call_tf returns {got}, "
                f"but output_shape_dtype says {self.declared}"
            )
        return [
            x if x.shape.is_fully_defined() else tf.ensure_shape(x, spec.shape)
            for x, spec in zip(leaves, specs)
        ]

    def _canonical(self, value: object) -> Tensor:
        try:
            tensor = tf.convert_to_tensor(value)
            with jax.enable_x64(self._x64):
                return tf.cast(tensor, jax.typeof(np.zeros((), tensor.dtype.as_numpy_dtype)).dtype)
        except (TypeError, ValueError, KeyError):
            raise InputError(
                f"the function under call_tf returns {value!r:.80}, which JAX cannot hold; "
                "return dense numeric tensors"
            ) from None

    def run_eagerly(self, *arrays: ArrayLike) -> list[jax.Array]:
        with eager_mode():  # Not tf.init_scope, in which tapes record nothing.
            results = self.run(*(tf.constant(np.asarray(x)) for x in arrays))
        return [jnp.asarray(result.numpy()) for result in results]

    @functools.cached_property
    def traced(self) -> ConcreteFunction:
        function = tf.function(lambda *tensors: self.run(*tensors), autograph=False)
        return function.get_concrete_function(*map(_tensor_spec, self.inputs))

    @property
    def variables(self) -> list[tf.Variable]:
        return list(filter(has_gradient, self.traced.trainable_variables))

    @property
    def results(self) -> list[ShapedArray]:
        inferred = self.traced.structured_outputs
        if self.declared is not _INFERRED:
            return list(map(_aval, jax.tree.leaves(self.declared)))
        if unknown := [x.shape for x in inferred if not x.shape.is_fully_defined()]:
            raise InputError(
                f"the function under call_tf returns the shape {unknown[0]}, and JAX has to know "
                "it fully; declare the results with output_shape_dtype"
            )
        return list(map(_aval, inferred))

    def pull_back(
        self, variables: Sequence[tf.Variable], cotangents: Sequence[jax.Array]
    ) -> _Callee:
        """The VJP by a gradient tape, with respect to `variables` and the inexact arguments."""
        sources = inexact_indices(self.inputs)

        def function(*tensors: Tensor) -> list[Tensor]:
            args, upstream = tensors[: len(self.inputs)], tensors[len(self.inputs) :]
            watched = [*variables, *(args[i] for i in sources)]
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(watched)
                outputs = list(filter(has_gradient, self.run(*args)))
            # For complex numbers, TensorFlow's gradient is the conjugate of JAX's.
            upstream = tuple(map(tf.math.conj, upstream))
            found = tape.gradient(outputs, watched, upstream, unconnected_gradients="zero")
            return [tf.math.conj(tf.convert_to_tensor(x)) for x in found]

        declared = [*map(_aval, variables), *(self.inputs[i] for i in sources)]
        return _Callee(function, [*self.inputs, *map(_aval, cotangents)], declared, self.effect)


def _apply(
    callee: _Callee,
    variables: Sequence[tf.Variable],
    tracers: list[jax.Array],
    arrays: list[jax.Array],
) -> list[jax.Array]:
    """Call `callee`, with TensorFlow's gradient as its VJP. `tracers` get those of `variables`."""

    @jax.custom_vjp
    def call(tracers: list[jax.Array], arrays: list[jax.Array]) -> list[jax.Array]:
        if compat_callback.is_eager():  # The function need not be one that TensorFlow can trace.
            return callee.run_eagerly(*arrays)
        return list(call_tf_p.bind(*arrays, callee=callee))

    def backward(
        operands: tuple[list[jax.Array], list[jax.Array]], upstream: list[jax.Array]
    ) -> tuple[Tree, Tree]:
        tracers, arrays = operands
        cotangents = [upstream[i] for i in inexact_indices(upstream)]
        pull_back = callee.pull_back(variables, cotangents)
        found = _apply(pull_back, variables, tracers, [*arrays, *cotangents]) if cotangents else []
        of_arrays = dict(zip(inexact_indices(arrays), found[len(variables) :]))
        of_variables: Sequence[tf.Variable] = found[: len(variables)] or [None] * len(variables)
        return of_variables, [of_arrays.get(i) for i in range(len(arrays))]

    call.defvjp(lambda *operands: (call(*operands), operands), backward)
    return call(tracers, arrays)


call_tf_p = Primitive(CALL_TF)
call_tf_p.multiple_results = True
call_tf_p.def_impl(lambda *arrays, callee: callee.run_eagerly(*arrays))
call_tf_p.def_effectful_abstract_eval(lambda *_, callee: (callee.results, {callee.effect} - {None}))


def _lower(
    ctx: mlir.LoweringRuleContext, *operands: compat.JaxObject, callee: _Callee
) -> Sequence[compat.JaxObject]:
    """Lower a call under `jit` to a callback on the host."""

    def on_host(*arrays: ArrayLike) -> tuple[np.ndarray, ...]:
        with eager_mode():
            results = callee.traced(*(tf.constant(np.asarray(x)) for x in arrays))
        return tuple(np.asarray(result.numpy()) for result in results)

    return compat_callback.lower_to_host(ctx, on_host, operands, callee.effect)


def _batch_by_mapping(
    operands: Sequence[jax.Array], axes: Sequence[int | None], *, callee: _Callee
) -> tuple[list[jax.Array], list[int]]:
    def call(example: dict[int, jax.Array]) -> list[jax.Array]:
        return call_tf_p.bind(*(example.get(i, x) for i, x in enumerate(operands)), callee=callee)

    mapped = {i: jnp.moveaxis(operands[i], a, 0) for i, a in enumerate(axes) if a is not None}
    results = jax.lax.map(call, mapped)
    return results, [0] * len(results)


mlir.register_lowering(call_tf_p, _lower)
batching.primitive_batchers[call_tf_p] = _batch_by_mapping
