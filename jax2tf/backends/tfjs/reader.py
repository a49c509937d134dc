"""An existing TF.js graph model: what it holds, running it, and the lines that load it."""

import contextlib
import functools
import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np

from jax2tf.backends.common import source_text as text
from jax2tf.backends.common.about import About
from jax2tf.backends.common.protocol import Arrays
from jax2tf.backends.common.reader import (
    Contents,
    Port,
    Reader,
    Run,
    SignaturePorts,
    Snippet,
    Usage,
)
from jax2tf.backends.tfjs.runtime import TfjsRuntime

_NOT_COUNTED = {"Const", "Identity", "Placeholder"}
_DTYPES = {"DT_FLOAT": "float32", "DT_HALF": "float32", "DT_INT64": "int32"}
# The wasm backend holds weights twice in a heap of 2^32 bytes, and does not notice when it is full.
MOST_WEIGHT_BYTES_ON_WASM = 2 * 10**9


class TfjsReader(Reader):
    runtime = "TF.js"

    def contents(self) -> Contents:
        model = json.loads((self.path / "model.json").read_bytes())
        graph, fields = model["modelTopology"], model.get("userDefinedMetadata", {})
        bodies = (x.get("nodeDef", ()) for x in graph.get("library", {}).get("function", ()))
        ops = (node["op"] for nodes in (graph["node"], *bodies) for node in nodes)
        signature = model.get("signature") or fields.get("signature", {})
        sides: list[dict[str, Port]] = [{}, {}]
        for ports, side in zip(sides, ("inputs", "outputs")):
            for name, x in signature.get(side, {}).items():
                sizes = [int(n.get("size", 0)) for n in x.get("tensorShape", {}).get("dim", ())]
                kind = str(x.get("dtype", "DT_FLOAT"))
                dtype = _DTYPES.get(kind, kind.removeprefix("DT_").lower())
                ports[name] = Port(dtype, tuple("?" if n < 0 else n for n in sizes))
        weights = Counter[str]()
        for x in (x for group in model["weightsManifest"] for x in group["weights"]):
            if (dtype := x.get("quantization", x)["dtype"]) != "string":
                weights[dtype] += math.prod(x["shape"]) * np.dtype(dtype).itemsize
        return Contents(
            {"serving_default": SignaturePorts(*sides)},
            Counter(op for op in ops if op not in _NOT_COUNTED),
            weights,
            About.from_dict(fields),
            "TF.js 4.22, the oldest that is tested" if model.get("convertedBy") == "jax2tf" else "",
        )

    @contextlib.contextmanager
    def runtimes(self) -> Iterator[Mapping[str, Run]]:
        def run(backend: str, signature: str, feeds: Arrays) -> Arrays:
            return node.run(self.path, feeds, backend)

        stored = self.contents().weight_bytes.items()
        expanded = sum(size * 4 // np.dtype(dtype).itemsize for dtype, size in stored)
        with TfjsRuntime() as node:
            backends = ["cpu"] if expanded > MOST_WEIGHT_BYTES_ON_WASM else node.backends
            yield {f"TF.js ({name})": functools.partial(run, name) for name in backends}

    def snippets(self, usage: Usage) -> Iterator[Snippet]:
        if usage.dtypes <= text.JAVASCRIPT_ARRAYS.keys():
            tensor, call = "tf.tensor({data}, {shape}, {dtype})", "await model.predictAsync(inputs)"
            url = text.url(f"{usage.path.name}/model.json")
            lines = [
                'import * as tf from "@tensorflow/tfjs";',
                f"const model = await tf.loadGraphModel({url});",
                *text.javascript_call(usage, tensor, call, ".data()"),
            ]
            yield Snippet("JavaScript", "TF.js", lines, tested=True)
