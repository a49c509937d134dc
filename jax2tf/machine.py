"""Which kernels TensorFlow uses in this process. Only speed depends on it."""

import dataclasses

from jax2tf.targets import TENSORFLOW, Target


def uses_onednn() -> bool:
    """It depends on the CPU and on `TF_ENABLE_ONEDNN_OPTS`."""
    try:
        from tensorflow.python.util._pywrap_util_port import IsMklEnabled
    except ImportError:  # There is no public way to ask.
        return False
    return bool(IsMklEnabled())


def plain_tensorflow() -> Target:
    return dataclasses.replace(TENSORFLOW, tuned_for="onednn" if uses_onednn() else None)
