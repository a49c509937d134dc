"""Writes a SavedModel as a TFLite flatbuffer of builtin ops, and runs one on LiteRT."""

import importlib.util
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

# TensorFlow's copy of the schema, so that writing does not need LiteRT.
from tensorflow.lite.python import schema_py_generated as schema

from jax2tf.errors import (
    ExportError,
    InputError,
    MissingDependencyError,
    Obstacle,
    UnsupportedError,
)
from jax2tf.formats import worker

Feeds = Mapping[str, np.ndarray]

QUANTIZATIONS = ("float16", "dynamic", "int8")


def missing() -> str | None:
    """None if TFLite models can be run here, else how to get the runtime."""
    if importlib.util.find_spec("ai_edge_litert") is None:
        return "LiteRT (jax2tf's `tflite` extra) is not installed: run `pip install ai-edge-litert`"
    return None


def write(
    saved_model_dir: Path,
    path: Path,
    *,
    quantize: str | None = None,
    calibration: Mapping[str, Sequence[Feeds]] | None = None,
) -> dict[str, int]:
    """Converts every signature into the file `path` and returns the op counts.

    `calibration` holds typical inputs for each signature; only "int8" needs it.
    """
    if quantize is not None and quantize not in QUANTIZATIONS:
        raise InputError(
            f"TFLite models are quantized to 'float16', 'dynamic' or 'int8', not {quantize!r}"
        )
    if quantize == "int8" and not (calibration and all(calibration.values())):
        raise InputError(
            "int8 quantization measures the activations on typical inputs: give example inputs"
            " for every signature, or quantize to 'dynamic', which needs none"
        )
    arguments = saved_model_dir.absolute(), path.absolute(), quantize, calibration or {}
    return _in_worker("the TFLite converter", _convert, *arguments)


def _in_worker(program: str, function: Callable[..., Any], *args: Any) -> Any:
    try:
        return worker.call(function, *args)
    except worker.CrashError as crash:
        raise ExportError(
            f"{program} crashed ({crash}); if memory did not run out, try fixed sizes in place "
            "of free dimensions, or export a SavedModel"
        ) from None


def _convert(
    source: Path, path: Path, quantize: str | None, calibration: Mapping[str, Sequence[Feeds]]
) -> dict[str, int]:
    try:
        converter = tf.lite.TFLiteConverter.from_saved_model(str(source))
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
        # By default, infinite constants become the largest finite number.
        converter.canonicalizing_inf_as_min_max_float = False
        if quantize:
            converter.optimizations = [tf.lite.Optimize.DEFAULT]
        if quantize == "float16":
            converter.target_spec.supported_types = [tf.float16]
        if quantize == "int8":
            converter.representative_dataset = lambda: _samples(calibration)
        model = converter.convert()
    except (MemoryError, OSError):
        raise
    except Exception as error:  # The converter's errors have no common class.
        raise ExportError(f"the TFLite converter failed: {_summary(error)}") from None
    counts = _count_ops(model)
    if foreign := [op for op in counts if op.startswith(("CUSTOM", "STABLEHLO"))]:
        raise ExportError(
            f"the model needs ops that are not TFLite builtins: {', '.join(foreign)};"
            " export it as a SavedModel instead"
        )
    if obstacles := list(_empty_outputs(model)):
        raise UnsupportedError("TFLite", obstacles)
    path.write_bytes(model)
    return counts


def run(path: Path, signature: str, feeds: Feeds) -> dict[str, np.ndarray]:
    """The outputs, by name, of one signature, on LiteRT with its default delegates."""
    if reason := missing():
        raise MissingDependencyError(reason)
    return _in_worker("LiteRT", _run, path.absolute(), signature, dict(feeds))


def _run(path: Path, signature: str, feeds: Feeds) -> dict[str, np.ndarray]:
    from ai_edge_litert.interpreter import Interpreter

    try:
        runner = Interpreter(model_path=str(path)).get_signature_runner(signature)
        return runner(**{name: np.asarray(x, order="C") for name, x in feeds.items()})
    except (RuntimeError, ValueError) as error:
        raise ExportError(f"LiteRT could not run the model: {_summary(error)}") from None


def _samples(calibration: Mapping[str, Sequence[Feeds]]) -> Iterator[tuple[str, Feeds]]:
    for signature, samples in calibration.items():
        for feeds in samples:
            yield signature, {name: np.asarray(x, order="C") for name, x in feeds.items()}


def _empty_outputs(model: bytes) -> Iterator[Obstacle]:
    root = schema.Model.GetRootAs(model)
    for signature in map(root.SignatureDefs, range(root.SignatureDefsLength())):
        graph = root.Subgraphs(signature.SubgraphIndex())
        for output in map(signature.Outputs, range(signature.OutputsLength())):
            tensor = graph.Tensors(output.TensorIndex())
            if 0 in map(tensor.Shape, range(tensor.ShapeLength())):
                yield Obstacle(
                    f"the output {output.Name().decode()!r}",
                    signature.SignatureKey().decode(),
                    "LiteRT cannot return an array that is always empty; leave it out",
                )


def _count_ops(model: bytes) -> dict[str, int]:
    builtins = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
    root = schema.Model.GetRootAs(model)

    def name(operator: Any) -> str:
        code = root.OperatorCodes(operator.OpcodeIndex())
        builtin = builtins[max(code.BuiltinCode(), code.DeprecatedBuiltinCode())]
        return f"CUSTOM({code.CustomCode().decode()})" if builtin == "CUSTOM" else builtin

    graphs = [root.Subgraphs(i) for i in range(root.SubgraphsLength())]
    names = [name(graph.Operators(i)) for graph in graphs for i in range(graph.OperatorsLength())]
    return dict(Counter(names).most_common())


def _summary(error: Exception) -> str:
    """The findings of an error that can hold pages of MLIR and stack frames."""
    text = str(error)
    if ops := re.findall(r"'tf\.(\w+)' op is neither a custom op nor a flex op", text):
        return f"TFLite has no builtin for {', '.join(dict.fromkeys(ops))} on these operands"
    findings = re.findall(r"error: (?:loc\(.*\): )?(.+)", text) or text.strip().splitlines()
    return "; ".join(line[:300] for line in list(dict.fromkeys(findings))[:3]) or repr(error)
