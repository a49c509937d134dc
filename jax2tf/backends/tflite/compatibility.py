"""Lines for `report.limits`: what keeps a model from browsers, and from hardware without floats."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from jax2tf import dims, dtypes
from jax2tf.backends.common.subgraph import EntryPoint, Operator, all_operators
from jax2tf.errors import listing

_BROWSER_DTYPES = {dtypes.FLOAT32, dtypes.INT32, np.dtype(np.uint8)}
_WASM_HEAP = 2**31


def describe_operators(reasons: Iterable[tuple[Operator, str]]) -> list[str]:
    """A line per operator with the user's source line and the reason. Equal lines are counted."""
    counts = Counter((x.opcode, str(x.node.source) if x.node else "", why) for x, why in reasons)
    return [
        opcode + f" ({count} times)" * (count > 1) + f" at {source}" * bool(source) + f": {why}"
        for (opcode, source, why), count in counts.items()
    ]


def browser_limits(entry_points: Sequence[EntryPoint], file_size: int) -> list[str]:
    """Why LiteRT.js cannot load the model, or cannot run it on all that its specs allow."""
    ports = [
        (f"{name} of {subgraph.name}", x)
        for subgraph, inputs, outputs in entry_points
        for name, x in zip(inputs + outputs, subgraph.inputs + subgraph.outputs)
    ]
    reasons = []
    if others := [f"{name} is {x.dtype}" for name, x in ports if x.dtype not in _BROWSER_DTYPES]:
        reasons.append(
            f"it loads only float32, int32 and uint8 inputs and outputs, and {listing(others)}; "
            "export with exact_dtypes=False, or take or return one of those and cast in the model"
        )
    if dynamic := [name for name, x in ports if not dims.is_static(*x.shape)]:
        reasons.append(
            f"it cannot resize the dynamic dimensions of {listing(dynamic)}; give fixed sizes"
        )
    if 2 * file_size > _WASM_HEAP:
        reasons.append(
            f"its heap of 2 GiB has to hold the file's {file_size / 1e9:.1f} GB and a packed copy "
            "of them; quantize the model"
        )
    return reasons


def float_operators(entry_points: Sequence[EntryPoint]) -> list[str]:
    """The operators that hardware without floats cannot run, without the conversions for them."""
    found = [
        x
        for x in all_operators(entry_points)
        if any(y.dtype == dtypes.FLOAT32 for y in (*x.operands, *x.outputs))
    ]
    own = [x for x in found if x.opcode not in ("QUANTIZE", "DEQUANTIZE")]
    return describe_operators((x, "it computes in float32") for x in own or found)
