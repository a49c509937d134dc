"""An adapter for each library's models. No library is imported unless the user has done so."""

import inspect

from jax2tf.loading.adapters.base import Adapter, is_instance
from jax2tf.loading.adapters.equinox import Equinox
from jax2tf.loading.adapters.haiku import Haiku
from jax2tf.loading.adapters.keras import Keras
from jax2tf.loading.adapters.linen import Linen
from jax2tf.loading.adapters.nnx import Nnx
from jax2tf.loading.adapters.transformers import Transformers
from jax2tf.loading.calling import LibraryObject

_ADAPTERS: dict[tuple[str, str], type[Adapter]] = {
    ("flax.linen", "Module"): Linen,
    ("flax.nnx", "Module"): Nnx,
    ("equinox", "Module"): Equinox,
    ("haiku", "Transformed"): Haiku,
    ("haiku", "TransformedWithState"): Haiku,
    ("keras", "Layer"): Keras,
    ("transformers.modeling_flax_utils", "FlaxPreTrainedModel"): Transformers,
}


def adapter_for(value: LibraryObject) -> type[Adapter] | None:
    """The adapter for `value`, if it is one of the libraries' models."""
    found = next((each for kind, each in _ADAPTERS.items() if is_instance(value, *kind)), None)
    # eqx.filter_jit makes a Module out of a plain function.
    return None if found is Equinox and inspect.isfunction(inspect.unwrap(value)) else found


def model_and_method(fn: LibraryObject) -> tuple[LibraryObject, str | None]:
    """The model that `fn` is or is a method of, and that method's name unless it is the default.

    Both are None for a plain function.
    """
    if inspect.ismethod(fn) and adapter_for(fn.__self__):
        return fn.__self__, None if fn.__name__ in ("apply", "__call__") else fn.__name__
    return (fn if adapter_for(fn) else None), None
