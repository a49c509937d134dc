"""Works around operators that LiteRT's WebGPU delegate accepts and then computes wrongly.

Each bug was found by running LiteRT.js 2.5. The operator becomes an equal one that the delegate
gets right, or else one that it leaves to the CPU. Most bugs come from its layout: it holds every
tensor as [batch, height, width, channels], with the channels padded to a multiple of four.
"""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from jax2tf import dims, dtypes
from jax2tf.backends.common.subgraph import (
    EntryPoint,
    Operator,
    Subgraph,
    Tensor,
    all_subgraphs,
    constant,
)
from jax2tf.backends.tflite.editor import SubgraphEditor, like
from jax2tf.backends.tflite.opcodes import (
    ACTIVATION,
    BINARY,
    CONVOLUTIONS_2D,
    POOLS,
    fits_constant_reshape,
    group,
    static_sizes,
)
from jax2tf.ir.ranges import range_of

_COMMUTATIVE = group("ADD MUL MAXIMUM MINIMUM EQUAL NOT_EQUAL")
_BINARY = BINARY | {"RIGHT_SHIFT"}
# The delegate fuses none of these into the op before them.
_NEVER_FUSED = group("TRANSPOSE BATCH_MATMUL FULLY_CONNECTED CONV_2D DEPTHWISE_CONV_2D")
_CONTRACTIONS = group("CONV_2D TRANSPOSE_CONV FULLY_CONNECTED BATCH_MATMUL")
_REDUCTIONS = group("SUM MEAN REDUCE_PROD")
# On small numbers these give finite ones.
_STAY_FINITE = POOLS | _REDUCTIONS
_STAY_FINITE |= group(
    """ADD SUB MUL MAXIMUM MINIMUM ABS SQUARE RELU RELU6 TANH LOGISTIC GELU HARD_SWISH CAST PAD
    QUANTIZE DEQUANTIZE DEPTHWISE_CONV_2D CONCATENATION TRANSPOSE RESHAPE"""
)
# The delegate's max pooling starts from this, and not from minus infinity.
_POOLING_FLOOR = -1e4
# The delegate leaves an operator with so many axes to the CPU.
_CPU_RANK = 5


def avoid_wrong_forms(entry_points: Sequence[EntryPoint]) -> None:
    """Apply every workaround to every subgraph, in place."""
    for entry_point in entry_points:
        _copy_outputs_that_are_read(entry_point.subgraph)
    for subgraph in all_subgraphs(entry_points):
        editor = _WebGpuEditor(subgraph)
        editor.rewrite(editor.work_around)


class _WebGpuEditor(SubgraphEditor):
    def __init__(self, subgraph: Subgraph) -> None:
        super().__init__(subgraph)
        self.has_nan_padding = _tensors_with_nan_padding(subgraph)

    def work_around(self, operator: Operator) -> bool:
        return any(workaround(self, operator) for workaround in _WORKAROUNDS[operator.opcode])


def _copy_outputs_that_are_read(subgraph: Subgraph) -> None:
    """An output lies with the GPU or with the CPU, and the other's ops read zeros from it."""
    editor = SubgraphEditor(subgraph)
    for place, y in enumerate(subgraph.outputs):
        # SHAPE reads no values. By it a check waits for an output, and would not wait for a copy.
        if not (readers := {x.opcode for x in editor.readers[y]} - {"SHAPE"}):
            continue
        update = editor.producers[y]
        if update.opcode == "DYNAMIC_UPDATE_SLICE" and readers == {"IF"}:
            update.cpu_only = "a branch reads its result"  # A copy would cost a cache's full size.
            continue
        subgraph.outputs[place] = copy = dataclasses.replace(y)
        y.name, sizes = "", constant(static_sizes(y.shape), np.int32)
        if not fits_constant_reshape(y.shape):
            sizes = Tensor((len(y.shape),), dtypes.INT32)
            subgraph.operators.append(Operator("SHAPE", [y], [sizes], {"outType": sizes.dtype}))
        subgraph.operators.append(Operator("RESHAPE", [y, sizes], [copy]))


