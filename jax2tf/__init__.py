"""Turn JAX and Flax models into real TensorFlow graphs: SavedModel, TF.js and TFLite."""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

from jax2tf.errors import (
    ExportError,
    InputError,
    Jax2TfError,
    MissingDependencyError,
    UnsupportedError,
    VerificationError,
)

if TYPE_CHECKING:
    from jax2tf.arguments import PolyShape
    from jax2tf.calling_tf import call_tf
    from jax2tf.conversion import (
        DisabledSafetyCheck,
        convert,
        dtype_of_val,
        eval_polymorphic_shape,
        split_to_logical_devices,
    )
    from jax2tf.exporting import Report, Signature, convert_and_save_model, export
    from jax2tf.extending import decomposition, rule

__version__ = "0.1.0"
__all__ = [
    "DisabledSafetyCheck",
    "ExportError",
    "InputError",
    "Jax2TfError",
    "MissingDependencyError",
    "PolyShape",
    "Report",
    "Signature",
    "UnsupportedError",
    "VerificationError",
    "call_tf",
    "convert",
    "convert_and_save_model",
    "decomposition",
    "dtype_of_val",
    "eval_polymorphic_shape",
    "export",
    "rule",
    "split_to_logical_devices",
]

# Imported on first use, so that the command starts without JAX or TensorFlow.
_HOMES = {
    "arguments": "PolyShape",
    "calling_tf": "call_tf",
    "conversion": "DisabledSafetyCheck convert dtype_of_val eval_polymorphic_shape "
    "split_to_logical_devices",
    "exporting": "Report Signature convert_and_save_model export",
    "extending": "decomposition rule",
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names.split():
            if importlib.util.find_spec("tensorflow") is None:
                raise MissingDependencyError(
                    "jax2tf needs TensorFlow: pip install tensorflow (or tensorflow-cpu)"
                )
            globals()[name] = getattr(importlib.import_module(f"jax2tf.{module}"), name)
            return globals()[name]
    raise AttributeError(f"module 'jax2tf' has no attribute '{name}'")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
