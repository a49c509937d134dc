"""An ONNX model of the standard domain's operators, or a folder with one for each signature."""

from jax2tf.backends.common.format import Format
from jax2tf.backends.onnx import origin
from jax2tf.backends.onnx.options import OnnxOptions

_INSTALL = "the `onnx` extra: pip install onnx onnx-ir onnxruntime"

ONNX = Format(
    name="onnx",
    title="model in ONNX",
    backend=f"{__name__}.backend:Onnx",
    reader=f"{__name__}.reader:OnnxReader",
    runner=f"{__name__}.runner:load",
    options=OnnxOptions,
    capabilities=frozenset({"signatures"}),
    state_is_explicit=True,
    quantizations=("float16", "dynamic", "int4", "int8"),
    suffix=origin.SUFFIX,
    sidecars=origin.sidecars,
    last_file=origin.SHARED_WEIGHTS,
    added_files=origin.added_files,
    is_export=origin.is_export,
    attachments=origin.attachments,
    needs=tuple((module, _INSTALL) for module in ("onnx", "onnx_ir", "onnxruntime")),
)
