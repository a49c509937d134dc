"""What TF Serving needs around a SavedModel: warm-up, and what the report says of the server."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf

from jax2tf.backends.common import timeouts
from jax2tf.backends.common.interface import Samples, Written, samples_of
from jax2tf.backends.savedmodel import batching
from jax2tf.backends.savedmodel.backend import SavedModel
from jax2tf.backends.savedmodel.origin import WARMUP_FILE
from jax2tf.backends.savedmodel.runtime import LoadedSavedModel
from jax2tf.backends.tensorflow.context import ConcreteFunction
from jax2tf.errors import ExportError, InputError, listing
from jax2tf.frontend.entry import Entry
from jax2tf.frontend.inputs import Feeds
from jax2tf.frontend.state import RESET_SIGNATURE

_MOST_WARMUP_REQUESTS = 1000  # The server refuses to load a version with more.
_TIME_LIMIT = timeouts.TimeLimit(120)
_NOT_IN_JSON = {tf.float16, tf.bfloat16, tf.complex64, tf.complex128, tf.uint16}
Request = tuple[str, Feeds]


class Serving(SavedModel):
    def _save(
        self, entries: Sequence[Entry], samples: Samples, path: Path
    ) -> tuple[Written, dict[str, ConcreteFunction]]:
        written, signatures = super()._save(entries, samples, path)
        requests = [r for entry in entries for r in self._bucket_requests(entry, samples, written)]
        given = [(s.entry.name, self.request(s.entry, s)) for s in samples]
        known = [(name, feeds) for name, feeds in given if feeds is not None]
        known = known[: max(_MOST_WARMUP_REQUESTS - len(entries) - len(requests), 0)]
        if entries[0].state.held:
            requests += known
            # The first client has to find the initial state.
            requests += [(RESET_SIGNATURE, {})] * bool(requests)
            written.warnings.append(_SHARED_STATE)
        else:
            requests = _batchable_warmup(entries, signatures, requests, known, path, written)
        if requests:
            write_warmup(path, requests)
        warmed = {name for name, _ in requests}
        written.warnings += [
            *(
                f"{entry.name} has no warm-up request; give it example inputs"
                for entry in entries
                if entry.signature.preprocess is not None and entry.name not in warmed
            ),
            *_rest_warnings(signatures),
            *[_NEEDS_XLA] * self.uses_xla,
        ]
        return written, signatures

    def _bucket_requests(self, entry: Entry, samples: Samples, written: Written) -> list[Request]:
        """Warm-up for each combination of buckets: a sample, repeated or cut to its sizes."""
        known = (self.request(entry, sample) for sample in samples_of(entry, samples))
        feeds = next((feeds for feeds in known if feeds is not None), None)
        if feeds is None or not (listed := self.buckets.of(entry)):
            return []
        axes = {name: list(map(str, shape)) for name, (shape, _) in entry.inputs.items()}
        if entry.signature.preprocess is not None:
            batch = next(iter(axes.values()))[:1]
            axes = {name: batch[: x.ndim] for name, x in feeds.items()}
            if hidden := [name for name in listed if name not in batch]:
                written.warnings.append(
                    f"preprocess decides {' and '.join(hidden)} in {entry.name}, so only those "
                    "buckets are warmed up that examples reach; give an example for each"
                )
        return [
            (entry.name, {name: _resized(x, axes[name], sizes) for name, x in feeds.items()})
            for sizes in self.buckets.combinations(entry)
        ]


_NEEDS_XLA = (
    "this version needs XLA, which the model server leaves off: start it with "
    "--xla_cpu_compilation_enabled=true, or on a GPU with --xla_gpu_compilation_enabled=true"
)
_SHARED_STATE = (
    "all clients of a server share this version's state, and it cannot be batched: serve it "
    "without --enable_batching to one client, or export with explicit_state=True"
)


def _batchable_warmup(
    entries: Sequence[Entry],
    signatures: Mapping[str, ConcreteFunction],
    of_buckets: Sequence[Request],
    of_samples: Sequence[Request],
    path: Path,
    written: Written,
) -> list[Request]:
    """Warm-up that a server with batching accepts, for each signature that can be batched."""
    requests = list(of_buckets)
    with contextlib.ExitStack() as stack:
        load = functools.cache(lambda: stack.enter_context(LoadedSavedModel(path)))

        def try_to_run(name: str, feeds: Feeds) -> Feeds | None:
            """None if the call fails. Verification says why it does."""
            try:
                with timeouts.limited(_TIME_LIMIT):
                    return None if load().is_abandoned else load().run_signature(name, feeds)
            except (ExportError, timeouts.OutOfTime):
                return None

        for entry in entries:
            own = [feeds for name, feeds in of_samples if name == entry.name]
            bucketed = [feeds for name, feeds in of_buckets if name == entry.name]
            run = functools.partial(try_to_run, entry.name)
            own, warnings = batching.warm_up(entry, signatures[entry.name], own, bucketed, run)
            written.warnings += warnings
            requests += [(entry.name, feeds) for feeds in own]
    return requests


def _resized(x: np.ndarray, axes: Sequence[str], sizes: Mapping[str, int]) -> np.ndarray:
    for axis, name in enumerate(axes):
        if name in sizes:
            x = x.take(np.arange(sizes[name]), axis, mode="wrap")
    return x


def _rest_warnings(signatures: Mapping[str, ConcreteFunction]) -> Iterator[str]:
    for signature, function in signatures.items():
        ports = [
            *function.structured_input_signature[1].items(),
            *function.structured_outputs.items(),
        ]
        if found := [f"{name} ({x.dtype.name})" for name, x in ports if x.dtype in _NOT_IN_JSON]:
            yield (
                f"TF Serving's REST API cannot carry {listing(found)} of the signature "
                f"{signature!r}; use gRPC, or cast to float32 or int32 in the model"
            )


def write_warmup(saved_model: Path, requests: Sequence[Request]) -> None:
    """Store (signature, inputs) pairs that the server replays before it takes traffic."""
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
