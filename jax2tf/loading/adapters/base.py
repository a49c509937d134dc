"""What the adapters share."""

import abc
import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping

import jax

from jax2tf.errors import InputError, Jax2TfError, listing
from jax2tf.frontend import compat, mutation, shape_errors
from jax2tf.frontend.trees import Tree, path_name
from jax2tf.loading import calling
from jax2tf.loading.request import INFERENCE_FLAGS, Request, blame_input, declared
from jax2tf.loading.weights import CheckpointMismatchError, Saved, is_weight, key_of


class DynamicWeightError(InputError):
    """The shape of a weight would depend on a dynamic dimension."""


class Adapter(abc.ABC):
    """The weights in `params` that a call may replace are in cells."""

    params: Tree
    # Whether nothing but the model itself has supplied the weights.
    has_own_weights = False

    @abc.abstractmethod
    def __init__(self, model: object, own_params: Tree, request: Request) -> None: ...

    @abc.abstractmethod
    def method(self, request: Request) -> Callable[..., Tree]:
        """One of the model's methods, as `fn(params, *inputs)`."""

    @contextlib.contextmanager
    def bound(self, params: Tree) -> Iterator[object]:
        """What a function of the user's gets as its params."""
        yield opened(params)


def is_instance(value: object, module: str, class_name: str) -> bool:
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], class_name, ()))


def in_cells(tree: Tree) -> Tree:
    return jax.tree.map(mutation.Cell, tree)


def _is_cell(node: object) -> bool:
    return isinstance(node, mutation.Cell)


def opened(tree: Tree) -> Tree:
    return jax.tree.map(lambda x: x.value if _is_cell(x) else x, tree, is_leaf=_is_cell)


def write_back(cells: Tree, values: Tree) -> None:
    """Values for which there is no cell, such as sown ones, are read by no later call."""
    new = {path_name(path): value for path, value in jax.tree.leaves_with_path(values)}
    for path, cell in jax.tree.leaves_with_path(cells, is_leaf=_is_cell):
        if _is_cell(cell):
            cell.value = new.get(path_name(path), cell.value)


def warn_of_training(model: object, request: Request) -> None:
    if layers := mutation.layers_in_training(model):
        request.note(
            f"{request.name} was left in training mode ({listing(layers)}), and is exported for "
            "inference"
        )


def method_call(
    module: object, request: Request, **supplied: object
) -> tuple[str, calling.Arrange]:
    """The method's name, and how to call it for inference."""
    name = request.method or "__call__"
    method = getattr(module, name, None)
    if not callable(method):
        own = [k for k, v in vars(type(module)).items() if callable(v) and not k.startswith("_")]
        raise InputError(
            f"{type(module).__name__} has no method '{name}'; "
            f"export one of its methods (it defines: {listing(own) or 'no public method'})"
        )
    label = f"{type(module).__name__}.{name}"
    return name, for_inference(label, method, module, request, supplied)


def for_inference(
    label: str,
    function: Callable[..., Tree],
    module: object,
    request: Request,
    supplied: Mapping[str, object],
) -> calling.Arrange:
    """`supplied` fills required arguments."""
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
    return calling.arrangement(label, parameters, list(request.inputs), constants)


def fitted(fill: Callable[[Request], Tree], request: Request, saved: Saved | None) -> Tree:
    """For a library that shapes its weights after the inputs, either may be what is wrong."""
    try:
        return fill(request)
    except CheckpointMismatchError as error:
        blame_input(request, error.sizes, fill)
        if error.sizes:
            error.args = (f"{error}\nThe inputs are declared as {declared(request)}.",)
        raise
    except DynamicWeightError:
        arrays = saved.arrays().values() if saved else ()
        blame_input(request, [x.shape[-2] for x in arrays if len(x.shape) > 1], fill)
        raise
    except Exception as error:
        blame_input(
            request, [] if isinstance(error, Jax2TfError) else shape_errors.sizes_in(error), fill
        )
        raise


def named_weights(tree: Tree) -> tuple[dict[str, Tree], Callable[[dict[str, Tree]], Tree]]:
    """A tree's weights under readable names, and the function that puts such a dict back."""
    with_paths, structure = jax.tree.flatten_with_path(tree)
    names = ["/".join(key_of(path_name(path))) or "value" for path, _ in with_paths]
    leaves = [leaf for _, leaf in with_paths]
    weights = {name: leaf for name, leaf in zip(names, leaves) if _is_array(leaf)}
    if len(weights) != sum(map(_is_array, leaves)):
        raise InputError("two of the model's weights have names that differ only in / and .")

    def rebuild(values: dict[str, Tree]) -> Tree:
        return jax.tree.unflatten(
            structure, [values.get(name, leaf) for name, leaf in zip(names, leaves)]
        )

    return weights, rebuild


def _is_array(leaf: object) -> bool:
    return is_weight(leaf) or bool(compat.key_impl(leaf))
