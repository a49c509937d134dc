"""Turning the object that the command's MODULE:NAME stands for into a function and params."""

import dataclasses
import inspect
import sys

import jax

from jax2tf.errors import InputError
from jax2tf.frontend.trees import Tree
from jax2tf.loading import calling
from jax2tf.loading.adapters import adapter_for, haiku, model_and_method
from jax2tf.loading.adapters.base import is_instance
from jax2tf.loading.calling import LibraryObject
from jax2tf.loading.functions import from_function
from jax2tf.loading.request import Model, Request

_SEED_PARAMETERS = {"rngs", "rng", "key"}
_MAX_FACTORY_DEPTH = 4


def load_model(found: LibraryObject, request: Request) -> Model:
    """Load a function, a library's model or its method, a (model, params) pair, or a factory."""
    found, seeded = _run_factories(found, request)
    found, own_params = _split_weights(found)
    owner, method = model_and_method(found)
    apply = getattr(found, "apply", None)
    if isinstance(found, tuple) and callable(apply) and _has_all_arguments(found, request):
        found = apply
    elif owner is not None:
        found, request = owner, dataclasses.replace(request, method=method or request.method)

    adapter = adapter_for(found)
    if adapter is None and not callable(found):
        raise InputError(
            f"{request.name} gives a {type(found).__name__}; it must be a function, a Flax, "
            "Equinox, Haiku, Keras or transformers model, a (model, params) pair, or a factory"
        )
    if seeded and request.checkpoint is None:
        raise request.needs_weights("would be built with random weights")
    if adapter is None:
        model = from_function(found, own_params, request)
    else:
        adapted = adapter(found, own_params, request)
        if adapted.has_own_weights:
            request.note(
                f"no --params, so the weights are those that {request.name} holds; "
                "they are random unless it loads trained ones itself"
            )
        model = Model(adapted.method(request), adapted.params)
    check_has_values(model.params, request)
    return model.vmapped() if request.vmap else model


def _split_weights(found: LibraryObject) -> tuple[LibraryObject, Tree]:
    """Split a pair or a `TrainState` into a model and its weights, which are otherwise None."""
    if isinstance(found, tuple | list) and len(found) == 2 and not adapter_for(found):
        model, params = found
        if callable(params) and not adapter_for(params):
            return params, None  # The (init, apply) of Haiku and stax.
        if is_instance(model, "flax.nnx", "GraphDef") and params is not None:
            return sys.modules["flax.nnx"].merge(model, params), None
        return model, params
    if hasattr(found, "apply_fn") and hasattr(found, "params"):
        is_linen = is_instance(getattr(found.apply_fn, "__self__", None), "flax.linen", "Module")
        return found.apply_fn, found if is_linen else found.params
    return found, None


def check_has_values(params: Tree, request: Request) -> None:
    if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(params)):
        raise request.needs_weights("has shapes in place of weights")


def _has_all_arguments(found: LibraryObject, request: Request) -> bool:
    """Whether the command line gives an `apply` all that it takes, as for a plain function."""
    if not adapter_for(found):
        return True
    own = calling.required(calling.parameters_of(haiku.original_function(found)), request.constants)
    has_key = "rng" in {*request.constants, *request.inputs} or len(request.inputs) > len(own) > 0
    return not haiku.takes(found, "state") and (has_key or not haiku.takes(found, "rng"))


def _run_factories(found: LibraryObject, request: Request) -> tuple[LibraryObject, bool]:
    """Call classes and factories until a model results. Also return whether we gave a seed."""
    build, seeded = dict(request.build), False
    for _ in range(_MAX_FACTORY_DEPTH):
        if not callable(found) or adapter_for(found):
            break
        parameters = calling.parameters_of(found)
        absent = calling.required(parameters, build)
        seeds = [name for name in absent if name in _SEED_PARAMETERS and name not in request.inputs]
        if not (inspect.isclass(found) or build):
            # A lone "key" may be a sampler's input, unless there are weights to put somewhere.
            needs_only_seeds = absent == seeds and (request.checkpoint or seeds in ([], ["rngs"]))
            if not needs_only_seeds or calling.takes_varargs(parameters):
                break
        if needed := [name for name in absent if name not in seeds]:
            raise InputError(
                f"building {request.name} needs {', '.join(needed)}; "
                f"pass --build {needed[0]}=VALUE, or name a function that returns the model"
            )
        for name in seeds:
            build[name] = _seed(name)
        seeded |= bool(seeds)
        found, build = found(**build), {}
    if build:
        raise InputError(f"--build is for a class or a factory, and {request.name} is neither")
    return found, seeded


def _seed(parameter: str) -> object:
    if parameter == "rngs" and "flax.nnx" in sys.modules:
        return sys.modules["flax.nnx"].Rngs(0)
    return jax.random.key(0)
