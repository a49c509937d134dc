"""The interface of an adapter, and the helpers that adapters share."""

import abc
import contextlib
import sys
from collections.abc import Callable, Iterator

import jax

from jax2tf.errors import InputError, Jax2TfError, listing
from jax2tf.frontend import compat, mutation, shape_hints
from jax2tf.frontend.trees import Function, Tree, path_name
from jax2tf.loading import calling
from jax2tf.loading.calling import BuildArguments
from jax2tf.loading.request import INFERENCE_FLAGS, Request
from jax2tf.loading.weights import CheckpointMismatchError, SavedWeights, is_weight, split_key


class DynamicWeightError(InputError):
    """The shape of a weight would depend on a dynamic dimension."""


class Adapter(abc.ABC):
    """Presents one library's model as a tree of `params` and plain functions of it.

    The constructor loads the weights, from the request's checkpoint or else from `own_params`.
    Those that a call may replace are put in a `mutation.Cell`, by which they become state.
    """

    params: Tree
    # Whether nothing but the model itself has supplied the weights.
    has_own_weights = False

    @abc.abstractmethod
    def __init__(self, model: object, own_params: Tree, request: Request) -> None: ...

    @abc.abstractmethod
    def method(self, request: Request) -> Function:
        """One of the model's methods, as `fn(params, *inputs)`."""

    @contextlib.contextmanager
    def bound(self, params: Tree) -> Iterator[object]:
        """Yield what a further signature's function gets as its params: the model, with these."""
        yield from_cells(params)


def is_instance(value: object, module: str, class_name: str) -> bool:
    """`isinstance(value, module.class_name)`, without importing the module."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], class_name, ()))


def to_cells(tree: Tree) -> Tree:
    return jax.tree.map(mutation.Cell, tree)


def _is_cell(node: object) -> bool:
    return isinstance(node, mutation.Cell)


def from_cells(tree: Tree) -> Tree:
    return jax.tree.map(lambda x: x.value if _is_cell(x) else x, tree, is_leaf=_is_cell)


def update_cells(cells: Tree, values: Tree) -> None:
    """Store `values` in the cells of the same paths. No later call reads those without one."""
    new = {path_name(path): value for path, value in jax.tree.leaves_with_path(values)}
    for path, cell in jax.tree.leaves_with_path(cells, is_leaf=_is_cell):
        if _is_cell(cell):
            cell.value = new.get(path_name(path), cell.value)


def note_training_mode(model: object, request: Request) -> None:
    if layers := mutation.layers_in_training(model):
        request.note(
            f"{request.name} was left in training mode ({listing(layers)}), and is exported for "
            "inference"
        )


def method_call(module: object, request: Request, **supplied: object) -> tuple[str, BuildArguments]:
    """The name of the method that is asked for, and its `inference_arguments`."""
    name = request.method or "__call__"
    method = getattr(module, name, None)
    if not callable(method):
        own = [k for k, v in vars(type(module)).items() if callable(v) and not k.startswith("_")]
        raise InputError(
            f"{type(module).__name__} has no method '{name}'; "
            f"export one of its methods (it defines: {listing(own) or 'no public method'})"
        )
    label = f"{type(module).__name__}.{name}"
    return name, inference_arguments(label, method, request, module, **supplied)


def inference_arguments(
    label: str, function: Function, request: Request, module: object = None, /, **supplied: object
) -> BuildArguments:
    """How to call `function` on the inputs, with flags such as `train` set for inference.

    `supplied` has values for further parameters, which are used where those have no default.
    """
    parameters = calling.parameters_of(function)
    constants = dict(request.constants)
    for parameter in parameters:
        flag = parameter.name
        if flag in constants or flag in request.inputs:
            continue
        # Flax's layers take such a flag in the constructor or in the call, but not in both.
        if parameter.default is None and getattr(module, flag, None) is not None:
            continue
        if flag in INFERENCE_FLAGS and parameter.default is not INFERENCE_FLAGS[flag]:
            constants[flag] = INFERENCE_FLAGS[flag]
            request.note(
                f"passing {flag}={constants[flag]}; to change that, export a function that passes "
                f"{flag}={not constants[flag]}"
            )
        elif flag in supplied and parameter.default is parameter.empty:
            constants[flag] = supplied[flag]
    return calling.argument_builder(label, parameters, list(request.inputs), constants)


def fill_or_explain(
    fill: Callable[[Request], Tree], request: Request, saved: SavedWeights | None
) -> Tree:
    """Return `fill(request)`; if it fails because of an input's shape, name one that would do.

    Linen and Haiku shape their weights after the inputs, so either may be what is wrong.
    """
    try:
        return fill(request)
    except CheckpointMismatchError as error:
        request.check_input_shapes(error.sizes, fill)
        if error.sizes:
            error.args = (f"{error}\nThe inputs are declared as {request.describe_inputs()}.",)
        raise
    except DynamicWeightError:
        arrays = saved.arrays().values() if saved else ()
        request.check_input_shapes([x.shape[-2] for x in arrays if len(x.shape) > 1], fill)
        raise
    except Exception as error:
        sizes = [] if isinstance(error, Jax2TfError) else shape_hints.sizes_in(error)
        request.check_input_shapes(sizes, fill)
        raise


def named_weights(tree: Tree) -> tuple[dict[str, Tree], Callable[[dict[str, Tree]], Tree]]:
    """A tree's weights under readable names, and the function that puts such a dict back."""
    with_paths, structure = jax.tree.flatten_with_path(tree)
    names = ["/".join(split_key(path_name(path))) or "value" for path, _ in with_paths]
    leaves = [leaf for _, leaf in with_paths]
    arrays = [(name, x) for name, x in zip(names, leaves) if is_weight(x) or compat.key_impl(x)]
    if len(weights := dict(arrays)) != len(arrays):
        raise InputError("two of the model's weights have names that differ only in / and .")

    def rebuild(values: dict[str, Tree]) -> Tree:
        return jax.tree.unflatten(structure, map(values.get, names, leaves))

    return weights, rebuild