def _tensors_with_nan_padding(subgraph: Subgraph) -> set[Tensor]:
    """The tensors that may have NaN or infinity in the padding after their last channel.

    Ops compute on the padding too, so a division by a vector leaves 0 / 0 there.
    """
    found: set[Tensor] = set()
    for operator in subgraph.operators:
        opcode, operands, results = operator.opcode, operator.operands, operator.outputs
        if opcode in _CONTRACTIONS or not operands or not results:
            continue
        if opcode in ("RESHAPE", "TRANSPOSE") and _channels(operands[0]) != _channels(results[0]):
            continue
        numbers = [x.data for x in operands if x.data is not None and x.data.size == 1]
        is_scaling = opcode == "DIV" and operands[1].data is not None and not operands[1].shape
        stays_finite = (opcode in _STAY_FINITE or is_scaling) and all(map(np.isfinite, numbers))
        if not stays_finite or found.intersection(operands):
            found.update(y for y in results if _has_padded_channels(y))
    return found


def _is_real(x: Tensor) -> bool:
    """Whether the delegate computes on it in floats, as it does on quantised tensors."""
    return x.dtype == dtypes.FLOAT32 or x.quantisation is not None


def _channels(x: Tensor) -> dims.Dim:
    return x.shape[-1] if len(x.shape) > 1 else 1


def _has_padded_channels(x: Tensor) -> bool:
    return not dims.is_static(_channels(x)) or _channels(x) % 4 != 0


def _axis(x: Tensor) -> int:
    assert x.data is not None
    return int(x.data.item())


# It returns True if it has added operators in place of this one. It may change it instead.
_Workaround = Callable[[_WebGpuEditor, Operator], bool | None]
_WORKAROUNDS: defaultdict[str, list[_Workaround]] = defaultdict(list)


def _workaround(*opcodes: str) -> Callable[[_Workaround], _Workaround]:
    def register(function: _Workaround) -> _Workaround:
        for opcode in opcodes:
            _WORKAROUNDS[opcode].append(function)
        return function

    return register


@_workaround("RESHAPE")
def _drop_empty_shape(editor: _WebGpuEditor, operator: Operator) -> None:
    """RESHAPE(x, []) -> RESHAPE(x). An empty shape counts as computed, which no delegate takes."""
    if not operator.outputs[0].shape:
        del operator.inputs[1:]


@_workaround(*_CONTRACTIONS, *_REDUCTIONS)
def _zero_channel_padding(editor: _WebGpuEditor, operator: Operator) -> None:
    """Reshape an operand to other channels and back, which pads them with zeros again.

    A sum over channels multiplies their padding by zero, and that does not remove a NaN.
    """
    if operator.opcode in _REDUCTIONS:
        data, axes = operator.operands
        if axes.data is not None and len(data.shape) - 1 not in axes.data:
            return
    for place, x in enumerate(operator.inputs):
        if x not in editor.has_nan_padding or len(x.shape) < 2 or not _is_real(x):
            continue
        *rest, width, channels = x.shape
        other = (*rest, 1, width) if channels == 1 else (*rest, width * channels, 1)
        # LiteRT.js does not run a signature with dynamic dimensions anyway.
        if all(map(fits_constant_reshape, (x.shape, other))) and not editor.stored_constant(x):
            operator.inputs[place] = editor.reshape(editor.reshape(x, like(x, other)), like(x))


@_workaround("SUB")
def _replace_self_subtraction(editor: _WebGpuEditor, operator: Operator) -> bool | None:
    """x - x -> abs(x * 0). The delegate declines this test for NaN, which would split a model."""
    (x, y), (result,) = operator.operands, operator.outputs
    if x is not y or x.dtype != dtypes.FLOAT32 or operator.attributes:
        return None
    editor.add("ABS", [editor.add("MUL", [x, constant(0, x.dtype)], like(x))], result)
    return True


@_workaround(*_BINARY)
def _expand_computed_scalar(editor: _WebGpuEditor, operator: Operator) -> None:
    """Give a computed scalar the result's rank, without which the delegate declines the op."""
    rank = len(operator.outputs[0].shape)
    for place, x in enumerate(operator.operands):
        if rank and not x.shape and x.data is None and x.dtype == dtypes.FLOAT32:
            operator.inputs[place] = editor.with_axes(x, rank)


