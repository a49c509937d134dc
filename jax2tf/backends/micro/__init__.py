"""A folder for TFLite Micro: a flatbuffer of its ops, and C++ headers that load it."""

from jax2tf.backends.common import attachments
from jax2tf.backends.common.format import Format
from jax2tf.backends.micro import files
from jax2tf.backends.micro.options import MicroOptions

MICRO = Format(
    name="micro",
    title="TFLite Micro model",
    backend=f"{__name__}.backend:Micro",
    reader=f"{__name__}.reader:MicroReader",
    options=MicroOptions,
    capabilities=frozenset({"state"}),
    quantizations=("int8", "int16"),
    last_file=files.HEADER,
    is_export=files.is_export,
    attachments=attachments.read,
    added_files=files.added_files,
    needs=(
        ("ai_edge_litert", "the `micro` extra: pip install ai-edge-litert tflite-micro"),
        ("tflite_micro", "the `micro` extra, on Linux: pip install tflite-micro"),
    ),
)
