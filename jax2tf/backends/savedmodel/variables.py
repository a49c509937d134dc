"""The variables in which a SavedModel stores weights and state."""

import contextlib
import re

import numpy as np
import tensorflow as tf

from jax2tf import dtypes
from jax2tf.backends.tensorflow.context import Tensor
from jax2tf.backends.tensorflow.targets import TENSORFLOW
from jax2tf.frontend.parameters import Parameters
from jax2tf.ir.arrays import ArrayKey


def device_variable(array: np.ndarray, name: str) -> tf.Variable:
    """A variable that GPUs can read: int32, which would stay on the host, is stored as uint32."""
    stored = array.view(np.uint32) if array.dtype == np.int32 else array
    return tf.Variable(stored, trainable=False, name=name)


def as_dtype(x: Tensor, dtype: np.dtype | tf.DType) -> Tensor:
    return x if x.dtype == dtype else tf.bitcast(x, dtype)


def read(variable: tf.Variable, dtype: np.dtype) -> Tensor:
    return as_dtype(tf.convert_to_tensor(variable), dtype)


class WeightVariables:
    """Stores weights as variables, which lie outside the graph's 2 GB. Equal ones share one."""

    def __init__(self, *, may_inline: bool = True) -> None:
        # Whether weights may stay in the graph instead. Several signatures would each hold a copy.
        self.may_inline = may_inline
        self._variables: dict[ArrayKey, tf.Variable] = {}

    @property
    def variables(self) -> list[tf.Variable]:
        return list(self._variables.values())

    def __call__(self, array: np.ndarray) -> Tensor:
        return read(self.variable(array), array.dtype)

    def variable(self, array: np.ndarray) -> tf.Variable:
        key, dtype = ArrayKey(array), array.dtype
        with tf.init_scope():  # Comparing keys reads variables, which needs eager mode too.
            if (variable := self._variables.get(key)) is None:
                variable = device_variable(array, f"weight_{len(self._variables)}")
                self._variables[key] = variable
                key.read = lambda: variable.numpy().view(dtype)  # So that the array is freed.
        return variable


def named_variables(parameters: Parameters, train: bool = True) -> list[tf.Variable]:
    """Copies of the parameters, under their names in the tree."""
    variables = []
    for name, learned, array in zip(parameters.names, parameters.learned, parameters.host_arrays()):
        legal = re.sub(r"[^A-Za-z0-9_./-]", "_", name)
        variables.append(
            tf.Variable(
                array.astype(TENSORFLOW.physical(array.dtype), copy=False),
                trainable=train and learned and dtypes.is_inexact(array.dtype),
                name=legal if legal[0].isalnum() else f"v{legal}",
            )
        )
    return variables


def release(variables: list[tf.Variable]) -> None:
    """Free the memory of variables now; TensorFlow's function caches would hold on to it.

    Only for variables that the export made or loaded: any other would be left empty.
    """
    for variable in variables:
        tf.raw_ops.DestroyResourceOp(resource=variable.handle, ignore_lookup_error=True)
        empty = tf.zeros([0], variable.dtype)
        with contextlib.suppress(tf.errors.OpError):
            tf.raw_ops.AssignVariableOp(resource=variable.handle, value=empty)
