"""The TFLite backend: the steps from lowered graphs to a file, and running that file."""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from jax2tf import dtypes
from jax2tf.backends.common.attachments import PREFIX
from jax2tf.backends.common.interface import (
    Runtime,
    Samples,
    Settings,
    Written,
    samples_of,
)
from jax2tf.backends.common.language import CARD
from jax2tf.backends.common.quantising import INTEGER_HARDWARE
from jax2tf.backends.common.subgraph import EntryPoint, all_operators
from jax2tf.backends.tflite import aliasing, compatibility, gpu, metadata, runtime, webgpu, writer
from jax2tf.backends.tflite.emitter import LiteRtEmitter
from jax2tf.backends.tflite.flatbuffer import FlatBufferBackend
from jax2tf.backends.tflite.gpu_rewrites import FOR_GPU, GPU_RULES
from jax2tf.backends.tflite.in_place import copy_overwritten_inputs
from jax2tf.backends.tflite.options import TfliteOptions
from jax2tf.backends.tflite.origin import MIN_RUNTIME
from jax2tf.backends.tflite.passes import NEVER_EMPTY
from jax2tf.backends.tflite.policy import POLICY
from jax2tf.backends.tflite.rules import RULES
from jax2tf.backends.tflite.target import TARGET
from jax2tf.backends.tflite.versions import oldest_runtime
from jax2tf.frontend.entry import Entry
from jax2tf.frontend.random_inputs import small_sizes
from jax2tf.ir.builder import rewrite
from jax2tf.ir.graph import Graph
from jax2tf.passes.pipeline import checked_as_legal
from jax2tf.quantise.result import QuantisedGraphs


class Tflite(FlatBufferBackend):
    options: TfliteOptions
    target = TARGET
    exact = (dtypes.INTEGERS | {np.dtype("float16")}) - {np.dtype("uint64")}
    policy = POLICY

    def __init__(self, settings: Settings, options: TfliteOptions) -> None:
        super().__init__(settings, options)
        # A GPU has no branches, and hardware without floats needs each matmul quantised.
        if options.delegate or (settings.quantize and settings.quantize.integer_io):
            kernels = {op: x for op, x in self.target.kernels.items() if op != "cached_attention"}
            self.target = dataclasses.replace(self.target, kernels=kernels)

    @property
    def on_cpu(self) -> bool:
        return not self.options.delegate

    def emitter(self, name: str) -> LiteRtEmitter:
        return LiteRtEmitter(name, self.target, GPU_RULES if self.options.delegate else RULES)

    def lowered(self, entry: Entry) -> Graph:
        graph = rewrite(super().lowered(entry), NEVER_EMPTY)
        graph = rewrite(graph, FOR_GPU) if self.options.delegate else graph
        return checked_as_legal(graph, "LiteRT's own passes", self.target)

    def write_as(
        self, entries: Sequence[Entry], samples: Samples, path: Path, precision: QuantisedGraphs
    ) -> Written:
        entry_points = self.entry_points(entries, precision)
        for entry_point in entry_points if CARD in self.settings.attachments else ():
            copy_overwritten_inputs(entry_point)
        if not precision.ports:  # LiteRT.js cannot load such a file.
            webgpu.avoid_wrong_forms(entry_points)
        aliasing.copy_shared_operands(entry_points)
        about, oldest = self.settings.about, str(oldest_runtime(entry_points))
        buffers = {PREFIX + name: data for name, data in self.settings.attachments.items()}
        buffers |= {
            MIN_RUNTIME: oldest.encode(),
            **metadata.buffers(about, path.stem, entry_points),
        }
        sizes = [_initial_sizes(entry, samples) for entry in entries]
        writer.write(entry_points, sizes, path, buffers)
        metadata.append_labels(about, path)
        counts = Counter(operator.opcode for operator in all_operators(entry_points))
        return Written(
            dict(counts.most_common()),
            limits=self._limits(entry_points, path, precision),
            min_runtime=oldest,
        )

    def _limits(
        self, entry_points: Sequence[EntryPoint], path: Path, precision: QuantisedGraphs
    ) -> dict[str, list[str]]:
        on_cpu = gpu.fallbacks(entry_points) if self.options.delegate else [gpu.NOT_ASKED_FOR]
        in_browsers = compatibility.browser_limits(entry_points, path.stat().st_size)
        limits = {"LiteRT.js": in_browsers, "GPU delegate": on_cpu}
        if precision.is_integer_only:
            limits[INTEGER_HARDWARE] = compatibility.float_operators(entry_points)
        return limits

    @contextlib.contextmanager
    def runtimes(self, path: Path) -> Iterator[Mapping[str, Runtime]]:
        with runtime.LiteRt() as litert:
            yield {"LiteRT": Runtime(lambda entry, feeds: litert.run(path, entry.name, feeds))}


def _initial_sizes(entry: Entry, samples: Samples) -> dict[str, int]:
    """Sizes that the specs allow, so that the file can be allocated before it is resized."""
    if (sizes := small_sizes(entry)) is not None:
        return sizes
    return entry.sizes_of(samples_of(entry, samples)[0].feeds)
