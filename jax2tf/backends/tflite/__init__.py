"""A LiteRT flatbuffer of builtin ops, written straight from our graph."""

from jax2tf.backends.common.format import Format
from jax2tf.backends.tflite.options import TfliteOptions
from jax2tf.backends.tflite.origin import IDENTIFIER, attachments, is_export

__all__ = ["IDENTIFIER", "TFLITE"]

TFLITE = Format(
    name="tflite",
    title="TFLite model",
    backend=f"{__name__}.backend:Tflite",
    reader=f"{__name__}.reader:TfliteReader",
    runner=f"{__name__}.runner:load",
    options=TfliteOptions,
    capabilities=frozenset({"signatures", "state"}),
    quantizations=("float16", "dynamic", "int4", "int8", "int16"),
    suffix=".tflite",
    is_export=is_export,
    attachments=attachments,
    needs=(("ai_edge_litert", "the `tflite` extra: pip install ai-edge-litert"),),
)
