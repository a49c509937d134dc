"""The options of `export` that only a SavedModel has."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Literal

from jax2tf.backends.common.options import FormatOptions, ItemFlag, option


def _as_list(sizes: object) -> object:
    return sizes if isinstance(sizes, tuple | list) else [sizes]


@dataclasses.dataclass(frozen=True, kw_only=True)
class SavedModelOptions(FormatOptions):
    jit_compile: bool | Literal["auto"] = option(
        False,
        'Compile the graph with XLA, for TPUs and GPUs. "auto" times the candidates on this '
        "machine and keeps the fastest.",
        choices=(True, False, "auto"),
    )
    trainable: bool = option(False, "Keep the weights as named variables, with JAX's gradient.")
    buckets: Mapping[str, Sequence[int]] | None = option(
        None,
        "By dynamic dimension, the list of sizes to which inputs are padded.",
        item_flag=ItemFlag("bucket", "NAME=SIZES", "b=1,8,32", _as_list),
    )
    pad_values: Mapping[str, float] | None = option(
        None,
        "By input, the number that it is padded with. A batch needs none.",
        item_flag=ItemFlag("pad-value", "NAME=VALUE", "mask=0"),
    )
    save_options: object = option(None, "TensorFlow's `SaveOptions`.")
