"""What a runtime can do with quantised values. Each backend that quantises declares its own."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True, kw_only=True)
class Policy:
    # For each precision that the format offers: the ever wider ones that a layer falls back to
    # when it breaks the error budget. float32 always comes last, and is not listed.
    fallbacks: Mapping[str, tuple[str, ...]]
    # By precision: what its slower arithmetic counts for in the search, in bits for each weight.
    slowdown: Mapping[str, float] = field(default_factory=dict)
    # The precisions whose layers quantise their input to int8 at run time, by its own range.
    dynamic: Collection[str] = ()

    # How many int4 weights share a scale, and the dtypes that have to hold that scale exactly.
    block_size: int = 32
    block_scale_dtypes: tuple[np.dtype, ...] = ()
    # The bit widths in which the file can store integers with a scale for each channel or block.
    integer_weight_bits: Collection[int] = ()

    # Whether narrow weights are expanded once, as the model loads. If not, only tables have them.
    expands_weights: bool = True

    # By integer dtype: the ops, beside layers with weights, that have kernels for it.
    integer_ops: Mapping[np.dtype, Collection[str]] = field(default_factory=dict)
    # Those of them that stay in float32 unless the hardware has no floats.
    float_if_possible: Collection[str] = ()
    # For hardware without floats: the ops that the backend can write in both int8 and int16.
    integer_only_ops: Collection[str] = ()
    # The ops that a kernel takes in after its own, so that only their result is rounded.
    fused_ops: Collection[str] = ()
