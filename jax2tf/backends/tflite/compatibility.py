"""What keeps a model from browsers, and from hardware without floats."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from jax2tf import dims, dtypes
from jax2tf.backends.tflite.model import Operator, Signature
from jax2tf.errors import listing

_IN_BROWSERS = {dtypes.FLOAT32, dtypes.INT32, np.dtype(np.uint8)}
_WASM_HEAP = 2**31


def operators(signatures: Sequence[Signature]) -> Iterator[Operator]:
    subgraphs = {x: None for each in signatures for x in (each.subgraph, *each.subgraph.nested())}
    return (operator for subgraph in subgraphs for operator in subgraph.operators)


def by_line(found: Iterable[tuple[Operator, str]]) -> list[str]:
    """Each operator with the user's line and the reason; equal ones once, with their number."""
    counts = Counter((x.code, str(x.node.source) if x.node else "", why) for x, why in found)
    return [
        code + f" ({count} times)" * (count > 1) + f" at {source}" * bool(source) + f": {why}"
        for (code, source, why), count in counts.items()
    ]


def in_browsers(signatures: Sequence[Signature], size: int) -> list[str]:
    """Why LiteRT.js cannot load it, or cannot run it on all that its specs allow."""
    ports = [
        (f"{name} of {each.subgraph.name}", x)
        for each in signatures
        for name, x in zip(each.inputs + each.outputs, each.subgraph.inputs + each.subgraph.outputs)
    ]
    reasons = []
    if others := [f"{name} is {x.dtype}" for name, x in ports if x.dtype not in _IN_BROWSERS]:
        reasons.append(
            f"it loads only float32, int32 and uint8 inputs and outputs, and {listing(others)}; "
            "export with exact_dtypes=False, or take or return one of those and cast in the model"
        )
    if free := [name for name, x in ports if not dims.is_static(*x.shape)]:
        reasons.append(
            f"it cannot resize the dynamic dimensions of {listing(free)}; give fixed sizes"
        )
    if 2 * size > _WASM_HEAP:
        reasons.append(
            f"its heap of 2 GiB has to hold the file's {size / 1e9:.1f} GB and a packed copy of "
            "them; quantize the model"
        )
    return reasons


def float_arithmetic(signatures: Sequence[Signature]) -> list[str]:
    return by_line(
        (x, "it computes in float32")
        for x in operators(signatures)
        if x.code != "DEQUANTIZE" and any(y.dtype == dtypes.FLOAT32 for y in x.outputs)
    )
