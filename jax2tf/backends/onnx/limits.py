"""Lines for `report.limits`: what other runtimes would refuse of a model, or compute otherwise."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from jax2tf import dims, dtypes
from jax2tf.backends.common.destination import size_on_disk
from jax2tf.backends.common.subgraph import EntryPoint, Operator, Subgraph, Tensor, all_operators
from jax2tf.errors import listing

TENSORRT, WEB, OPENVINO = "TensorRT", "ONNX Runtime Web", "OpenVINO"
# What each runtime's lines rest on. None of them runs in an export.
BASIS = {
    TENSORRT: "read in the list of operators of 10.15, and never run",
    WEB: "by trials of the wasm build of 1.31; this file was not run",
    OPENVINO: "by trials of 2026.5 on a CPU; this file was not run",
}
_TENSORRT_OPSET, _WEB_OPSET = 24, 26
_WASM_MEMORY = 2**32

# From docs/operators.md of onnx/onnx-tensorrt. A model with float64 is built, but in float32.
_FLOATS = dtypes.FLOATS | dtypes.HALVES
_NUMBERS = _FLOATS | {dtypes.INT32, dtypes.INT64}
_ALL = _NUMBERS | dtypes.BOOLS
_UINT8 = np.dtype(np.uint8)
_ROWS = {
    """Acos Acosh Asin Asinh Atan Atanh Attention AveragePool BatchNormalization Ceil Clip Conv
    ConvTranspose Cos Cosh CumSum Einsum Elu Erf Exp Floor Gemm GlobalAveragePool GlobalMaxPool
    GroupNormalization GRU HardSigmoid HardSwish InstanceNormalization IsInf LayerNormalization
    LeakyRelu Log LogSoftmax LSTM MatMul MaxPool PRelu Reciprocal Resize RMSNormalization Round
    Scan Sigmoid Sin Sinh Softmax Softplus Sqrt Tan Tanh""": _FLOATS,
    """Abs Add ArgMax ArgMin DepthToSpace Div Equal Gelu Greater GreaterOrEqual IsNaN Less
    LessOrEqual Max Min Mod Mul Neg Pad Pow Range ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum Relu ScatterElements ScatterND Sign SpaceToDepth Sub Sum TopK""": _NUMBERS,
    """Cast Concat ConstantOfShape Expand Flatten Gather GatherElements GatherND Identity If Loop
    Reshape Shape Slice Split Squeeze Tile Transpose Trilu Unsqueeze Where""": _ALL,
    "And Not Or Xor": dtypes.BOOLS,
}
_KERNELS = {opcode: kinds for opcodes, kinds in _ROWS.items() for opcode in opcodes.split()}
_TOP_K_LIMIT = 3840


def by_runtime(entry_points: Sequence[EntryPoint], opset: int, path: Path) -> dict[str, list[str]]:
    """The reasons why the export written at `path` does not run, by the name of a runtime."""
    on_web = [*_opset_limit(opset, _WEB_OPSET)]
    if 2 * (size := size_on_disk(path.parent)) > _WASM_MEMORY:
        on_web.append(
            f"its memory of 4 GiB has to hold the export's {size / 1e9:.1f} GB and the kernels' "
            "packed copies of them; quantize the model"
        )
    ports = {
        x: name
        for main, inputs, outputs in entry_points
        for name, x in zip(inputs + outputs, main.inputs + main.outputs)
    }
    on_tensorrt = [*_opset_limit(opset, _TENSORRT_OPSET)]
    lacking = (f"{n} is {x.dtype}" for x, n in ports.items() if x.dtype not in _ALL | {_UINT8})
    if others := listing(dict.fromkeys(lacking)):
        on_tensorrt.append(f"it lacks the dtype of some inputs or outputs: {others}")
    on_tensorrt += _by_source(entry_points, lambda x: _lacks_kernel(x, ports) or _lacks_form(x))
    on_openvino = _by_source(entry_points, _wrong_on_openvino)
    # Too little of OpenVINO has been tried to say that it has no obstacle.
    return {TENSORRT: on_tensorrt, WEB: on_web} | ({OPENVINO: on_openvino} if on_openvino else {})


def _opset_limit(opset: int, newest: int) -> Iterator[str]:
    if opset > newest:
        yield f"it does not load opset {opset}; export with opset={newest} or lower"


def _by_source(
    entry_points: Sequence[EntryPoint], why_refused: Callable[[Operator], str | None]
) -> list[str]:
    """A line for each line of the user's source and reason, with the operators concerned."""
    opcodes = defaultdict[tuple[str, str], set[str]](set)
    for operator in all_operators(entry_points):
        if reason := why_refused(operator):
            where = f" at {operator.node.source}" if operator.node else ""
            opcodes[where, reason].add(operator.opcode)
    return [f"{listing(sorted(x))}{where}: {reason}" for (where, reason), x in opcodes.items()]


def _wrong_on_openvino(operator: Operator) -> str | None:
    if operator.opcode == "BitShift" and operator.attributes["direction"] == "RIGHT":
        return "it gives wrong bits above 2^24, so jax.random's numbers are not JAX's"
    if any(x.dtype == np.float64 for x in operator.outputs):
        return "it computes float64 in float32"
    return None


def _lacks_kernel(operator: Operator, ports: dict[Tensor, str]) -> str | None:
    """Why TensorRT has no kernel for this operator and its dtypes; None if it has."""
    opcode, operands, results = operator.opcode, operator.operands, operator.outputs
    if opcode in ("QuantizeLinear", "DequantizeLinear"):
        stored = results[0] if opcode == "QuantizeLinear" else operands[0]
        is_shifted = any(x.data is None or x.data.any() for x in operands[2:])
        if is_shifted or stored.dtype.name not in ("int8", "int4"):
            return "it takes only int8 and int4 with a zero point of 0; try quantize='float16'"
        return None
    if opcode not in _KERNELS:
        return "it has no such operator"
    # The tensors whose dtype the list is about. It has uint8 only for casts of inputs and outputs.
    data = results if opcode in ("Where", "If", "Loop", "Scan", "ConstantOfShape") else operands[:1]
    if opcode == "Cast":
        data = [x for x in operands + results if x.dtype != _UINT8 or x not in ports]
    if lacking := sorted({x.dtype.name for x in data if x.dtype not in _KERNELS[opcode]}):
        return f"it has no kernel for {listing(lacking)}"
    if any(x.dtype == np.float64 for x in data):
        return "it computes float64 in float32"
    return None


def _lacks_form(operator: Operator) -> str | None:
    """Why TensorRT's kernel does not take these attributes or shapes; None if it does."""
    opcode, operands, attributes = operator.opcode, operator.operands, operator.attributes
    if opcode == "ScatterND" and attributes.get("reduction", "none") != "none":
        return "it has no reduction"
    if opcode.endswith("Pool") and isinstance(rates := attributes.get("dilations"), tuple):
        return "it has no dilated windows" if max(rates) > 1 else None
    if opcode == "TopK":
        count = operator.outputs[0].shape[-1]
        if not dims.is_static(count) or count >= _TOP_K_LIMIT:
            return f"it sorts fewer than {_TOP_K_LIMIT} elements, and here are {count}"
    if opcode == "Attention" and any(len(x.shape) != 4 for x in operands[:4]):
        return "it needs operands of rank 4; export with opset=22"
    if opcode == "Loop" and isinstance(body := attributes["body"], Subgraph):
        stacked = operator.outputs[len(body.inputs) - 2 :]
        if not dims.is_static(*(x.shape[0] for x in stacked)):
            return "it stacks results only for a fixed number of steps; give that dimension a size"
    return None
