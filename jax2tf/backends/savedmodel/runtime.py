"""Running a SavedModel on TensorFlow, in this process."""

from collections.abc import Callable
from pathlib import Path
from typing import Self

import numpy as np
import tensorflow as tf

from jax2tf.backends.common import timeouts
from jax2tf.backends.savedmodel import files, processing, variables
from jax2tf.backends.tensorflow import compat
from jax2tf.backends.tensorflow.context import Tensor
from jax2tf.errors import ExportError
from jax2tf.frontend.entry import Entry
from jax2tf.frontend.inputs import Feeds

_Tensors = dict[str, Tensor]


class LoadedSavedModel:
    """An export of ours, loaded again. The end of a `with` block frees its variables."""

    def __init__(self, path: Path) -> None:
        with files.quietly():
            self._root = tf.saved_model.load(str(path))
        self._state_before: list[Tensor] = []
        # Whether a call was given up, and may still be running.
        self.is_abandoned = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if not self.is_abandoned:  # Such a call may hold their locks.
            variables.release([*self._root.variables, *self._root.constants, *self._root.state])

    def run_signature(self, name: str, feeds: Feeds) -> Feeds:
        return self._call(lambda inputs: self._root.signatures[name](**inputs), feeds)

    def run_model(self, entry: Entry, feeds: Feeds) -> Feeds:
        """Run an entry's model, without its pre- and postprocessing."""
        if not processing.is_processed(entry):
            return self.run_signature(entry.name, feeds)
        self._state_before = list(map(tf.convert_to_tensor, self._root.state))
        return self._call(lambda inputs: self._root.models[entry.name](*inputs.values()), feeds)

    def restore_state(self) -> None:
        """Undo the last `run_model` of an entry with pre- or postprocessing."""
        for variable, value in zip(self._root.state, self._state_before):
            variable.assign(value)

    def gradient(self, entry: Entry, feeds: Feeds, cotangents: Feeds) -> dict[int, np.ndarray]:
        """The gradient of each trained weight, by its index."""
        trained = {str(i): self._root.variables[i] for i in entry.parameters.trained_indices()}

        def pull_back(inputs: _Tensors) -> _Tensors:
            with tf.GradientTape() as tape:
                outputs = self._root.models[entry.name](*inputs.values())
            wanted = [outputs[name] for name in cotangents]
            upstream = list(map(tf.constant, cotangents.values()))
            found = tape.gradient(wanted, trained, upstream, tf.UnconnectedGradients.ZERO)
            return {index: tf.convert_to_tensor(x) for index, x in found.items()}

        return {int(index): x for index, x in self._call(pull_back, feeds).items()}

    def _call(self, function: Callable[[_Tensors], _Tensors], feeds: Feeds) -> Feeds:
        """Call `function` on arrays, within the current time limit."""
        manager = compat.CancellationManager()

        def call() -> Feeds:
            with files.quietly():
                inputs = {name: tf.constant(x) for name, x in feeds.items()}
                outputs = manager.get_cancelable_function(function)(inputs)
                return {name: np.asarray(tensor.numpy()) for name, tensor in outputs.items()}

        try:
            return timeouts.call_with_limit(call, manager.start_cancel, timeouts.seconds_allowed())
        except tf.errors.OpError as error:
            reason = " ".join(error.message.strip().splitlines()[-3:])
            raise ExportError(f"TensorFlow could not run the export: {reason[:600]}") from error
        except BaseException:
            self.is_abandoned = True
            raise
