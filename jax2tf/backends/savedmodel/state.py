"""State that a SavedModel holds in variables."""

import tensorflow as tf

from jax2tf.backends.savedmodel.variables import as_dtype, device_variable, read
from jax2tf.backends.tensorflow.checks import PASSED, select
from jax2tf.backends.tensorflow.context import FlatFunction, Tensor
from jax2tf.backends.tensorflow.targets import TENSORFLOW
from jax2tf.frontend.state import State


class HeldState:
    def __init__(self, state: State) -> None:
        held = state.initial if state.held else {}
        arrays = {name: x.astype(TENSORFLOW.physical(x.dtype)) for name, x in held.items()}
        self._dtypes = [x.dtype for x in arrays.values()]
        self.variables = [device_variable(x, name) for name, x in arrays.items()]

    def hold_in(self, body: FlatFunction, *, may_fail: bool = False) -> FlatFunction:
        """Wrap a body that takes and returns the state last, so that it uses the variables.

        If it `may_fail`, its failure follows the state, and stays the last result.
        """
        if not (count := len(self.variables)):
            return body

        def run(*inputs: Tensor) -> list[Tensor]:
            before = list(map(read, self.variables, self._dtypes))
            results = body(*inputs, *before)
            end = len(results) - may_fail
            # After the outputs, so that a call which fails leaves the state as it was.
            with tf.control_dependencies(results):
                for variable, old, new in zip(self.variables, before, results[end - count : end]):
                    if new is not old:
                        kept = select(tf.equal(results[-1], PASSED), new, old) if may_fail else new
                        variable.assign(as_dtype(kept, variable.dtype), read_value=False)
            return results[: end - count] + results[end:]

        return run
