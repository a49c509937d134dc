"""`convert` and its companions, with the interface of `jax.experimental.jax2tf`."""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax
import numpy as np
import tensorflow as tf
from jax.tree_util import PyTreeDef

from jax2tf.backends.tensorflow.compat import xla_sharding
from jax2tf.backends.tensorflow.context import Tensor
from jax2tf.backends.tensorflow.native import NativeOptions
from jax2tf.backends.tensorflow.targets import XLA, plain_tensorflow
from jax2tf.errors import InputError, InputTypeError, Jax2TfError
from jax2tf.frontend import compat
from jax2tf.frontend.importer import physical, trace_flat
from jax2tf.frontend.trees import Function, Tree, plain_containers
from jax2tf.interop.arguments import as_tensor, spec_of, with_dynamic_dims
from jax2tf.interop.calling_tf import VARIABLE_TRACERS, VariableTracers, variables_in
from jax2tf.interop.program import Mode, Program

DisabledSafetyCheck = jax.export.DisabledSafetyCheck
_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


def convert(
    fun_jax: Function,
    *,
    polymorphic_shapes: Tree = None,
    polymorphic_constraints: Sequence[str] = (),
    with_gradient: bool = True,
    enable_xla: bool = True,
    native_serialization: bool | None = None,
    native_serialization_platforms: Sequence[str] | None = None,
    native_serialization_disabled_checks: Sequence[DisabledSafetyCheck] = (),
) -> Function:
    """Turn a JAX function into a function of TensorFlow tensors.

    Args:
      fun_jax: Takes and returns pytrees of arrays.
      polymorphic_shapes: For each positional argument, None or a shape such as "b, 28, 28" or
        "b, ...", in which names are dynamic dimensions. A pytree prefix of the arguments will do.
      polymorphic_constraints: Facts about the dynamic dimensions, such as "t >= 8".
      with_gradient: Whether TensorFlow can differentiate the result. If not, trying raises.
      enable_xla: If False, the graph has ordinary TensorFlow ops only.
      native_serialization: If True, the whole function is one op that holds StableHLO. Giving
        either of the next two options implies it.
      native_serialization_platforms: Any of "cpu", "cuda", "rocm" and "tpu".
      native_serialization_disabled_checks: Checks of `jax.export` to skip.
    """
    if not callable(fun_jax):
        raise InputTypeError(f"convert() takes a function, not {type(fun_jax).__name__}")
    native = _native_options(
        native_serialization, native_serialization_platforms, native_serialization_disabled_checks
    )
    if native and not enable_xla:
        raise InputError(
            "native serialization needs XLA; drop enable_xla=False, or the native options"
        )
    mode = Mode(XLA if enable_xla else plain_tensorflow(), native, with_gradient)
    return convert_in_mode(fun_jax, mode, polymorphic_shapes, polymorphic_constraints)


def _native_options(
    native: bool | None,
    platforms: Sequence[str] | None,
    disabled_checks: Sequence[DisabledSafetyCheck],
) -> NativeOptions | None:
    implied = bool(platforms or disabled_checks)
    if native is False and implied:
        raise InputError("the native_serialization_* options need native_serialization=True")
    if platforms and (isinstance(platforms, str) or not set(platforms) <= set(_PLATFORMS)):
        raise InputError(
            f"native_serialization_platforms is a list drawn from {_PLATFORMS}, not {platforms!r}"
        )
    if not (native or implied):
        return None
    return NativeOptions(tuple(platforms) if platforms else None, tuple(disabled_checks))


class _Conversion(NamedTuple):
    program: Program
    result_tree: PyTreeDef
    # Those that `call_tf` uses. They follow the arguments, so that they get their gradients.
    variables: list[tf.Variable]


