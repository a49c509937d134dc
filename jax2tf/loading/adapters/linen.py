"""The adapter for Flax linen. A collection that a call changes, such as "cache", is state."""

import dataclasses
import traceback
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from jax2tf import dims
from jax2tf.errors import InputError
from jax2tf.frontend.sizes import shape_at
from jax2tf.frontend.trees import Function, Tree
from jax2tf.loading.adapters import base
from jax2tf.loading.calling import LibraryObject
from jax2tf.loading.request import INFERENCE_FLAGS, Model, Request
from jax2tf.loading.weights import describe_array, leaves_with_names

# The collections that a checkpoint must have, and that inference does not change.
_SAVED = ("params", "batch_stats")


class Linen(base.Adapter):
    def __init__(self, model: LibraryObject, own_params: Tree, request: Request) -> None:
        if model.scope is not None:
            model, bound = model.unbind()
            own_params = bound if own_params is None else own_params
        # `_module` is replaced by one in inference mode if a call shows that to be needed.
        self._module = self._given_module = model
        self._first_request = request
        self._first_arguments = base.method_call(model, request)[1]
        # A given cache is kept, since `init` would shape it by the inputs of one step.
        self._cache = {}
        if isinstance(own_params, Mapping) and "cache" in own_params and not request.checkpoint:
            own_params = dict(own_params)
            self._cache = {"cache": own_params.pop("cache")}
        self._saved, self._lacks_collections = request.saved(own_params), False
        self._set_params(base.fill_or_explain(self._fill, request, self._saved))
        # If the module needs a collection that was not saved, this raises with what is missing.
        if self._lacks_collections and Model(self.method(request), self.params).tracing_error(
            request
        ):
            self._set_params(self._fill(request, all_collections=True))

    def _initial_variables(self, request: Request, concrete: bool = False) -> Tree:
        """What `init` makes for all the methods that are exported, by default as shapes."""
        variables: dict[str, Tree] = {}
        for each in (request, *request.other_methods):
            variables = _merged(_init(self._given_module, each, concrete), variables)
        return {name: x for name, x in variables.items() if name not in self._cache}

    def _fill(self, request: Request, all_collections: bool = False) -> Tree:
        """The module's variables, with the saved values."""
        expected, saved = self._initial_variables(request), self._saved
        _check_is_static(expected, request)
        if saved is None:
            if jax.tree.leaves(expected):
                raise request.needs_weights("is a linen module, which holds no weights")
            return {}
        # `init` has seen only the submodules that these methods use.
        ignore_extra = saved.ignore_extra or bool(request.method) or request.is_shared
        saved = dataclasses.replace(saved, note=request.note, ignore_extra=ignore_extra)
        # Collections that the module only writes to, such as sown losses, need not be saved.
        filled = saved.fill(expected, set() if all_collections else set(expected) - set(_SAVED))
        self._lacks_collections = len(filled) < len(expected)
        if request.is_shared:
            filled = _merged(saved.subtrees(expected), filled)
        if saved.ignore_missing and any(map(_is_abstract, jax.tree.leaves(filled))):
            loaded = jax.tree.map(lambda x: None if _is_abstract(x) else x, filled)
            return _merged(self._initial_variables(request, concrete=True), loaded)
        return filled

    def _set_params(self, variables: Tree) -> None:
        variables = variables | self._cache
        self.params = {k: x if k in _SAVED else base.to_cells(x) for k, x in variables.items()}

    def method(self, request: Request) -> Function:
        from flax import errors

        name, build_arguments = request.method or "__call__", self._first_arguments
        if request is not self._first_request:
            build_arguments = base.method_call(self._module, request)[1]

        def run(module: LibraryObject, params: Tree, inputs: Tree) -> Tree:
            args, kwargs = build_arguments(inputs)
            variables = base.from_cells(params)
            try:
                return module.apply(variables, *args, method=name, **kwargs)
            except errors.ModifyScopeVariableError:
                if not (mutable := [k for k in params if k not in _SAVED]):
                    raise
            outputs, new = module.apply(variables, *args, method=name, mutable=mutable, **kwargs)
            base.update_cells(params, new)
            return outputs

        def apply(params: Tree, *inputs: Tree) -> Tree:
            try:
                return run(self._module, params, inputs)
            except (errors.InvalidRngError, errors.ModifyScopeVariableError) as error:
                self._module = _in_inference_mode(self._module, error, request)
            return apply(params, *inputs)

        return apply


def _in_inference_mode(module: LibraryObject, error: Exception, request: Request) -> LibraryObject:
    """A copy of the module with its training flags turned off; raises if it has none.

    This is done only after `error` has shown that a layer is in training mode.
    """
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
            raise base.DynamicWeightError(
                f"the weight {name} would be {describe_array(leaf)}, which depends on a dynamic "
                f"dimension of {request.describe_inputs()}; give that dimension its size in "
                "`inputs`"
            )


def _init(model: LibraryObject, request: Request, concrete: bool) -> Tree:
    from flax import linen

    method, build_arguments = base.method_call(model, request.silent())

    def init(*inputs: Tree) -> Tree:
        args, kwargs = build_arguments(inputs)
        return linen.meta.unbox(model.init(jax.random.key(0), *args, method=method, **kwargs))

    def zeros(spec: jax.ShapeDtypeStruct) -> jax.Array:
        sizes = dict.fromkeys(dims.variables(spec.shape), 1)
        return jnp.zeros(shape_at(spec.shape, sizes), spec.dtype)

    inputs = request.abstract_inputs()
    if concrete:
        return jax.jit(init)(*jax.tree.map(zeros, inputs))
    try:
        return jax.eval_shape(init, *inputs)
    except jax.errors.TracerBoolConversionError as error:
        frames = traceback.extract_tb(error.__traceback__)
        if not any(frame.filename.endswith("initializers.py") for frame in frames):
            raise
        raise base.DynamicWeightError(
            f"a weight of {request.name} would depend on a dynamic dimension of "
            f"{request.describe_inputs()}; give that dimension its size in `inputs`"
        ) from None


def _is_abstract(leaf: object) -> bool:
    return isinstance(leaf, jax.ShapeDtypeStruct)


def _merged(under: Tree, over: Tree) -> Tree:
    """The union of two nested dicts, in which `over` wins wherever it is not None."""
    if not (isinstance(under, Mapping) and isinstance(over, Mapping)):
        return under if over is None else over
    return {name: _merged(under.get(name), over.get(name)) for name in {**under, **over}}
