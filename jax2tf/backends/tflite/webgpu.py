"""Replaces the forms that LiteRT's WebGPU delegate accepts and then computes wrongly.

Each was found by running it on LiteRT.js 2.5. It becomes an equal form that the delegate computes
rightly, or else one that it leaves to the CPU. Most come from its layout: it holds every tensor as
[batch, height, width, channels], with the channels in fours.
"""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from jax2tf import dims, dtypes
from jax2tf.backends.tflite.model import Operator, Option, Signature, Subgraph, Tensor, constant
from jax2tf.ir.ranges import range_of

_COMMUTATIVE = {"ADD", "MUL", "MAXIMUM", "MINIMUM", "EQUAL", "NOT_EQUAL"}
_BINARY = {
    *_COMMUTATIVE,
    *"SUB DIV FLOOR_DIV FLOOR_MOD POW RIGHT_SHIFT LESS LESS_EQUAL GREATER GREATER_EQUAL".split(),  # noqa: SIM905
}
# The delegate fuses none of these into the op before them.
_NEVER_FUSED = {"TRANSPOSE", "BATCH_MATMUL", "FULLY_CONNECTED", "CONV_2D", "DEPTHWISE_CONV_2D"}
_POOLS = {"MAX_POOL_2D", "AVERAGE_POOL_2D"}
_CONVOLUTIONS = {"CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV"}
_PRODUCTS = {"CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "BATCH_MATMUL"}
_SUMS = {"SUM", "MEAN", "REDUCE_PROD"}
# On small numbers they give finite ones.
_TAME = {
    *_POOLS,
    *_SUMS,
    *"""ADD SUB MUL MAXIMUM MINIMUM ABS SQUARE RELU RELU6 TANH LOGISTIC GELU HARD_SWISH CAST PAD
    QUANTIZE DEQUANTIZE DEPTHWISE_CONV_2D CONCATENATION TRANSPOSE RESHAPE""".split(),  # noqa: SIM905
}
_ACTIVATION = "fusedActivationFunction"
# The delegate's max pooling starts from this, and not from minus infinity.
_POOLING_FLOOR = -1e4
_DECLINED_RANK = 5


def avoid_wrong_forms(signatures: Sequence[Signature]) -> None:
    """In place, nested subgraphs included."""
    mains = [signature.subgraph for signature in signatures]
    for main in mains:
        _copy_outputs_that_are_read(main)
    for subgraph in dict.fromkeys(each for main in mains for each in (main, *main.nested())):
        editor = _Editor(subgraph)
        for operator in subgraph.operators:
            editor.node = operator.node
            for fix in _FIXES[operator.code]:
                if fix(editor, operator):
                    break
            else:
                editor.operators.append(operator)
        subgraph.operators = editor.operators
        if editor.has_unused:
            read = {x for operator in subgraph.operators for x in operator.inputs}
            read.update(subgraph.outputs)
            subgraph.operators = [
                x for x in subgraph.operators if x.code != "DEQUANTIZE" or x.outputs[0] in read
            ]


def _copy_outputs_that_are_read(subgraph: Subgraph) -> None:
    """An output lies with the GPU or with the CPU, and the other's ops read zeros from it."""
    read = {x for operator in subgraph.operators for x in operator.inputs}
    for place, y in enumerate(subgraph.outputs):
        if y not in read:
            continue
        subgraph.outputs[place] = copy = dataclasses.replace(y)
        y.name, inputs = "", [y, constant(_sizes(y), np.int32)]
        if not _can_be_reshaped_to(y.shape):
            inputs[1] = shape = Tensor((len(y.shape),), dtypes.INT32)
            subgraph.operators.append(Operator("SHAPE", [y], [shape], {"outType": shape.dtype}))
        subgraph.operators.append(Operator("RESHAPE", [*inputs], [copy], {}))


class _Editor:
    """Collects a subgraph's new operators, and answers questions about its old ones."""

    def __init__(self, subgraph: Subgraph) -> None:
        self.operators: list[Operator] = []
        self.node = subgraph.operators[0].node if subgraph.operators else None
        self.has_unused = False
        self.producers = {y: each for each in subgraph.operators for y in each.outputs}
        self.readers: defaultdict[Tensor | None, list[Operator]] = defaultdict(list)
        for operator in subgraph.operators:
            for x in operator.inputs:
                self.readers[x].append(operator)
        self.results = set(subgraph.outputs)
        self.unclean = _with_unclean_filler(subgraph)
        self._computed: dict[Tensor, Tensor] = {}

    def add(self, code: str, inputs: Sequence[Tensor], result: Tensor, **options: Option) -> Tensor:
        self.operators.append(Operator(code, [*inputs], [result], options, self.node))
        return result

    def stored(self, x: Tensor) -> Tensor | None:
        """The constant that `x` is, or is expanded from."""
        producer = self.producers.get(x)
        source = _operands(producer)[0] if producer and producer.code == "DEQUANTIZE" else x
        return source if source.data is not None else None

    def computed(self, x: Tensor) -> Tensor:
        """A constant as the result of an op, which the CPU runs once."""
        if x not in self._computed:
            shape = [constant(x.shape, np.int32)] if x.shape else []
            self._computed[x] = self.add("RESHAPE", [x, *shape], _like(x, x.shape))
            self.operators[-1].declined = "the delegate would misread this constant"
        return self._computed[x]

    def with_axes(self, x: Tensor, before: int, after: int = 0) -> Tensor:
        """With that many more axes of size 1."""
        shape = (*[1] * before, *x.shape, *[1] * after)
        if x.data is not None:
            encoding = x.encoding
            if encoding and encoding.scales.size > 1:
                encoding = encoding._replace(axis=encoding.axis + before)
            return Tensor(shape, x.dtype, x.data.reshape(shape), x.value, encoding)
        if stored := self.stored(x):
            self.has_unused = True
            return self.add("DEQUANTIZE", [self.with_axes(stored, before, after)], _like(x, shape))
        if _can_be_reshaped_to(shape):
            return self._reshape(x, _like(x, shape))
        for axis in [0] * before + [-1] * after:
            grown = _like(x, (1, *x.shape) if axis == 0 else (*x.shape, 1))
            x = self.add("EXPAND_DIMS", [x, constant(axis, np.int32)], grown)
        return x

    def finish_with_axes(
        self, operator: Operator, inputs: Sequence[Tensor], before: int, after: int = 0
    ) -> bool:
        """Runs it on those inputs, and takes the new axes off its result again."""
        (result,) = operator.outputs
        shape = (*[1] * before, *result.shape, *[1] * after)
        lifted = _like(result, shape)
        self.operators.append(dataclasses.replace(operator, inputs=[*inputs], outputs=[lifted]))
        if _can_be_reshaped_to(result.shape):
            self._reshape(lifted, result)
        else:
            axes = (*range(before), *range(len(shape) - after, len(shape)))
            self.add("SQUEEZE", [lifted], result, squeezeDims=axes)
        return True

    def cleaned(self, x: Tensor) -> Tensor:
        """Reshaped to other channels and back, which fills them up with zeros again."""
        *rest, width, channels = x.shape
        other = (*rest, 1, width) if channels == 1 else (*rest, width * channels, 1)
        if not all(map(_can_be_reshaped_to, (x.shape, other))):
            return x  # LiteRT.js does not run such a signature.
        return self._reshape(self._reshape(x, _like(x, other)), _like(x, x.shape))

    def _reshape(self, x: Tensor, result: Tensor) -> Tensor:
        sizes = [constant(_sizes(result), np.int32)] if result.shape else []
        return self.add("RESHAPE", [x, *sizes], result)

    def readers_past_views(self, x: Tensor) -> Iterator[Operator]:
        """The delegate drops a reshape that keeps its own layout."""
        for reader in self.readers[x]:
            is_view = reader.code == "RESHAPE"
            yield from self.readers_past_views(reader.outputs[0]) if is_view else [reader]


def _with_unclean_filler(subgraph: Subgraph) -> set[Tensor]:
    """The tensors that may have NaN or infinity in the places that fill up their last channels.

    Ops compute on those places too, so a division by a vector leaves 0 / 0 there.
    """

    unclean: set[Tensor] = set()
    for operator in subgraph.operators:
        code, operands, results = operator.code, _operands(operator), operator.outputs
        if code in _PRODUCTS or not operands or not results:
            continue
        if code in ("RESHAPE", "TRANSPOSE") and _channels(operands[0]) != _channels(results[0]):
            continue
        numbers = [x.data for x in operands if x.data is not None and x.data.size == 1]
        is_scaling = code == "DIV" and operands[1].data is not None and not operands[1].shape
        is_tame = (code in _TAME or is_scaling) and all(np.isfinite(x).all() for x in numbers)
        if not is_tame or unclean.intersection(operands):
            unclean.update(y for y in results if not _fills_its_channels(y))
    return unclean


def _like(x: Tensor, shape: dims.Shape) -> Tensor:
    return Tensor(shape, x.dtype, None, x.value, x.encoding)


def _sizes(x: Tensor) -> list[dims.Dim]:
    return [n if dims.is_static(n) else -1 for n in x.shape]


def _can_be_reshaped_to(shape: dims.Shape) -> bool:
    """Without computing a size."""
    return sum(not dims.is_static(n) for n in shape) <= 1


def _operands(operator: Operator) -> list[Tensor]:
    return [x for x in operator.inputs if x is not None]


def _is_real(x: Tensor) -> bool:
    """The delegate computes on quantised tensors in floats."""
    return x.dtype == dtypes.FLOAT32 or x.encoding is not None


def _channels(x: Tensor) -> dims.Dim:
    return x.shape[-1] if len(x.shape) > 1 else 1


def _fills_its_channels(x: Tensor) -> bool:
    return dims.is_static(_channels(x)) and _channels(x) % 4 == 0


def _axis(x: Tensor) -> int:
    assert x.data is not None
    return int(x.data.item())


# A fix returns True if it has written operators in place of this one. It may change it instead.
_Fix = Callable[[_Editor, Operator], bool | None]
_FIXES: defaultdict[str, list[_Fix]] = defaultdict(list)


def _fix(*codes: str) -> Callable[[_Fix], _Fix]:
    def register(function: _Fix) -> _Fix:
        for code in codes:
            _FIXES[code].append(function)
        return function

    return register


@_fix("RESHAPE")
def _reshape_to_scalar(editor: _Editor, operator: Operator) -> None:
    """An empty shape counts as computed, and no delegate takes a graph with such a shape."""
    if not operator.outputs[0].shape:
        del operator.inputs[1:]


@_fix(*_PRODUCTS, *_SUMS)
def _sum_over_filler(editor: _Editor, operator: Operator) -> None:
    """The filler of the last channels is multiplied by zero, which does not remove a NaN."""
    if operator.code in _SUMS:
        x, axes = _operands(operator)
        if axes.data is not None and len(x.shape) - 1 not in axes.data:
            return
    for place, y in enumerate(operator.inputs):
        if y and y in editor.unclean and len(y.shape) > 1 and _is_real(y) and not editor.stored(y):
            operator.inputs[place] = editor.cleaned(y)


@_fix("SUB")
def _difference_with_itself(editor: _Editor, operator: Operator) -> bool | None:
    """The test for NaN and infinity. The delegate declines it, and so would split most models."""
    (x, y), (result,) = _operands(operator), operator.outputs
    if x is not y or x.dtype != dtypes.FLOAT32 or operator.options:
        return None
    editor.add("ABS", [editor.add("MUL", [x, constant(0, x.dtype)], _like(x, x.shape))], result)
    return True


@_fix(*_BINARY)
def _computed_scalar(editor: _Editor, operator: Operator) -> None:
    """The delegate declines it beside an operand that has axes."""
    rank = len(operator.outputs[0].shape)
    for place, x in enumerate(_operands(operator)):
        if rank and not x.shape and x.data is None and x.dtype == dtypes.FLOAT32:
            operator.inputs[place] = editor.with_axes(x, rank)


@_fix("FLOOR_MOD")
def _float_remainder(editor: _Editor, operator: Operator) -> bool | None:
    """As `x - floor(x / y) * y`, it loses every digit where the quotient is large."""
    operands, shape = _operands(operator), operator.outputs[0].shape
    is_whole = all(x.shape == shape for x in operands)
    if not _is_real(operands[0]) or not (is_whole or dims.is_static(*shape)):
        return None
    whole = [
        editor.add("BROADCAST_TO", [x, constant(shape, np.int32)], _like(x, shape))
        if x.shape != shape
        else x
        for x in operands
    ]
    operator.declined, count = "the delegate's remainder is inexact", _DECLINED_RANK - len(shape)
    return editor.finish_with_axes(operator, [editor.with_axes(x, count) for x in whole], count)


@_fix(*_BINARY)
def _constant_operand(editor: _Editor, operator: Operator) -> bool | None:
    operands, shape = _operands(operator), operator.outputs[0].shape
    for place, x in enumerate(operands):
        stored = editor.stored(x)
        if stored and _is_misread(operator, stored, place):
            operator.inputs[place] = editor.computed(x)
        elif stored and _is_real(x) and 0 < len(x.shape) == len(shape) < 4 and x.shape[0] != 1:
            # With under four axes, the first is the batch of a computed tensor, but not of this.
            lifted = [editor.with_axes(y, 1) if y.shape else y for y in _operands(operator)]
            return editor.finish_with_axes(operator, lifted, 1)
    return None


def _is_misread(operator: Operator, x: Tensor, place: int) -> bool:
    assert x.data is not None
    if x.dtype == dtypes.INT32 and x.data.size == 1:  # It passes through float32.
        return int(np.float32(x.data.item())) != x.data.item()
    if x.dtype == dtypes.INT32:  # It always becomes the second operand.
        return place == 0 and operator.code not in _COMMUTATIVE
    if operator.code == "POW" and place == 0 and (x.data < 0).any():  # The sign is lost.
        return True
    # The other operand is not broadcast along the batch.
    other = _operands(operator)[1 - place].shape
    return len(x.shape) == 4 and x.shape[0] != 1 and other[:1] != x.shape[:1]


@_fix("GATHER")
def _constant_indices(editor: _Editor, operator: Operator) -> None:
    """With these the whole model fails to compile."""
    indices = _operands(operator)[1]
    if indices.data is not None and indices.data.ndim == 1 and indices.data.size > 1:
        operator.inputs[1] = editor.computed(indices)


@_fix("SOFTMAX")
def _softmax_of_vector(editor: _Editor, operator: Operator) -> bool:
    """A vector lies along the batch, and softmax runs along the channels."""
    (x,) = _operands(operator)
    return len(x.shape) == 1 and editor.finish_with_axes(operator, [editor.with_axes(x, 1)], 1)


@_fix("ARG_MAX", "ARG_MIN", "REVERSE_V2")
def _along_channels(editor: _Editor, operator: Operator) -> bool | None:
    """These also see the zeros that fill up the last four channels."""
    x, axis = _operands(operator)
    if len(x.shape) < 2 or _axis(axis) != len(x.shape) - 1:
        return None
    if _fills_its_channels(x):
        return None
    return editor.finish_with_axes(operator, [editor.with_axes(x, 0, 1), axis], 0, 1)


@_fix("CUMSUM")
def _backward_sum(editor: _Editor, operator: Operator) -> bool | None:
    """The flag is ignored."""
    if not operator.options["reverse"]:
        return None
    (x, axis), (result,) = _operands(operator), operator.outputs
    turned, summed, axes = _like(x, x.shape), _like(x, x.shape), constant([_axis(axis)], np.int32)
    step = functools.partial(Operator, node=operator.node)
    for each, fix in (
        (step("REVERSE_V2", [x, axes], [turned], {}), _along_channels),
        (step("CUMSUM", [turned, axis], [summed], {"reverse": False}), _sum_along_batch),
        (step("REVERSE_V2", [summed, axes], [result], {}), _along_channels),
    ):
        if not fix(editor, each):
            editor.operators.append(each)
    return True


@_fix("CUMSUM")
def _sum_along_batch(editor: _Editor, operator: Operator) -> bool | None:
    """The axis is counted as if the tensor had four, and a batch of 1 does not compile."""
    x, axis = _operands(operator)
    if _axis(axis) or (len(x.shape) == 4 and dims.at_least(x.shape[0], 2)):
        return None
    return editor.finish_with_axes(operator, [editor.with_axes(x, 1), constant(1, np.int32)], 1)


@_fix("DYNAMIC_UPDATE_SLICE")
def _update_along_batch(editor: _Editor, operator: Operator) -> None:
    """The first start is ignored. Further axes would keep the CPU from updating in place."""
    x, update, starts = _operands(operator)
    if len(x.shape) < 4 and update.shape[:1] != x.shape[:1] and starts.data is None:
        types: dict[str, Option] = {"inDataType": starts.dtype, "outDataType": dtypes.INT64}
        operator.inputs[2] = wide = Tensor(starts.shape, dtypes.INT64)
        editor.add("CAST", [starts], wide, **types)
        operator.declined = "the delegate would ignore its first start"


@_fix("SPLIT", "SPLIT_V")
def _parts_that_meet(editor: _Editor, operator: Operator) -> bool | None:
    """An op that is fused into a split cannot read another of its parts."""
    operands = _operands(operator)
    x, axis = operands[::-1] if operator.code == "SPLIT" else operands[::2]
    if not _is_real(x) or not _any_two_meet(editor, operator.outputs):
        return None
    starts = np.zeros(len(x.shape), np.int32)
    for part in operator.outputs:
        editor.add("SLICE", [x, constant(starts.copy()), constant(_sizes(part), np.int32)], part)
        starts[_axis(axis)] += part.shape[_axis(axis)]
    return True


def _any_two_meet(editor: _Editor, parts: Sequence[Tensor]) -> bool:
    sources: dict[Operator, Tensor] = {}
    pending = [(part, part) for part in parts]
    for x, part in pending:
        for reader in editor.readers[x]:
            if reader.code in _NEVER_FUSED or sources.get(reader) is part:
                continue
            if sources.setdefault(reader, part) is not part:
                return True
            pending += [(y, part) for y in reader.outputs]
    return False


@_fix("PAD", "PADV2")
def _padding(editor: _Editor, operator: Operator) -> bool | None:
    """It takes three or four axes, and with three it pads the wrong ones."""
    x, amounts, *value = _operands(operator)
    if len(x.shape) not in (3, 4) or amounts.data is None:
        return None
    operator.declined = _padding_fault(editor, operator)
    if not (count := (_DECLINED_RANK if operator.declined else 4) - len(x.shape)):
        return None
    amounts = constant(np.pad(amounts.data, [(count, 0), (0, 0)]))
    return editor.finish_with_axes(operator, [editor.with_axes(x, count), amounts, *value], count)


def _padding_fault(editor: _Editor, operator: Operator) -> str:
    (x, amounts, *value), (result,) = _operands(operator), operator.outputs
    assert amounts.data is not None
    if not _is_real(x):
        return "the delegate pads only floats"
    if len(x.shape) == 4 and amounts.data[0].any() and not dims.at_least(x.shape[0], 2):
        return "the delegate does not pad a batch of 1"
    if _is_padding_of_maximum(editor, operator):
        return ""
    before, after = amounts.data[-1]
    if after and (value or before % 4 == 0) and not _fills_its_channels(x):
        return "the delegate would leave its own filler after the last channel"
    readers = {reader.code for reader in editor.readers_past_views(result)}
    if readers & (_POOLS | _CONVOLUTIONS if value else _POOLS):
        return "the delegate would take it for the next op's own padding"
    number = _number(value[0]) if value else 0.0
    # It is written into the shader with six decimals.
    if not math.isfinite(number) or np.float32(f"{number:f}") != np.float32(number):
        return "the delegate cannot pad with this value"
    return ""


def _number(x: Tensor) -> float:
    """NaN unless it is a float constant."""
    return math.nan if x.data is None or x.encoding else float(x.data.item())


def _is_padding_of_maximum(editor: _Editor, operator: Operator) -> bool:
    """One that does no harm when the delegate merges it into the max pooling after it."""
    (x, amounts, *value), (result,) = _operands(operator), operator.outputs
    pool, *others = editor.readers[result] or [operator]
    if others or result in editor.results or pool.code != "MAX_POOL_2D" or not value:
        return False
    if amounts.data is None:
        return False
    window = [1, pool.options["filterHeight"], pool.options["filterWidth"], 1]
    is_merged = pool.options["padding"] == "VALID" and bool((amounts.data.max(1) < window).all())
    return is_merged and _number(value[0]) <= _POOLING_FLOOR and _is_above_floor(editor, x)


def _is_above_floor(editor: _Editor, x: Tensor) -> bool:
    if x.encoding:
        lowest = (np.iinfo(x.dtype).min - x.encoding.zero) * x.encoding.scales.max()
        return bool(lowest >= _POOLING_FLOOR)
    if x.value and range_of(x.value).low >= _POOLING_FLOOR:
        return True
    if not (producer := editor.producers.get(x)):
        return False
    operands = _operands(producer)
    if producer.code == "MUL":  # SiLU, which intervals do not bound.
        gates = (editor.producers.get(y) for y in operands)
        return any(y and y.code == "LOGISTIC" and y.inputs[0] in operands for y in gates)
    if producer.code == "PADV2":
        return _is_padding_of_maximum(editor, producer)
    is_move = producer.code in ("RESHAPE", "TRANSPOSE", "MAX_POOL_2D")
    return is_move and _is_above_floor(editor, operands[0])


@_fix("MAX_POOL_2D")
def _maximum_below_floor(editor: _Editor, operator: Operator) -> None:
    if _ACTIVATION not in operator.options and not _is_above_floor(editor, _operands(operator)[0]):
        operator.declined = f"the delegate's maximum is never below {_POOLING_FLOOR:,.0f}"


@_fix(*_CONVOLUTIONS)
def _convolution(editor: _Editor, operator: Operator) -> None:
    operands, channels = _operands(operator), operator.outputs[0].shape[-1]
    x, weights = operands[2 * (operator.code == "TRANSPOSE_CONV")], operands[1]
    stored = editor.stored(weights)
    is_constant = weights.data is not None or (stored and stored.dtype == np.float16)
    if operator.code == "CONV_2D" and x.shape[-1] != (inputs := weights.shape[-1]):
        is_fixed = is_constant and dims.is_static(x.shape[-1])
        if not is_fixed or inputs % 4 or channels * inputs // x.shape[-1] % 4:
            operator.declined = "the delegate needs constant groups of a multiple of 4 channels"
    elif operator.code != "CONV_2D" and not is_constant:
        is_plain = operator.code == "DEPTHWISE_CONV_2D" and x.shape[-1] == channels
        operator.declined = "" if is_plain else "its weights are computed at run time"


@_fix("BITCAST")
def _bitcast(editor: _Editor, operator: Operator) -> bool | None:
    """An op that is fused into it computes in the old dtype."""
    (x,) = _operands(operator)
    operator.declined, count = (
        "the delegate would keep the old dtype",
        _DECLINED_RANK - len(x.shape),
    )
    return count > 0 and editor.finish_with_axes(operator, [editor.with_axes(x, count)], count)
