"""What TF Serving needs around a SavedModel: warm-up, and what the report says of the server."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf

from jax2tf.backends.common import timeouts
from jax2tf.backends.common.interface import Sample, Samples, Written, samples_of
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
# Calls a signature. None if the call fails; verification says why it does.
_TrialRun = Callable[[str, Feeds], Feeds | None]


class Serving(SavedModel):
    def _save(
        self, entries: Sequence[Entry], samples: Samples, path: Path
    ) -> tuple[Written, dict[str, ConcreteFunction]]:
        written, signatures = super()._save(entries, samples, path)
        requests = [r for entry in entries for r in self._bucket_requests(entry, samples, written)]
        given = [(s.entry.name, self.request(s.entry, s)) for s in samples]
        known = [(name, feeds) for name, feeds in given if feeds is not None]
        known = known[: max(_MOST_WARMUP_REQUESTS - len(entries) - len(requests), 0)]
        with _trial_runs(path) as run:
            if not entries[0].state.held:
                known = _batchable_warmup(entries, signatures, requests, known, run, written)
            if self.settings.keeps_examples:
                requests += known
            else:
                requests = self._without_examples(requests, known, samples, run)
        if entries[0].state.held:
            # The first client has to find the initial state.
            requests += [(RESET_SIGNATURE, {})] * bool(requests)
            written.warnings.append(_SHARED_STATE)
        if requests:
            write_warmup(path, requests)
        warmed = {name for name, _ in requests}
        written.warnings += [
            *(
                f"{entry.name} has no warm-up request; give it example inputs, and set "
                "test_cases=True to let the export hold them"
                for entry in entries
                if entry.name not in warmed
            ),
            *_rest_warnings(signatures),
            *[_NEEDS_XLA] * self.uses_xla,
        ]
        return written, signatures

    def _without_examples(
        self, of_buckets: list[Request], others: list[Request], samples: Samples, run: _TrialRun
    ) -> list[Request]:
        """Requests of the same shapes that hold none of the user's values, where those run."""
        private = {x.entry.name for x in samples if x.feeds and not _is_made_up(x)}
        made_up = {x.entry.name: self.request(x.entry, x) for x in samples if _is_made_up(x)}
        kept = [request for request in of_buckets if made_up.get(request[0])]
        kept += [request for request in others if request[0] not in private]
        pending = [x for x in of_buckets if not made_up.get(x[0])] + others
        by_shape = {(n, str([x.shape for x in feeds.values()])): feeds for n, feeds in pending}
        for (name, _), feeds in by_shape.items():
            values = made_up.get(name) or {n: _blank(x) for n, x in feeds.items()}
            stand_in = {n: np.resize(values[n], x.shape) for n, x in feeds.items()}
            if name in private and run(name, stand_in) is not None:
                kept.append((name, stand_in))
        return kept

    def _bucket_requests(self, entry: Entry, samples: Samples, written: Written) -> list[Request]:
        """Warm-up for each combination of buckets: a sample, repeated or cut to its sizes."""
        own = sorted(samples_of(entry, samples), key=lambda sample: not _is_made_up(sample))
        known = (self.request(entry, sample) for sample in own)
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


def _is_made_up(sample: Sample) -> bool:
    return sample.label.startswith("random")


def _blank(x: np.ndarray) -> np.ndarray:
    return np.array(b"" if x.dtype == object else 0, x.dtype)


@contextlib.contextmanager
def _trial_runs(path: Path) -> Iterator[_TrialRun]:
    with contextlib.ExitStack() as stack:
        load = functools.cache(lambda: stack.enter_context(LoadedSavedModel(path)))

        def run(name: str, feeds: Feeds) -> Feeds | None:
            try:
                with timeouts.limited(_TIME_LIMIT):
                    return None if load().is_abandoned else load().run_signature(name, feeds)
            except (ExportError, timeouts.OutOfTime):
                return None

        yield run


def _batchable_warmup(
    entries: Sequence[Entry],
    signatures: Mapping[str, ConcreteFunction],
    of_buckets: Sequence[Request],
    of_samples: Sequence[Request],
    try_to_run: _TrialRun,
    written: Written,
) -> list[Request]:
    """The samples' warm-up as a server with batching accepts it, if it can be batched."""
    requests = []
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
