"""A file for Google's LiteRT-LM engine: a language model's .tflite, tokenizer and chat template."""

from jax2tf.backends.common.format import Format
from jax2tf.backends.litertlm import container
from jax2tf.backends.tflite.options import TfliteOptions

_INSTALL = "the `litertlm` extra: pip install ai-edge-litert litert-lm-api litert-lm-builder"

LITERTLM = Format(
    name="litertlm",
    title="LiteRT-LM model",
    backend=f"{__name__}.backend:LiteRtLm",
    reader=f"{__name__}.reader:LiteRtLmReader",
    runner=f"{__name__}.runner:load",
    only_language_models=True,
    options=TfliteOptions,
    capabilities=frozenset({"signatures"}),
    quantizations=("float16", "dynamic", "int4"),
    suffix=".litertlm",
    is_export=container.is_export,
    attachments=container.attachments,
    needs=tuple((x, _INSTALL) for x in ("ai_edge_litert", "litert_lm", "litert_lm_builder")),
)
