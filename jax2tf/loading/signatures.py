"""Turning `export`'s `fn`, `signatures` and `params` into plain functions of one tree."""

import dataclasses
import os
from collections.abc import Mapping

import jax

from jax2tf.frontend.binding import takes_keywords
from jax2tf.frontend.entry import Signature
from jax2tf.frontend.inputs import Inputs
from jax2tf.frontend.state import State
from jax2tf.frontend.trees import Function, Tree, in_order_of
from jax2tf.loading import calling
from jax2tf.loading.adapters import adapter_for, model_and_method
from jax2tf.loading.adapters.base import Adapter, is_instance
from jax2tf.loading.checkpoints import SUFFIXES, Checkpoint, Note
from jax2tf.loading.functions import find_layout
from jax2tf.loading.models import check_has_values
from jax2tf.loading.request import INFERENCE_FLAGS, Request


def as_functions(
    signatures: Mapping[str, Signature], params: Tree, state: Tree, note: Note
) -> tuple[dict[str, Signature], Tree]:
    """Return the signatures with plain `fn(params, *inputs)` functions, and their params.

    If the first one is a library's model, each further one is either a method of that model or a
    function that gets the model as its params.
    """
    first = next(iter(signatures.values()))
    model, _ = model_and_method(first.fn)
    checkpoint = _as_checkpoint(params, is_for_model=model is not None)
    if model is not None and checkpoint is None and _takes_params(first, params, state):
        model = None
    if model is None and checkpoint is None:
        return dict(signatures), params

    def request(signature: Signature) -> Request:
        parts = State(state, explicit=True)
        own = Inputs(signature.inputs, signature.constraints, parts.specs)
        types = jax.eval_shape(lambda x: x, parts.nested(own.abstract_leaves()))
        inputs = {**{name: in_order_of(state, x) for name, x in types.items()}, **own.abstract()}
        name = getattr(first.fn, "__name__", "fn") if model is None else type(model).__name__
        method = model_and_method(signature.fn)[1]
        return Request(name, inputs, note, checkpoint, method=method)

    requests = {name: request(signature) for name, signature in signatures.items()}
    main = next(iter(requests.values()))
    if model is None:
        saved, call = main.saved(), _by_position(first, state)
        assert saved is not None
        return dict(signatures), find_layout(call, saved, main)

    def is_method(signature: Signature) -> bool:
        # A further signature's `apply` takes its params itself, like any function.
        is_apply = signature is not first and getattr(signature.fn, "__name__", "") == "apply"
        return model_and_method(signature.fn)[0] is model and not is_apply

    methods = [name for name, signature in signatures.items() if is_method(signature)]
    others, is_shared = [requests[name] for name in methods[1:]], len(methods) < len(signatures)
    main = dataclasses.replace(main, other_methods=others, is_shared=is_shared)
    adapter_class = adapter_for(model)
    assert adapter_class is not None
    adapter = adapter_class(model, None if checkpoint else params, main)
    check_has_values(adapter.params, main)
    plain = {}
    for name, signature in signatures.items():
        if name in methods:
            fn = adapter.method(main if signature is first else requests[name])
        else:
            fn = _with_bound_model(adapter, _by_position(signature, state))
        plain[name] = dataclasses.replace(signature, fn=fn)
    return plain, adapter.params


def _as_checkpoint(params: Tree, *, is_for_model: bool) -> Checkpoint | None:
    """The checkpoint that `params` names, if it does. A function's params may be a mere string."""
    if isinstance(params, Checkpoint):
        return params
    if isinstance(params, str) and not is_for_model:
        is_path = "/" in params or params.lower().endswith(SUFFIXES) or os.path.exists(params)
        return Checkpoint(params) if is_path else None
    is_path = isinstance(params, str | os.PathLike) or type(params).__module__.startswith("upath")
    return Checkpoint(params) if is_path else None


def _takes_params(signature: Signature, params: Tree, state: Tree) -> bool:
    """Whether a module's own call is `fn(params, *inputs)`."""
    fn, model = signature.fn, model_and_method(signature.fn)[0]
    if getattr(fn, "__name__", "") == "apply" or is_instance(model, "equinox", "Partial"):
        return True
    is_module = is_instance(model, "flax.nnx", "Module") or is_instance(model, "equinox", "Module")
    if not is_module or not callable(fn) or is_instance(params, "equinox.nn", "State"):
        return False
    needed = calling.required(
        calling.parameters_of(fn), {"key", *INFERENCE_FLAGS} - {*signature.inputs}
    )
    first_is_no_input = bool(needed) and needed[0] not in signature.inputs
    return first_is_no_input and len(needed) == 1 + (state is not None) + len(signature.inputs)


def _by_position(signature: Signature, state: Tree) -> Function:
    """The signature's function, taking its inputs by position in the order of `inputs`."""
    names, count = list(signature.inputs), int(state is not None)
    if not takes_keywords(signature.fn, names, bool(count)):
        return signature.fn
    return lambda params, *xs: signature.fn(params, *xs[:count], **dict(zip(names, xs[count:])))


def _with_bound_model(adapter: Adapter, function: Function) -> Function:
    def call(params: Tree, *inputs: Tree) -> Tree:
        with adapter.bound(params) as model:
            return function(model, *inputs)

    return call
