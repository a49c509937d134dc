"""Flax linen. A collection that a call has to change, such as "cache", is kept as state."""

import dataclasses
import traceback
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jax2tf import dims
from jax2tf.errors import InputError
from jax2tf.frontend.trees import Tree
from jax2tf.loading.adapters.base import (
    Adapter,
    DynamicWeightError,
    fitted,
    in_cells,
    method_call,
    opened,
    write_back,
)
from jax2tf.loading.request import (
    INFERENCE_FLAGS,
    Model,
    Request,
    abstract_inputs,
    declared,
    needs_weights,
    trace_error,
)
from jax2tf.loading.weights import describe_array, leaves_with_names

_SAVED = ("params", "batch_stats")


class Linen(Adapter):
    def __init__(self, model: Any, own_params: Tree, request: Request) -> None:
        if model.scope is not None:
            model, bound = model.unbind()
            own_params = bound if own_params is None else own_params
        self._module = model
        self._arrange = method_call(model, request)[1]
        self._first = request
        # A cache is shaped by the inputs that it was made for, and not by those of one step.
        given = own_params if isinstance(own_params, Mapping) and request.checkpoint is None else {}
        kept = {"cache": given["cache"]} if "cache" in given else {}
        saved = request.saved(
            {k: x for k, x in given.items() if k not in kept} if kept else own_params
        )

        def initial(request: Request, concrete: bool = False) -> Tree:
            variables: dict[str, Tree] = {}
            for each in (request, *request.others):
                variables = _merged(_initial(model, each, concrete), variables)
            return {name: x for name, x in variables.items() if name not in kept}

        def fill(request: Request, everything: bool = False) -> Tree:
            expected = initial(request)
            _check_is_static(expected, request)
            if saved is None:
                if jax.tree.leaves(expected):
                    raise needs_weights(request, "is a linen module, which holds no weights")
                return {}
            # init has seen only the submodules that these methods use.
            extra = saved.ignore_extra or bool(request.method) or request.shared
            source = dataclasses.replace(saved, note=request.note, ignore_extra=extra)
            # Collections that the module only writes to, such as sown losses, need not be saved.
            optional = set() if everything else set(expected) - set(_SAVED)
            filled = source.fill(expected, optional)
            self._lacks_collections = len(filled) < len(expected)
            if request.shared:
                filled = _merged(source.beside(expected), filled)
            if (
                not any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(filled))
                or not saved.ignore_missing
            ):
                return filled
            loaded = jax.tree.map(
                lambda x: None if isinstance(x, jax.ShapeDtypeStruct) else x, filled
            )
            return _merged(initial(request, concrete=True), loaded)

        self._lacks_collections = False
        self._hold(fitted(fill, request, saved) | kept)
        if self._lacks_collections and trace_error(
            Model(self.method(request), self.params), request
        ):
            self._hold(fill(request, everything=True) | kept)

    def _hold(self, variables: Tree) -> None:
        self.params = {k: x if k in _SAVED else in_cells(x) for k, x in variables.items()}

    def method(self, request: Request) -> Callable[..., Tree]:
        from flax import errors

        name = request.method or "__call__"
        arrange = self._arrange if request is self._first else method_call(self._module, request)[1]

        def run(module: Any, params: Tree, inputs: Tree) -> Tree:
            args, kwargs = arrange(inputs)
            try:
                return module.apply(opened(params), *args, method=name, **kwargs)
            except errors.ModifyScopeVariableError:
                if not (mutable := [k for k in params if k not in _SAVED]):
                    raise
            outputs, new = module.apply(
                opened(params), *args, method=name, mutable=mutable, **kwargs
            )
            write_back(params, new)
            return outputs

        def apply(params: Tree, *inputs: Tree) -> Tree:
            try:
                return run(self._module, params, inputs)
            except (errors.InvalidRngError, errors.ModifyScopeVariableError) as error:
                self._module = _for_inference(self._module, error, request)
            return apply(params, *inputs)

        return apply


def _for_inference(module: Any, error: Exception, request: Request) -> Any:
    """The module's own flags are changed only once a layer has shown that they mean training."""
    layer = str(error).partition(" (https://")[0]
    flags = {k: x for k, x in INFERENCE_FLAGS.items() if vars(module).get(k) is (not x)}
    if not flags:
        raise InputError(
            f"{request.name} seems to be in training mode ({layer}); turn that off: export a "
            "function that passes train=False, or build the model with train=False. For random "
            "numbers, export a function that takes a key"
        ) from error
    settings = ", ".join(f"{name}={value}" for name, value in flags.items())
    request.note(
        f"{request.name} was left in training mode ({layer}), and is exported with {settings}"
    )
    return module.clone(**flags)


def _check_is_static(expected: Tree, request: Request) -> None:
    for name, leaf in leaves_with_names(expected.get("params")):
        if any(jax.export.is_symbolic_dim(size) for size in leaf.shape):
            raise DynamicWeightError(
                f"the weight {name} would be {describe_array(leaf)}, which depends on a free "
                f"dimension of {declared(request)}; give that dimension its size in `inputs`"
            )


def _initial(model: Any, request: Request, concrete: bool) -> Tree:
    from flax import linen

    method, arrange = method_call(model, dataclasses.replace(request, note=lambda text: None))

    def init(*inputs: Tree) -> Tree:
        args, kwargs = arrange(inputs)
        return linen.meta.unbox(model.init(jax.random.key(0), *args, method=method, **kwargs))

    def zeros(spec: jax.ShapeDtypeStruct) -> jax.Array:
        sizes = dict.fromkeys(dims.variables(spec.shape), 1)
        return jnp.zeros([dims.evaluate(n, sizes) for n in spec.shape], spec.dtype)

    inputs = abstract_inputs(request)
    if concrete:
        return jax.jit(init)(*jax.tree.map(zeros, inputs))
    try:
        return jax.eval_shape(init, *inputs)
    except jax.errors.TracerBoolConversionError as error:
        frames = traceback.extract_tb(error.__traceback__)
        if not any(frame.filename.endswith("initializers.py") for frame in frames):
            raise
        raise DynamicWeightError(
            f"a weight of {request.name} would depend on a dynamic dimension of {declared(request)}; "
            "give that dimension its size in `inputs`"
        ) from None


def _merged(under: Tree, over: Tree) -> Tree:
    if not (isinstance(under, Mapping) and isinstance(over, Mapping)):
        return under if over is None else over
    return {name: _merged(under.get(name), over.get(name)) for name in {**under, **over}}
