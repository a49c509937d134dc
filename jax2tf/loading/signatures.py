"""What `export` is given as `fn` and `params`, as plain functions of one tree of weights."""

import dataclasses
import inspect
import os
from collections.abc import Callable, Mapping
from typing import Any

import jax

from jax2tf.frontend.binding import takes_keywords
from jax2tf.frontend.entry import Signature
from jax2tf.frontend.inputs import Inputs
from jax2tf.frontend.trees import Tree, in_order_of
from jax2tf.loading import calling
from jax2tf.loading.adapters import adapter_for
from jax2tf.loading.adapters.base import Adapter, is_instance
from jax2tf.loading.checkpoints import SUFFIXES, Checkpoint, Note
from jax2tf.loading.functions import accepted_layout
from jax2tf.loading.models import check_has_values
from jax2tf.loading.request import INFERENCE_FLAGS, Request


def as_functions(
    signatures: Mapping[str, Signature], params: Tree, state: Tree, note: Note
) -> tuple[dict[str, Signature], Tree]:
    """A further signature is a method of the first one's model, or a function that gets it."""
    first = next(iter(signatures.values()))
    model, _ = _owner(first.fn)
    checkpoint = _as_checkpoint(params, is_for_model=model is not None)
    if model is not None and checkpoint is None and _takes_params(first, params, state):
        model = None
    if model is None and checkpoint is None:
        return dict(signatures), params

    def request(signature: Signature) -> Request:
        inputs = Inputs(signature.inputs, signature.constraints).abstract()
        if state is not None:
            inputs = {"state": in_order_of(state, jax.eval_shape(lambda x: x, state)), **inputs}
        name = getattr(first.fn, "__name__", "fn") if model is None else type(model).__name__
        method = _owner(signature.fn)[1]
        return Request(name, inputs, note, checkpoint, method=method)

    requests = {name: request(signature) for name, signature in signatures.items()}
    main = next(iter(requests.values()))
    if model is None:
        saved, call = main.saved(), _in_order(first, state)
        assert saved is not None
        return dict(signatures), accepted_layout(call, saved, main)
    methods = [
        n for n, s in signatures.items() if _owner(s.fn)[0] is model and not _is_apply(s, first)
    ]
    main = dataclasses.replace(
        main,
        others=[requests[name] for name in methods[1:]],
        shared=len(methods) < len(signatures),
    )
    adapter = adapter_for(model)(model, None if checkpoint else params, main)  # type: ignore[misc]
    check_has_values(adapter.params, main)
    functions = {
        name: adapter.method(main if signature is first else requests[name])
        if name in methods
        else _given_the_model(adapter, _in_order(signature, state))
        for name, signature in signatures.items()
    }
    return {
        n: dataclasses.replace(s, fn=functions[n]) for n, s in signatures.items()
    }, adapter.params


def _owner(fn: Any) -> tuple[Any, str | None]:
    """The model that `fn` is, or is a method of; and that method, unless it is the usual one."""
    if inspect.ismethod(fn) and adapter_for(fn.__self__):
        return fn.__self__, None if fn.__name__ in ("apply", "__call__") else fn.__name__
    return (fn if adapter_for(fn) else None), None


def _is_apply(signature: Signature, first: Signature) -> bool:
    return signature is not first and getattr(signature.fn, "__name__", "") == "apply"


def _as_checkpoint(params: Tree, *, is_for_model: bool) -> Checkpoint | None:
    """A function's params can be a plain string too, such as the name of an activation."""
    if isinstance(params, Checkpoint):
        return params
    if isinstance(params, str) and not is_for_model:
        is_path = "/" in params or params.lower().endswith(SUFFIXES) or os.path.exists(params)
        return Checkpoint(params) if is_path else None
    is_path = isinstance(params, str | os.PathLike) or type(params).__module__.startswith("upath")
    return Checkpoint(params) if is_path else None


def _takes_params(signature: Signature, params: Tree, state: Tree) -> bool:
    """Whether a module's own call is `fn(params, *inputs)`."""
    fn, model = signature.fn, _owner(signature.fn)[0]
    if getattr(fn, "__name__", "") == "apply" or is_instance(model, "equinox", "Partial"):
        return True
    is_callable = is_instance(model, "flax.nnx", "Module") or is_instance(
        model, "equinox", "Module"
    )
    if not is_callable or not callable(fn) or is_instance(params, "equinox.nn", "State"):
        return False
    needed = calling.required(
        calling.parameters_of(fn), {"key", *INFERENCE_FLAGS} - {*signature.inputs}
    )
    is_first_free = bool(needed) and needed[0] not in signature.inputs
    return is_first_free and len(needed) == 1 + (state is not None) + len(signature.inputs)


def _in_order(signature: Signature, state: Tree) -> Callable[..., Tree]:
    names, count = list(signature.inputs), int(state is not None)
    if not takes_keywords(signature.fn, names, bool(count)):
        return signature.fn
    return lambda params, *xs: signature.fn(params, *xs[:count], **dict(zip(names, xs[count:])))


def _given_the_model(adapter: Adapter, function: Callable[..., Tree]) -> Callable[..., Tree]:
    def call(params: Tree, *inputs: Tree) -> Tree:
        with adapter.bound(params) as model:
            return function(model, *inputs)

    return call
