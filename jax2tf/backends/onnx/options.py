"""The options of `export` that only an ONNX model has."""

import dataclasses

from jax2tf.backends.common.options import FormatOptions, option

# ONNX Runtime loads up to 28, its web build up to 26, and TensorRT up to 24.
DEFAULT_OPSET = 23


@dataclasses.dataclass(frozen=True, kw_only=True)
class OnnxOptions(FormatOptions):
    opset: int = option(
        DEFAULT_OPSET,
        "The version of ONNX's operator set. What an older one lacks is written in other ops.",
        choices=tuple(range(13, 29)),
    )
