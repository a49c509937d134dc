"""Turns whatever MODULE:NAME stands for into one function, `fn(params, *inputs)`, and params."""

import dataclasses
import inspect
import sys
from typing import Any

import jax

from jax2tf.errors import InputError
from jax2tf.frontend.trees import Tree
from jax2tf.loading import calling
from jax2tf.loading.adapters import adapter_for, haiku
from jax2tf.loading.adapters.base import is_instance
from jax2tf.loading.functions import from_function
from jax2tf.loading.request import Model, Request, needs_weights, vmapped

_SEED_PARAMETERS = {"rngs", "rng", "key"}
_MAX_FACTORY_DEPTH = 4


def load_model(found: Any, request: Request) -> Model:
    found, seeded = _run_factories(found, request)
    own_params = None
    if isinstance(found, tuple | list) and len(found) == 2 and not adapter_for(found):
        found, own_params = found
        if callable(own_params) and not adapter_for(own_params):
            found, own_params = own_params, None  # The (init, apply) of Haiku and stax.
    elif hasattr(found, "apply_fn") and hasattr(found, "params"):
        found, own_params = found.apply_fn, found
        if not is_instance(getattr(found, "__self__", None), "flax.linen", "Module"):
            own_params = own_params.params
    if is_instance(found, "flax.nnx", "GraphDef") and own_params is not None:
        found, own_params = sys.modules["flax.nnx"].merge(found, own_params), None
    if inspect.ismethod(found) and adapter_for(found.__self__):
        if found.__name__ not in ("apply", "__call__"):
            request = dataclasses.replace(request, method=found.__name__)
        found = found.__self__
    elif (
        isinstance(found, tuple)
        and callable(getattr(found, "apply", None))
        and _is_whole_call(found, request)
    ):
        found = found.apply  # type: ignore[attr-defined]

    adapter = adapter_for(found)
    if adapter is None and not callable(found):
        raise InputError(
            f"{request.name} gives a {type(found).__name__}; it must be a function, a Flax, "
            "Equinox, Haiku, Keras or transformers model, a (model, params) pair, or a factory"
        )
    if seeded and request.checkpoint is None:
        raise needs_weights(request, "would be built with random weights")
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
    return vmapped(model) if request.vmap else model


def check_has_values(params: Tree, request: Request) -> None:
    if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(params)):
        raise needs_weights(request, "has shapes in place of weights")


def _is_whole_call(found: Any, request: Request) -> bool:
    """Whether the command line gives an `apply` all that it takes, as for a plain function."""
    if not adapter_for(found):
        return True
    own = calling.required(calling.parameters_of(haiku.original_function(found)), request.constants)
    has_key = "rng" in {*request.constants, *request.inputs} or len(request.inputs) > len(own) > 0
    return not haiku.takes(found, "state") and (has_key or not haiku.takes(found, "rng"))


def _run_factories(found: Any, request: Request) -> tuple[Any, bool]:
    """Calls classes and factories. Also says whether one needed a random seed from us."""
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
            if not needs_only_seeds or calling.takes_any_positional(parameters):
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
