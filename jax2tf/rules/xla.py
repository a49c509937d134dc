"""XLA's own ops, for what no ordinary op does as well."""

from typing import Any

import jax
import numpy as np
import tensorflow as tf
from jax import lax
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.compiler.xla import xla_data_pb2
from tensorflow.python.compiler.xla.experimental import xla_sharding

from jax2tf.errors import MissingDependencyError
from jax2tf.frontend import compat
from jax2tf.ir.graph import Node
from jax2tf.registry import rule
from jax2tf.rules.checks import being_compiled
from jax2tf.rules.context import Context, Tensor
from jax2tf.targets import Target


def _needs_precision(node: Node, target: Target) -> bool:
    """Ordinary ops cannot ask an accelerator for more precision, or accumulate in a wider type."""
    lhs, rhs = (value.dtype for value in node.inputs)
    precision = node.params["precision"]
    if lhs != rhs or not (precision is None or isinstance(precision, tuple)):
        return False
    raised = precision is not None and set(precision) != {lax.Precision.DEFAULT}
    widens = lhs.itemsize == 2 and node.output.dtype == np.float32
    return widens or (raised and node.output.dtype == lhs)


def _precision_config(precision: Any) -> Any:
    return xla_data_pb2.PrecisionConfig(operand_precision=[p.name for p in precision or ()])


@rule("dot_general", needs="XlaDotV2", when=_needs_precision)
def dot_general(
    ctx: Context,
    lhs: Tensor,
    rhs: Tensor,
    *,
    dimension_numbers: Any,
    precision: Any,
    preferred_element_type: Any,
) -> Tensor:
    (lhs_sum, rhs_sum), (lhs_batch, rhs_batch) = dimension_numbers
    numbers = xla_data_pb2.DotDimensionNumbers(
        lhs_contracting_dimensions=lhs_sum,
        rhs_contracting_dimensions=rhs_sum,
        lhs_batch_dimensions=lhs_batch,
        rhs_batch_dimensions=rhs_batch,
    )
    config, dtype = _precision_config(precision), ctx.result.dtype
    return xla.dot_general(lhs, rhs, numbers, config, preferred_element_type=dtype, use_v2=True)


@rule("conv_general_dilated", needs="XlaConvV2", when=_needs_precision)
def convolution(
    ctx: Context,
    lhs: Tensor,
    rhs: Tensor,
    *,
    window_strides: Any,
    padding: Any,
    lhs_dilation: Any,
    rhs_dilation: Any,
    dimension_numbers: lax.ConvDimensionNumbers,
    feature_group_count: int,
    batch_group_count: int,
    precision: Any,
    preferred_element_type: Any,
) -> Tensor:
    image, weights, result = dimension_numbers
    numbers = xla_data_pb2.ConvolutionDimensionNumbers(
        input_batch_dimension=image[0],
        input_feature_dimension=image[1],
        input_spatial_dimensions=image[2:],
        kernel_output_feature_dimension=weights[0],
        kernel_input_feature_dimension=weights[1],
        kernel_spatial_dimensions=weights[2:],
        output_batch_dimension=result[0],
        output_feature_dimension=result[1],
        output_spatial_dimensions=result[2:],
    )
    return xla.conv(
        lhs,
        rhs,
        ctx.vector(window_strides),
        tf.reshape(ctx.vector(edge for pair in padding for edge in pair), (len(padding), 2)),
        ctx.vector(lhs_dilation),
        ctx.vector(rhs_dilation),
        numbers,
        feature_group_count=ctx.dim(feature_group_count),
        batch_group_count=batch_group_count,
        precision_config=_precision_config(precision),
        preferred_element_type=ctx.result.dtype,
        use_v2=True,
    )


@rule("update_slice", needs="XlaDynamicUpdateSlice")
def update_slice(ctx: Context, x: Tensor, starts: Tensor, update: Tensor) -> Tensor:
    return xla.dynamic_update_slice(x, update, starts)


@rule("fence")
def fence(ctx: Context, x: Tensor) -> Tensor:
    return xla.optimization_barrier(x)[0] if being_compiled() else x


def annotated(x: Tensor, sharding: Any) -> Tensor:
    if sharding is None:
        return x
    compact = xla_data_pb2.OpSharding.FromString(sharding.to_proto().SerializeToString())
    listed = xla_data_pb2.OpSharding()
    listed.CopyFrom(compact)
    if compact.iota_reshape_dims:  # TensorFlow's older attribute wants every device spelled out.
        listed.ClearField("iota_reshape_dims")
        listed.ClearField("iota_transpose_perm")
        listed.tile_assignment_devices.extend(sharding.tile_assignment_devices())
    return xla_sharding.Sharding(proto=listed).apply_to_tensor(
        x, use_sharding_op=True, sharding_v2_proto=compact
    )


@rule("sharding_constraint", needs="XlaSharding")
def sharding_constraint(ctx: Context, x: Tensor, *, sharding: Any) -> Tensor:
    return annotated(x, sharding)


@rule("call_module")
def call_module(ctx: Context, *operands: Tensor, exported: jax.export.Exported) -> list[Tensor]:
    version = exported.calling_convention_version
    if version > xla.call_module_maximum_supported_version():
        raise MissingDependencyError(
            f"this TensorFlow cannot read JAX's StableHLO calling convention {version}; "
            "upgrade TensorFlow, or convert with native_serialization=False"
        )
    argument_shardings, result_shardings = compat.exported_shardings(exported)
    results = xla.call_module(
        [annotated(operands[i], argument_shardings[i]) for i in exported.module_kept_var_idx],
        version=version,
        module=exported.mlir_module_serialized,
        Tout=[ctx.dtype(value) for value in ctx.node.outputs],
        Sout=[ctx.static_shape(value.shape) for value in ctx.node.outputs],
        platforms=[platform.upper() for platform in exported.platforms],
        disabled_checks=[str(check) for check in exported.disabled_safety_checks],
        use_shardy_partitioner=compat.shardy_is_on(),
    )
    return list(map(annotated, results, result_shardings)) if ctx.node.outputs else []
