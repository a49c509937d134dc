"""What TF Serving needs around a SavedModel: numbered versions, warm-up and batchable shapes."""

import errno
import importlib.util
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from jax2tf.errors import ExportError, InputError, MissingDependencyError

WARMUP_FILE = Path("assets.extra", "tf_serving_warmup_requests")
_MOST_WARMUP_REQUESTS = 1000  # The server refuses to load a version with more.


def missing() -> str | None:
    """None if warm-up requests can be written here, else how to get the protos."""
    if importlib.util.find_spec("tensorflow_serving") is None:
        return (
            "warm-up requests need jax2tf's `serving` extra, which is not installed: "
            "run `pip install tensorflow-serving-api`"
        )
    return None


def next_version(folder: Path) -> int:
    """One more than the highest version in a model folder; 1 if there is none."""
    if not folder.exists():
        return 1
    if not folder.is_dir():
        raise InputError(f"{folder} is a file; TF Serving needs a folder to keep versions in")
    if (folder / "saved_model.pb").exists():
        raise InputError(
            f"{folder} is itself a SavedModel; name the folder that holds the numbered versions"
        )
    names = os.listdir(folder)
    return 1 + max((int(name) for name in names if re.fullmatch("[0-9]+", name)), default=0)


def publish(staged_saved_model: Path, folder: Path) -> Path:
    """Renames a finished SavedModel into `folder` as its next version, and returns that."""
    version = next_version(folder)
    folder.mkdir(parents=True, exist_ok=True)
    while True:
        destination = folder / str(version)
        try:
            # A rename cannot replace a folder with files in it, so of two exporters one wins.
            staged_saved_model.rename(destination)
        except OSError as error:
            if error.errno not in (errno.EEXIST, errno.ENOTEMPTY, errno.ENOTDIR):
                raise ExportError(f"cannot add {destination}: {error.strerror}") from error
            version = max(version + 1, next_version(folder))
        else:
            return destination


def write_warmup(
    saved_model: Path, requests: Sequence[tuple[str, Mapping[str, np.ndarray]]]
) -> None:
    """Stores (signature, inputs) pairs that the server replays before it takes traffic."""
    if reason := missing():
        raise MissingDependencyError(reason)
    from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

    if len(requests) > _MOST_WARMUP_REQUESTS:
        raise InputError(
            f"TF Serving takes at most {_MOST_WARMUP_REQUESTS} warm-up requests,"
            f" not {len(requests)}; give fewer"
        )
    path = saved_model / WARMUP_FILE
    path.parent.mkdir(exist_ok=True)
    with tf.io.TFRecordWriter(str(path)) as writer:
        for signature, feeds in requests:
            log = PredictionLog()
            request = log.predict_log.request
            request.model_spec.signature_name = signature
            for name, value in feeds.items():
                request.inputs[name].CopyFrom(tf.make_tensor_proto(np.asarray(value)))
            writer.write(log.SerializeToString())


def batching_warnings(signatures: Mapping[str, Any]) -> list[str]:
    """Why a server run with --enable_batching would fail on each of these concrete functions."""
    found = []
    for signature, function in signatures.items():
        specs = tf.nest.flatten(function.structured_input_signature)
        inputs = {
            f"input {spec.name or tensor.op.name!r}": spec.shape
            for spec, tensor in zip(
                (spec for spec in specs if isinstance(spec, tf.TensorSpec)), function.inputs
            )
        }
        results = function.structured_outputs
        if not isinstance(results, Mapping):
            results = {f"output_{i}": x for i, x in enumerate(tf.nest.flatten(results))}
        outputs = {f"output {name!r}": tensor.shape for name, tensor in results.items()}

        fixed = [name for name, shape in (inputs | outputs).items() if not _has_batch(shape)]
        ragged = [name for name, shape in inputs.items() if shape.rank and None in shape[1:]]
        if fixed or not inputs:
            cause = f"no free leading dimension on {', '.join(fixed)}" if inputs else "no inputs"
            found.append(
                f"TF Serving cannot batch the signature {signature!r}: it has {cause}. Start every"
                " input and output with the same free dimension, as in 'float32[b,4]', or serve"
                " without --enable_batching."
            )
        elif ragged:
            found.append(
                f"TF Serving can batch the signature {signature!r} only if requests agree on the"
                f" free dimensions after the first of {', '.join(ragged)}. Pad them to one size in"
                " the client, or set pad_variable_length_inputs if padding cannot change the"
                " model's answer."
            )
    return found


def _has_batch(shape: tf.TensorShape) -> bool:
    return shape.rank is None or (shape.rank > 0 and shape[0] is None)
