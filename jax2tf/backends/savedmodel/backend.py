"""Writing a SavedModel, and running it again."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Self

import numpy as np
import tensorflow as tf

from jax2tf import dtypes
from jax2tf.backends.common import attachments
from jax2tf.backends.common.interface import (
    Backend,
    Runtime,
    Sample,
    Samples,
    Settings,
    Written,
    samples_of,
)
from jax2tf.backends.savedmodel import accelerators, files, functions, padding, processing, tuning
from jax2tf.backends.savedmodel.options import SavedModelOptions
from jax2tf.backends.savedmodel.origin import EXTRA
from jax2tf.backends.savedmodel.runtime import LoadedSavedModel
from jax2tf.backends.savedmodel.saved_object import saved_object
from jax2tf.backends.savedmodel.state import HeldState
from jax2tf.backends.savedmodel.strategy import CompileStrategy
from jax2tf.backends.savedmodel.variables import WeightVariables, named_variables, release
from jax2tf.backends.tensorflow.context import ConcreteFunction, TensorFlowTarget
from jax2tf.backends.tensorflow.targets import XLA, plain_tensorflow
from jax2tf.errors import ExportError
from jax2tf.frontend.buckets import Buckets
from jax2tf.frontend.entry import Entry, ResetEntry
from jax2tf.frontend.inputs import Feeds


class SavedModel(Backend):
    options: SavedModelOptions
    target: TensorFlowTarget
    exact = dtypes.STANDARD

    def __init__(self, settings: Settings, options: SavedModelOptions) -> None:
        self.target = XLA if options.jit_compile else plain_tensorflow()
        super().__init__(settings, options)
        accelerators.check_save_options(options.save_options)
        self.buckets = Buckets(options.buckets, options.pad_values)
        self.is_compiled = options.jit_compile is True
        self.uses_xla = False

    def for_diagnosis(self) -> Self:
        untuned = dataclasses.replace(self.options, jit_compile=self.is_compiled)
        return type(self)(super().for_diagnosis().settings, untuned)

    def prepared(self, entry: Entry, example: object) -> tuple[Feeds | None, object]:
        return processing.prepared(entry, example)

    def write(self, entries: Sequence[Entry], samples: Samples, path: Path) -> Written:
        with files.quietly():
            return self._save(entries, samples, path)[0]

    def _save(
        self, entries: Sequence[Entry], samples: Samples, path: Path
    ) -> tuple[Written, dict[str, ConcreteFunction]]:
        """Write the SavedModel, and return its signatures too."""
        settings, options, written = self.settings, self.options, Written({})
        weights = WeightVariables(
            may_inline=sum(not isinstance(e, ResetEntry) for e in entries) == 1
        )
        variables = named_variables(entries[0].parameters) if options.trainable else []
        state, models, signatures, aliased = HeldState(entries[0].state), [], {}, {}
        for entry in entries:
            settings.progress(f"Converting {entry.name}")
            strategy = self._choose_strategy(entry, samples, variables, written)
            if entry is entries[0]:
                written.jit_compile = "mixed" if strategy.mixed else strategy.compile
            body, compiled, advice = strategy.convert(entry, variables, weights, state)
            written.warnings += advice if options.jit_compile is False else ()
            body = padding.in_buckets(entry, self.buckets, body)
            body = body if options.trainable else functions.without_gradient(body)
            models.append(model := functions.flat_function(entry, self.ports(entry), body))
            model.get_concrete_function()
            signatures[entry.name] = signature = processing.signature_function(entry, model)
            written.processed[entry.name] = processing.processed_sides(entry, signature)
            written.warnings += () if strategy.compile else accelerators.lost_precision(entry)
            self.uses_xla |= strategy.compile or strategy.mixed
            aliased[entry.name] = compiled or model
        written.op_counts = files.count_ops([*signatures.values()])
        if options.jit_compile is False and any(op.startswith("Xla") for op in written.op_counts):
            raise ExportError("a rule made XLA ops in a plain graph; export with jit_compile=True")

        settings.progress("Writing the SavedModel")
        root = saved_object(entries, models, [*signatures.values()], variables)
        root.constants, root.state = weights.variables, state.variables
        save_options = accelerators.with_aliases(options.save_options, aliased)
        files.write(root, signatures, path, save_options)
        attachments.write(path / EXTRA, {**settings.attachments, **settings.about.as_attachments()})
        release(variables + weights.variables + state.variables)
        return written, signatures

    def _choose_strategy(
        self, entry: Entry, samples: Samples, variables: Sequence[tf.Variable], written: Written
    ) -> CompileStrategy:
        """The strategy that the options name. For "auto", the timings are added to `written`."""
        options = self.options
        if options.jit_compile != "auto":
            return CompileStrategy(self.target, options.trainable, options.jit_compile)
        if isinstance(entry, ResetEntry):
            return CompileStrategy(plain_tensorflow())
        own = samples_of(entry, samples)
        strategy, timings = tuning.fastest(
            entry, self.ports(entry), own, variables, self.settings, options.trainable
        )
        has_others = any(
            s.entry is not entry and not isinstance(s.entry, ResetEntry) for s in samples
        )
        written.timings |= {f"{entry.name}: " * has_others + n: ms for n, ms in timings.items()}
        return strategy

    @contextlib.contextmanager
    def runtimes(self, path: Path) -> Iterator[Mapping[str, Runtime]]:
        def whole_signature(entry: Entry, sample: Sample, got: Feeds) -> tuple[Feeds, Feeds]:
            """The signature's outputs, and the user's postprocessing of the model's outputs."""
            if not processing.is_processed(entry) or (given := self.request(entry, sample)) is None:
                return {}, {}
            loaded.restore_state()
            return loaded.run_signature(entry.name, given), _postprocessed(entry, got)

        with LoadedSavedModel(path) as loaded, files.quietly():
            gradient = loaded.gradient if self.options.trainable else None
            yield {"TensorFlow": Runtime(loaded.run_model, whole_signature, gradient)}

    def as_served(self, sample: Sample) -> tuple[Feeds, Feeds] | None:
        entry = sample.entry
        inputs = sample.feeds if entry.signature.preprocess is None else sample.raw
        return None if inputs is None else (inputs, _postprocessed(entry, sample.expected))

    def request(self, entry: Entry, sample: Sample) -> Feeds | None:
        """A sample as the whole signature takes it, if that is known."""
        if entry.signature.preprocess is not None:
            return sample.raw
        state = {} if entry.state.held else entry.state.initial
        return self.as_stored(entry, sample.feeds | state)


def _postprocessed(entry: Entry, outputs: Feeds) -> Feeds:
    if entry.signature.postprocess is None:
        return outputs
    results = processing.postprocessed(entry, {n: tf.constant(y) for n, y in outputs.items()})
    return {name: np.asarray(y.numpy(), y.dtype.as_numpy_dtype) for name, y in results.items()}