@_workaround("FLOOR_MOD")
def _keep_remainder_on_cpu(editor: _WebGpuEditor, operator: Operator) -> bool | None:
    """Keep it on the CPU: `x - floor(x / y) * y` loses every digit of a large quotient."""
    operands, shape = operator.operands, operator.outputs[0].shape
    is_whole = all(x.shape == shape for x in operands)
    if not _is_real(operands[0]) or not (is_whole or dims.is_static(*shape)):
        return None
    whole = [
        editor.add("BROADCAST_TO", [x, constant(shape, np.int32)], like(x, shape))
        if x.shape != shape
        else x
        for x in operands
    ]
    operator.cpu_only, count = "the delegate's remainder is inexact", _CPU_RANK - len(shape)
    return editor.run_with_axes(operator, [editor.with_axes(x, count) for x in whole], count)


@_workaround(*_BINARY)
def _protect_constant_operand(editor: _WebGpuEditor, operator: Operator) -> bool | None:
    """Hide a constant that the delegate would misread, or give the operands one more axis."""
    operands, shape = operator.operands, operator.outputs[0].shape
    for place, x in enumerate(operands):
        stored = editor.stored_constant(x)
        if stored and _is_misread(operator, stored, place):
            operator.inputs[place] = editor.as_computed(x)
        elif stored and _is_real(x) and 0 < len(x.shape) == len(shape) < 4 and x.shape[0] != 1:
            # With under four axes, the first is the batch of a computed tensor, but not of this.
            lifted = [editor.with_axes(y, 1) if y.shape else y for y in operator.operands]
            return editor.run_with_axes(operator, lifted, 1)
    return None


def _is_misread(operator: Operator, x: Tensor, place: int) -> bool:
    assert x.data is not None
    if x.dtype == dtypes.INT32 and x.data.size == 1:  # It passes through float32.
        return int(np.float32(x.data.item())) != int(x.data.item())
    if x.dtype == dtypes.INT32:  # It always becomes the second operand.
        return place == 0 and operator.opcode not in _COMMUTATIVE
    if operator.opcode == "POW" and place == 0 and (x.data < 0).any():  # The sign is lost.
        return True
    # The other operand is not broadcast along the batch.
    other = operator.operands[1 - place].shape
    return len(x.shape) == 4 and x.shape[0] != 1 and other[:1] != x.shape[:1]


@_workaround("GATHER")
def _hide_constant_indices(editor: _WebGpuEditor, operator: Operator) -> None:
    """Hide a constant vector of indices, with which the whole model fails to compile."""
    indices = operator.operands[1]
    if indices.data is not None and indices.data.ndim == 1 and indices.data.size > 1:
        operator.inputs[1] = editor.as_computed(indices)


@_workaround("EMBEDDING_LOOKUP")
def _keep_lookup_on_cpu(editor: _WebGpuEditor, operator: Operator) -> bool:
    """Keep it on the CPU: the delegate reads a scale per row, though the table has only one."""
    ids, table = operator.operands
    operator.cpu_only, count = "the delegate would misread its scale", _CPU_RANK - len(table.shape)
    return count > 0 and editor.run_with_axes(
        operator, [ids, editor.with_axes(table, 0, count)], 0, count
    )


@_workaround("SOFTMAX")
def _softmax_as_row(editor: _WebGpuEditor, operator: Operator) -> bool:
    """[n] -> [1, n]. A vector lies along the batch, and softmax runs along the channels."""
    (x,) = operator.operands
    return len(x.shape) == 1 and editor.run_with_axes(operator, [editor.with_axes(x, 1)], 1)


@_workaround("ARG_MAX", "ARG_MIN", "REVERSE_V2")
def _move_axis_off_channels(editor: _WebGpuEditor, operator: Operator) -> bool | None:
    """[..., n] -> [..., n, 1]. Along the channels, these ops also see the padding."""
    x, axis = operator.operands
    if len(x.shape) < 2 or _axis(axis) != len(x.shape) - 1 or not _has_padded_channels(x):
        return None
    return editor.run_with_axes(operator, [editor.with_axes(x, 0, 1), axis], 0, 1)