def _traced(function: Function, specs: Tree, mode: Mode) -> _Conversion:
    """Trace the function, with the variables that its `call_tf`s use as further arguments."""
    jaxpr, results = trace_flat(lambda args, kwargs: function(*args, **kwargs), specs)
    if variables := variables_in(jaxpr):

        def with_variables(args: Tree, kwargs: Tree, values: list[jax.Array]) -> Tree:
            with VARIABLE_TRACERS(VariableTracers(variables, values)):
                return function(*args, **kwargs)

        tracers = with_dynamic_dims(list(map(spec_of, variables)), None, (), "variables")
        jaxpr, results = trace_flat(with_variables, (*specs, tracers))
    names = [
        ("args", "kwargs")[path[0].idx] + jax.tree_util.keystr(path[1:])
        for path, _ in jax.tree_util.tree_leaves_with_path(specs)
    ]
    return _Conversion(Program(jaxpr, names, mode), jax.tree.structure(results), variables)


def convert_in_mode(
    function: Function, mode: Mode, shapes: Tree = None, constraints: Sequence[str] = ()
) -> Function:
    """`convert` for a `Mode`. It traces once for each distinct signature of the arguments."""
    by_arguments: dict[Hashable, _Conversion] = {}
    # Arguments of many sizes have the same specs once their dimensions are dynamic.
    by_specs: dict[Hashable, _Conversion] = {}

    def conversion_for(leaves: list[object], tree: Tree) -> _Conversion:
        known = tuple(map(spec_of, leaves))
        context = (tree, compat.trace_settings())
        if (context, known) not in by_arguments:
            args, kwargs = tree.unflatten(known)
            specs = (
                with_dynamic_dims(args, shapes, constraints, "args"),
                with_dynamic_dims(kwargs, None, (), "kwargs"),
            )
            key = (context, *((str(s.shape), s.dtype, s.weak_type) for s in jax.tree.leaves(specs)))
            if key not in by_specs:
                by_specs[key] = _traced(function, specs, mode)
            by_arguments[context, known] = by_specs[key]
        return by_arguments[context, known]

    def converted(*args: Tree, **kwargs: Tree) -> Tree:
        leaves, tree = jax.tree.flatten(plain_containers((args, kwargs)))
        try:
            program, result_tree, variables = conversion_for(leaves, tree)
            tensors = map(as_tensor, [*leaves, *variables], program.jaxpr.in_avals)
            return jax.tree.unflatten(result_tree, program(*tensors))
        except Jax2TfError as error:
            # AutoGraph would replace it with an error of its own class.
            vars(error)["ag_pass_through"] = True
            raise

    # Not functools.wraps: tf.function would then bind arguments by the wrapped signature.
    converted.__name__ = getattr(function, "__name__", "converted").strip("<>")
    converted.__doc__ = getattr(function, "__doc__", None)
    return tf.autograph.experimental.do_not_convert(converted)


def dtype_of_val(val: object) -> tf.DType:
    """The TensorFlow dtype that JAX's rules give `val`: 32 bits wide unless x64 is enabled."""
    return tf.as_dtype(physical(jax.core.ShapedArray((), spec_of(val).dtype))[1])


def eval_polymorphic_shape(fun_jax: Function, *, polymorphic_shapes: Tree = None) -> Function:
    """A function from specs of the arguments to the results' specs, and their shapes as text."""

    def evaluate(*args_specs: Tree) -> tuple[Tree, Tree]:
        specs = with_dynamic_dims(jax.tree.map(spec_of, args_specs), polymorphic_shapes, (), "args")
        results = jax.eval_shape(fun_jax, *specs)
        return results, jax.tree.map(lambda result: str(result.shape), results)

    return evaluate


def split_to_logical_devices(tensor: Tensor, partition_dimensions: Sequence[int] | None) -> Tensor:
    """Annotate `tensor` as split into so many parts along each axis, or as replicated for None."""
    if partition_dimensions is None:
        return xla_sharding.replicate(tensor, use_sharding_op=True)
    devices = np.arange(math.prod(partition_dimensions)).reshape(partition_dimensions)
    return xla_sharding.tile(tensor, devices, use_sharding_op=True)
