"""Turn JAX and Flax models into real graphs: SavedModel, TF.js, TFLite and ONNX."""

import importlib
import importlib.util
from typing import TYPE_CHECKING

from jax2tf.errors import (
    ExportError,
    InputError,
    Jax2TfError,
    MissingDependencyError,
    UnsupportedError,
    VerificationError,
)

if TYPE_CHECKING:
    from jax2tf.backends.savedmodel.unverified import convert_and_save_model
    from jax2tf.existing.inspection import Inspection, inspect
    from jax2tf.existing.replay import Replay, verify
    from jax2tf.exporting.api import check, export
    from jax2tf.exporting.report import Report
    from jax2tf.frontend.entry import Signature
    from jax2tf.interop.arguments import PolyShape
    from jax2tf.interop.calling_tf import call_tf
    from jax2tf.interop.conversion import (
        DisabledSafetyCheck,
        convert,
        dtype_of_val,
        eval_polymorphic_shape,
        split_to_logical_devices,
    )
    from jax2tf.ir.extensions import decomposition, rule
    from jax2tf.language.api import export_language_model
    from jax2tf.language.page.site import write_chat_page
    from jax2tf.loading.checkpoints import Checkpoint
    from jax2tf.quantise.recipe import Recipe

__version__ = "0.1.0"
__all__ = [
    "Checkpoint",
    "DisabledSafetyCheck",
    "ExportError",
    "InputError",
    "Inspection",
    "Jax2TfError",
    "MissingDependencyError",
    "PolyShape",
    "Recipe",
    "Replay",
    "Report",
    "Signature",
    "UnsupportedError",
    "VerificationError",
    "call_tf",
    "check",
    "convert",
    "convert_and_save_model",
    "decomposition",
    "dtype_of_val",
    "eval_polymorphic_shape",
    "export",
    "export_language_model",
    "inspect",
    "rule",
    "split_to_logical_devices",
    "verify",
    "write_chat_page",
]

# Imported on first use, so that the command starts without JAX or TensorFlow.
_HOMES = {
    "exporting.api": "check export",
    "existing.inspection": "Inspection inspect",
    "existing.replay": "Replay verify",
    "exporting.report": "Report",
    "frontend.entry": "Signature",
    "ir.extensions": "decomposition rule",
    "language.api": "export_language_model",
    "language.page.site": "write_chat_page",
    "loading.checkpoints": "Checkpoint",
    "quantise.recipe": "Recipe",
}
_HOMES_WITH_TENSORFLOW = {
    "backends.savedmodel.unverified": "convert_and_save_model",
    "interop.arguments": "PolyShape",
    "interop.calling_tf": "call_tf",
    "interop.conversion": "DisabledSafetyCheck convert dtype_of_val eval_polymorphic_shape "
    "split_to_logical_devices",
}


def __getattr__(name: str) -> object:
    for module, names in (_HOMES | _HOMES_WITH_TENSORFLOW).items():
        if name in names.split():
            if module not in _HOMES and importlib.util.find_spec("tensorflow") is None:
                raise MissingDependencyError(
                    f"jax2tf.{name} needs TensorFlow: pip install tensorflow (or tensorflow-cpu)"
                )
            globals()[name] = getattr(importlib.import_module(f"jax2tf.{module}"), name)
            return globals()[name]
    raise AttributeError(f"module 'jax2tf' has no attribute '{name}'")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