@_workaround("CUMSUM")
def _reverse_around_cumsum(editor: _WebGpuEditor, operator: Operator) -> bool | None:
    """cumsum(x, reverse) -> rev(cumsum(rev(x))). The delegate ignores the flag."""
    if not operator.attributes["reverse"]:
        return None
    (x, axis), (result,) = operator.operands, operator.outputs
    reversed_, summed, axes = like(x), like(x), constant([_axis(axis)], np.int32)
    step = functools.partial(Operator, node=operator.node)
    for each, workaround in (
        (step("REVERSE_V2", [x, axes], [reversed_]), _move_axis_off_channels),
        (step("CUMSUM", [reversed_, axis], [summed], {"reverse": False}), _move_cumsum_off_batch),
        (step("REVERSE_V2", [summed, axes], [result]), _move_axis_off_channels),
    ):
        if not workaround(editor, each):
            editor.operators.append(each)
    return True


@_workaround("CUMSUM")
def _move_cumsum_off_batch(editor: _WebGpuEditor, operator: Operator) -> bool | None:
    """[n, ...] -> [1, n, ...]. The axis is counted among four, and a batch of 1 fails."""
    x, axis = operator.operands
    if _axis(axis) or (len(x.shape) == 4 and dims.at_least(x.shape[0], 2)):
        return None
    return editor.run_with_axes(operator, [editor.with_axes(x, 1), constant(1, np.int32)], 1)


@_workaround("DYNAMIC_UPDATE_SLICE")
def _keep_update_on_cpu(editor: _WebGpuEditor, operator: Operator) -> None:
    """Keep it on the CPU where it has to be, by int64 starts.

    Further axes would also do that, but keep the CPU from updating in place.
    """
    x, update, starts = operator.operands
    if len(x.shape) < 4 and update.shape[:1] != x.shape[:1] and starts.data is None:
        operator.cpu_only = "the delegate would ignore its first start"
    if operator.cpu_only:
        operator.inputs[2] = wide = Tensor(starts.shape, dtypes.INT64)
        editor.add("CAST", [starts], wide, inDataType=starts.dtype, outDataType=wide.dtype)


@_workaround("SPLIT", "SPLIT_V")
def _split_into_slices(editor: _WebGpuEditor, operator: Operator) -> bool | None:
    """Split -> a slice per part. An op that is fused into a split cannot read another part."""
    operands = operator.operands
    x, axis = operands[::-1] if operator.opcode == "SPLIT" else operands[::2]
    if not _is_real(x) or not _any_two_meet(editor, operator.outputs):
        return None
    starts = np.zeros(len(x.shape), np.int32)
    for part in operator.outputs:
        editor.add(
            "SLICE",
            [x, constant(starts.copy()), constant(static_sizes(part.shape), np.int32)],
            part,
        )
        starts[_axis(axis)] += part.shape[_axis(axis)]
    return True


def _any_two_meet(editor: _WebGpuEditor, parts: Sequence[Tensor]) -> bool:
    """Whether chains of fusable ops lead from two of the parts to one op."""
    sources: dict[Operator, Tensor] = {}
    pending = [(part, part) for part in parts]
    for x, part in pending:
        for reader in editor.readers[x]:
            if reader.opcode in _NEVER_FUSED or sources.get(reader) is part:
                continue
            if sources.setdefault(reader, part) is not part:
                return True
            pending += [(y, part) for y in reader.outputs]
    return False


@_workaround("PAD", "PADV2")
def _pad_in_four_axes(editor: _WebGpuEditor, operator: Operator) -> bool | None:
    """Pad in four axes, since with three the delegate pads the wrong ones; or on the CPU."""
    x, amounts, *value = operator.operands
    if len(x.shape) not in (3, 4) or amounts.data is None:
        return None
    operator.cpu_only = _padding_fault(editor, operator)
    if not (count := (_CPU_RANK if operator.cpu_only else 4) - len(x.shape)):
        return None
    amounts = constant(np.pad(amounts.data, [(count, 0), (0, 0)]))
    return editor.run_with_axes(operator, [editor.with_axes(x, count), amounts, *value], count)


