"""Writing a SavedModel, and running it again."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Self

import numpy as np
import tensorflow as tf

from jax2tf import dtypes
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
from jax2tf.backends.savedmodel.plan import Plan
from jax2tf.backends.savedmodel.state import HeldState
from jax2tf.backends.tensorflow.context import ConcreteFunction, TensorFlowTarget
from jax2tf.backends.tensorflow.targets import XLA, plain_tensorflow
from jax2tf.errors import ExportError
from jax2tf.frontend.buckets import Buckets
from jax2tf.frontend.entry import Entry, Reset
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
        settings, options, written = self.settings, self.options, Written({})
        # Equal weights of several signatures are stored once only as variables.
        weights = files.Weights(alone=sum(not isinstance(e, Reset) for e in entries) == 1)
        variables = functions.named_variables(entries[0].parameters) if options.trainable else []
        state, models, signatures, aliased = HeldState(entries[0].state), [], {}, {}
        for entry in entries:
            settings.progress(f"Converting {entry.name}")
            plan = self._plan(entry, samples, variables, written)
            if entry is entries[0]:
                written.jit_compile = "mixed" if plan.mixed else plan.compile
            body, compiled, advice = plan.core(entry, variables, weights, state)
            written.warnings += advice if options.jit_compile is False else ()
            body = padding.in_buckets(entry, self.buckets, body)
            body = body if options.trainable else functions.without_gradient(body)
            models.append(model := functions.flat_function(entry, self.ports(entry), body))
            model.get_concrete_function()
            signatures[entry.name] = signature = processing.signature_function(entry, model)
            written.processed[entry.name] = processing.processed_sides(entry, signature)
            written.warnings += () if plan.compile else accelerators.lost_precision(entry)
            self.uses_xla |= plan.compile or plan.mixed
            aliased[entry.name] = compiled or model
        written.op_counts = files.count_ops([*signatures.values()])
        if options.jit_compile is False and any(op.startswith("Xla") for op in written.op_counts):
            raise ExportError("a rule made XLA ops in a plain graph; export with jit_compile=True")

        settings.progress("Writing the SavedModel")
        root = functions.saved_object(entries, models, [*signatures.values()], variables)
        root.constants, root.state = weights.variables, state.variables
        files.write(
            root, signatures, path, accelerators.with_aliases(options.save_options, aliased)
        )
        files.release(variables + weights.variables + state.variables)
        return written, signatures

    def _plan(
        self, entry: Entry, samples: Samples, variables: Sequence[tf.Variable], written: Written
    ) -> Plan:
        options = self.options
        if options.jit_compile != "auto":
            return Plan(self.target, options.trainable, options.jit_compile)
        if isinstance(entry, Reset):
            return Plan(plain_tensorflow())
        own = samples_of(entry, samples)
        plan, timings = tuning.fastest(
            entry, self.ports(entry), own, variables, self.settings, options.trainable
        )
        has_others = any(s.entry is not entry and not isinstance(s.entry, Reset) for s in samples)
        written.timings |= {f"{entry.name}: " * has_others + n: ms for n, ms in timings.items()}
        return plan

    @contextlib.contextmanager
    def runtimes(self, path: Path) -> Iterator[Mapping[str, Runtime]]:
        loaded = files.load(path)
        state_before: list[tf.Tensor] = []
        is_abandoned = False

        def call(function: Callable[..., Mapping[str, tf.Tensor]], feeds: Feeds) -> Feeds:
            nonlocal is_abandoned
            try:
                return files.run(function, feeds)
            except BaseException as error:
                is_abandoned |= not isinstance(error, ExportError)
                raise

        def run(entry: Entry, feeds: Feeds) -> Feeds:
            if not processing.is_processed(entry):
                return call(loaded.signatures[entry.name], feeds)
            state_before[:] = map(tf.convert_to_tensor, loaded.state)
            return call(lambda **xs: loaded.models[entry.name](*xs.values()), feeds)

        def whole_signature(entry: Entry, sample: Sample, got: Feeds) -> tuple[Feeds, Feeds]:
            """Against the user's own functions around the verified model."""
            if not processing.is_processed(entry) or (given := self.request(entry, sample)) is None:
                return {}, {}
            wanted = processing.postprocessed(entry, {n: tf.constant(x) for n, x in got.items()})
            expected = {name: x.numpy() for name, x in wanted.items()}
            for variable, value in zip(loaded.state, state_before):
                variable.assign(value)
            return call(loaded.signatures[entry.name], given), expected

        def gradient(entry: Entry, feeds: Feeds, cotangents: Feeds) -> dict[int, np.ndarray]:
            trained = {str(i): loaded.variables[i] for i in entry.parameters.trained_places()}

            def pulled_back(**inputs: tf.Tensor) -> dict[str, tf.Tensor]:
                with tf.GradientTape() as tape:
                    outputs = loaded.models[entry.name](*inputs.values())
                wanted = [outputs[name] for name in cotangents]
                upstream = list(map(tf.constant, cotangents.values()))
                found = tape.gradient(wanted, trained, upstream, tf.UnconnectedGradients.ZERO)
                return {place: tf.convert_to_tensor(x) for place, x in found.items()}

            return {int(place): x for place, x in call(pulled_back, feeds).items()}

        trainable = self.options.trainable
        try:
            with files.quietly():
                yield {"TensorFlow": Runtime(run, whole_signature, gradient if trainable else None)}
        finally:
            if not is_abandoned:  # A call that still runs may hold their locks.
                files.release([*loaded.variables, *loaded.constants, *loaded.state])

    def request(self, entry: Entry, sample: Sample) -> Feeds | None:
        """A sample as the whole signature takes it, if that is known."""
        if entry.signature.preprocess is not None:
            return sample.raw
        state = {} if entry.state.held else entry.state.initial
        return self.as_stored(entry, sample.feeds | state)
