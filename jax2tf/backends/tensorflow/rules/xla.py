"""XLA's own ops, for what no ordinary op does as well."""

from collections.abc import Sequence

import jax
import numpy as np
import tensorflow as tf
from jax import lax

from jax2tf.backends.tensorflow.compat import being_compiled, xla, xla_data_pb2, xla_sharding
from jax2tf.backends.tensorflow.context import RuleContext, Tensor
from jax2tf.dims import Dim
from jax2tf.errors import MissingDependencyError
from jax2tf.frontend import compat
from jax2tf.ir.table import Table

RULES = Table()
rule = RULES.add


def _precision_config(precision: Sequence[lax.Precision] | None) -> xla_data_pb2.PrecisionConfig:
    return xla_data_pb2.PrecisionConfig(operand_precision=[p.name for p in precision or ()])


@rule("dot_general")
def dot_general(
    ctx: RuleContext,
    lhs: Tensor,
    rhs: Tensor,
    *,
    dimension_numbers: lax.DotDimensionNumbers,
    precision: Sequence[lax.Precision] | None,
    preferred_element_type: np.dtype | None,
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


@rule("conv_general_dilated")
def convolution(
    ctx: RuleContext,
    lhs: Tensor,
    rhs: Tensor,
    *,
    window_strides: Sequence[int],
    padding: Sequence[tuple[Dim, Dim]],
    lhs_dilation: Sequence[int],
    rhs_dilation: Sequence[int],
    dimension_numbers: lax.ConvDimensionNumbers,
    feature_group_count: int,
    batch_group_count: int,
    precision: Sequence[lax.Precision] | None,
    preferred_element_type: np.dtype | None,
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


@rule("update_slice")
def update_slice(ctx: RuleContext, x: Tensor, starts: Tensor, update: Tensor) -> Tensor:
    return xla.dynamic_update_slice(x, update, starts)


@rule("fence")
def fence(ctx: RuleContext, x: Tensor) -> Tensor:
    return xla.optimization_barrier(x)[0] if being_compiled() else x


def _with_sharding(x: Tensor, sharding: compat.HloSharding | None) -> Tensor:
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


@rule("sharding_constraint")
def sharding_constraint(
    ctx: RuleContext, x: Tensor, *, sharding: compat.HloSharding | None
) -> Tensor:
    return _with_sharding(x, sharding)


@rule("call_module")
def call_module(ctx: RuleContext, *operands: Tensor, exported: jax.export.Exported) -> list[Tensor]:
    version = exported.calling_convention_version
    if version > xla.call_module_maximum_supported_version():
        raise MissingDependencyError(
            f"this TensorFlow cannot read JAX's StableHLO calling convention {version}; "
            "upgrade TensorFlow, or convert with native_serialization=False"
        )
    argument_shardings, result_shardings = compat.exported_shardings(exported)
    results = xla.call_module(
        [_with_sharding(operands[i], argument_shardings[i]) for i in exported.module_kept_var_idx],
        version=version,
        module=exported.mlir_module_serialized,
        Tout=[ctx.dtype(value) for value in ctx.node.outputs],
        Sout=[ctx.static_shape(value.shape) for value in ctx.node.outputs],
        platforms=[platform.upper() for platform in exported.platforms],
        disabled_checks=[str(check) for check in exported.disabled_safety_checks],
        use_shardy_partitioner=compat.shardy_is_on(),
    )
    return list(map(_with_sharding, results, result_shardings)) if ctx.node.outputs else []