def _padding_fault(editor: _WebGpuEditor, operator: Operator) -> str:
    """Why the delegate would get this padding wrong in four axes too, or ""."""
    (x, amounts, *value), (result,) = operator.operands, operator.outputs
    assert amounts.data is not None
    if not _is_real(x):
        return "the delegate pads only floats"
    if len(x.shape) == 4 and amounts.data[0].any() and not dims.at_least(x.shape[0], 2):
        return "the delegate does not pad a batch of 1"
    if _is_padding_of_maximum(editor, operator):
        return ""
    before, after = amounts.data[-1]
    if after and (value or before % 4 == 0) and _has_padded_channels(x):
        return "the delegate would leave its own padding after the last channel"
    readers = {reader.opcode for reader in editor.readers_past_reshapes(result)}
    if readers & (POOLS | CONVOLUTIONS_2D if value else POOLS):
        return "the delegate would take it for the next op's own padding"
    number = _number(value[0]) if value else 0.0
    # It is written into the shader with six decimals.
    if not math.isfinite(number) or np.float32(f"{number:f}") != np.float32(number):
        return "the delegate cannot pad with this value"
    return ""


def _number(x: Tensor) -> float:
    """The value of a float constant; NaN for any other tensor."""
    return math.nan if x.data is None or x.quantisation else float(x.data.item())


def _is_padding_of_maximum(editor: _WebGpuEditor, operator: Operator) -> bool:
    """Whether the delegate fuses this padding into a max pooling, and gets that right."""
    (x, amounts, *value), (result,) = operator.operands, operator.outputs
    pool, *others = editor.readers[result] or [operator]
    if others or result in editor.subgraph.outputs or pool.opcode != "MAX_POOL_2D" or not value:
        return False
    if amounts.data is None:
        return False
    window = [1, pool.attributes["filterHeight"], pool.attributes["filterWidth"], 1]
    is_merged = pool.attributes["padding"] == "VALID" and bool((amounts.data.max(1) < window).all())
    return is_merged and _number(value[0]) <= _POOLING_FLOOR and _is_above_floor(editor, x)


def _is_above_floor(editor: _WebGpuEditor, x: Tensor) -> bool:
    """Whether no element that a max pooling would pick is below the delegate's floor."""
    if x.quantisation:
        lowest = (np.iinfo(x.dtype).min - x.quantisation.zero_point) * x.quantisation.scales.max()
        return bool(lowest >= _POOLING_FLOOR)
    if x.value and range_of(x.value).low >= _POOLING_FLOOR:
        return True
    if not (producer := editor.producers.get(x)):
        return False
    if producer.opcode == "PADV2":
        return _is_padding_of_maximum(editor, producer)
    is_move = producer.opcode in ("RESHAPE", "TRANSPOSE", "MAX_POOL_2D")
    return is_move and _is_above_floor(editor, producer.operands[0])


@_workaround("MAX_POOL_2D")
def _keep_low_max_pool_on_cpu(editor: _WebGpuEditor, operator: Operator) -> None:
    if ACTIVATION not in operator.attributes and not _is_above_floor(editor, operator.operands[0]):
        operator.cpu_only = f"the delegate's maximum is never below {_POOLING_FLOOR:,.0f}"


@_workaround(*CONVOLUTIONS_2D)
def _keep_convolution_on_cpu(editor: _WebGpuEditor, operator: Operator) -> None:
    """Keep it on the CPU if the delegate mishandles its groups or its computed weights."""
    operands, channels = operator.operands, operator.outputs[0].shape[-1]
    x, weights = operands[2 * (operator.opcode == "TRANSPOSE_CONV")], operands[1]
    stored = editor.stored_constant(weights)
    is_constant = weights.data is not None or (stored and stored.dtype == np.float16)
    if operator.opcode == "CONV_2D" and x.shape[-1] != (inputs := weights.shape[-1]):
        is_fixed = is_constant and dims.is_static(x.shape[-1])
        if not is_fixed or inputs % 4 or channels * inputs // x.shape[-1] % 4:
            operator.cpu_only = "the delegate needs constant groups of a multiple of 4 channels"
    elif operator.opcode != "CONV_2D" and not is_constant:
        is_plain = operator.opcode == "DEPTHWISE_CONV_2D" and x.shape[-1] == channels
        operator.cpu_only = "" if is_plain else "its weights are computed at run time"


@_workaround("BITCAST")
def _keep_bitcast_on_cpu(editor: _WebGpuEditor, operator: Operator) -> bool | None:
    """Keep it on the CPU: an op that is fused into it would compute in the old dtype."""
    (x,) = operator.operands
    operator.cpu_only, count = "the delegate would keep the old dtype", _CPU_RANK - len(x.shape)
    return count > 0 and editor.run_with_axes(operator, [editor.with_axes(x, count)], count)
