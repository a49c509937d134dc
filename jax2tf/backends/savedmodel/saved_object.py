"""The object that a SavedModel is saved from, and that `tf.saved_model.load` gives back."""

from collections.abc import Mapping, Sequence

import jax
import tensorflow as tf

from jax2tf.backends.savedmodel.processing import structured
from jax2tf.backends.tensorflow import compat
from jax2tf.backends.tensorflow.context import ConcreteFunction, Function
from jax2tf.frontend.entry import Entry
from jax2tf.frontend.trees import Tree


def reusable_object(variables: list[tf.Variable]) -> tf.Module:
    """An object with the attributes of the Reusable SavedModel interface."""
    root = compat.trackable()
    root.variables = variables
    root.trainable_variables = [variable for variable in variables if variable.trainable]
    root.regularization_losses = []
    return root


def saved_object(
    entries: Sequence[Entry],
    models: Sequence[Function],
    signatures: Sequence[ConcreteFunction],
    variables: list[tf.Variable],
) -> tf.Module:
    """An object that holds every entry's model, and runs the first when it is called."""
    root = reusable_object(variables)
    root.models = {entry.name: model for entry, model in zip(entries, models)}
    root.processing = _resources(signatures)
    entry, model = entries[0], models[0]
    specs = list(model.input_signature)
    names = [spec.name for spec in specs]

    def call(inputs: Tree, training: bool = False) -> Tree:
        tensors = [inputs[name] for name in names] if isinstance(inputs, Mapping) else [inputs]
        outputs = model(*tensors)
        tree = structured(entry, outputs)
        return tree if _can_be_saved(tree) and len(outputs) == len(entry.own_outputs) else outputs

    root.__call__ = tf.function(call, autograph=False)
    for training in (False, True):
        root.__call__.get_concrete_function(
            specs[0] if len(specs) == 1 else dict(zip(names, specs)), training
        )
    return root


def _can_be_saved(tree: Tree) -> bool:
    """False for containers of the user's own, and for keys that are not strings."""
    keys = (key for path, _ in jax.tree.leaves_with_path(tree) for key in path)
    has_names = all(isinstance(getattr(key, "key", ""), str) for key in keys)
    return has_names and all(map(tf.is_tensor, tf.nest.flatten(tree)))


def _resources(signatures: Sequence[ConcreteFunction]) -> list[object]:
    """The variables and tables that the signatures use, which have to be reachable to be saved."""
    found = [variable for signature in signatures for variable in signature.variables]
    handles = [handle for signature in signatures for handle in signature.captured_inputs]
    return found + compat.owners(handles)
