"""Flax, Equinox and transformers modules as `fn(params, *inputs)`, and their params.

None of those libraries is imported here unless the user's module has done so.
"""

import dataclasses
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jax2tf.cli import calling
from jax2tf.cli.checkpoints import UnnamedArrays
from jax2tf.cli.request import (
    INFERENCE_FLAGS,
    Model,
    Request,
    abstract_inputs,
    needs_weights,
    trace_error,
    vmapped,
)
from jax2tf.cli.weights import (
    Checkpoint,
    describe_array,
    fits,
    is_weight,
    key_of,
    leaves_with_names,
    listing,
    name_of,
)
from jax2tf.errors import InputError


def is_instance(value: Any, module: str, class_name: str) -> bool:
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], class_name, ()))


def is_linen(value: Any) -> bool:
    return is_instance(value, "flax.linen", "Module")


def adapter_for(value: Any) -> Callable[[Any, Any, Request], Model] | None:
    if is_linen(value):
        return _from_linen
    if is_instance(value, "flax.nnx", "Module"):
        return _from_nnx
    # eqx.filter_jit makes a Module out of a plain function.
    if is_instance(value, "equinox", "Module") and not inspect.isfunction(inspect.unwrap(value)):
        return _from_equinox
    if is_instance(value, "transformers.modeling_flax_utils", "FlaxPreTrainedModel"):
        return _from_transformers
    return None


def _method_call(module: Any, request: Request, **supplied: Any) -> tuple[str, calling.Arrange]:
    """The method's name, and how to call it for inference. `supplied` fills required arguments."""
    name = request.method or "__call__"
    method = getattr(module, name, None)
    if not callable(method):
        own = [k for k, v in vars(type(module)).items() if callable(v) and not k.startswith("_")]
        raise InputError(
            f"{type(module).__name__} has no method '{name}'; "
            f"choose one with --method (it defines: {listing(own) or 'no public method'})"
        )
    parameters = calling.parameters_of(method)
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
            request.note(f"passing {flag}={constants[flag]}; change that with --kwarg")
        elif flag in supplied and parameter.default is parameter.empty:
            constants[flag] = supplied[flag]
    label = f"{type(module).__name__}.{name}"
    return name, calling.arrangement(label, parameters, list(request.inputs), constants)


def _source(own_params: Any, request: Request) -> Checkpoint | None:
    """Where a module's weights come from: --params, or else the second half of a pair."""
    source = request.checkpoint
    if source is None and own_params is not None:
        source = Checkpoint(own_params, f"the parameters of {request.name}", request.note)
    return source


def _note_own_weights(request: Request) -> None:
    request.note(
        f"no --params, so the weights are those that {request.name} holds; "
        "they are random unless it loads trained ones itself"
    )


def _from_linen(module: Any, own_params: Any, request: Request) -> Model:
    from flax import linen

    if module.scope is not None:
        module, own_params = module.unbind()
    method, arrange = _method_call(module, request)

    def init(*inputs: Any) -> Any:
        args, kwargs = arrange(inputs)
        return linen.meta.unbox(module.init(jax.random.key(0), *args, method=method, **kwargs))

    def apply(variables: Any, *inputs: Any) -> Any:
        args, kwargs = arrange(inputs)
        return module.apply(variables, *args, method=method, **kwargs)

    expected = jax.eval_shape(init, *abstract_inputs(request))
    for name, leaf in leaves_with_names(expected.get("params")):
        if any(jax.export.is_symbolic_dim(size) for size in leaf.shape):
            raise InputError(
                f"the weight {name} would be {describe_array(leaf)}, which depends on a free "
                "dimension; give that dimension its size in --input"
            )
    source = _source(own_params, request)
    if source is None:
        if jax.tree.leaves(expected):
            raise needs_weights(request, "is a linen module, which holds no weights")
        return Model(apply, {})
    if request.method:
        # init has seen only the submodules that this method uses.
        source = dataclasses.replace(source, ignore_extra=True)
    # Collections that the module only writes to, such as sown losses, need not have been saved.
    model = Model(apply, source.fill(expected, optional=set(expected) - {"params", "batch_stats"}))
    if len(model.params) < len(expected) and trace_error(model, request):
        return Model(apply, source.fill(expected))
    return model


def _named_weights(tree: Any) -> tuple[dict[str, Any], Callable[[dict[str, Any]], Any]]:
    """A tree's weights under readable names, and the function that puts such a dict back."""
    with_paths, structure = jax.tree.flatten_with_path(tree)
    names = ["/".join(key_of(name_of(path))) or "value" for path, _ in with_paths]
    leaves = [leaf for _, leaf in with_paths]
    weights = {name: leaf for name, leaf in zip(names, leaves) if is_weight(leaf)}
    if len(weights) != sum(map(is_weight, leaves)):
        raise InputError("two of the model's weights have names that differ only in / and .")

    def rebuild(values: dict[str, Any]) -> Any:
        return jax.tree.unflatten(
            structure, [values.get(name, leaf) for name, leaf in zip(names, leaves)]
        )

    return weights, rebuild


def _from_nnx(module: Any, own_params: Any, request: Request) -> Model:
    from flax import nnx

    module = nnx.clone(module)
    module.eval()
    method, arrange = _method_call(module, request)
    graph, rngs, *states = nnx.split(module, nnx.RngState, nnx.Param, nnx.BatchStat, ...)
    weights, rebuilders = {}, {}
    for group, state in zip(("params", "batch_stats", "other_variables"), states):
        weights[group], rebuilders[group] = _named_weights(state)

    if source := _source(own_params, request):
        filled = source.fill(weights, optional={"other_variables"})
        if weights["other_variables"] and "other_variables" not in filled:
            kept = listing(weights["other_variables"])
            request.note(f"{source.label} lacks {kept}; keeping the module's own values")
        weights |= filled
    elif weights["params"]:
        _note_own_weights(request)

    def apply(params: Any, *inputs: Any) -> Any:
        args, kwargs = arrange(inputs)
        states = [rebuild(params.get(group, {})) for group, rebuild in rebuilders.items()]
        # Mapping makes new variables, which the call may then change within this trace.
        merged = nnx.merge(graph, jax.tree.map(lambda leaf: leaf, rngs), *states)
        return getattr(merged, method)(*args, **kwargs)

    return Model(apply, {group: found for group, found in weights.items() if found})


def _from_equinox(module: Any, own_params: Any, request: Request) -> Model:
    import equinox as eqx

    stateful = isinstance(own_params, eqx.nn.State)
    tree = (module, own_params) if stateful else module
    source = _source(None if stateful else own_params, request)
    if source is None:
        _note_own_weights(request)
    else:
        if isinstance(source.tree, UnnamedArrays):
            loaded = _fill_in_order(tree, source)
        else:
            loaded = source.fill({"params": tree})["params"]
        # Equinox's layers do not promote, so narrow weights would clash with the inputs.
        tree = jax.tree.map(
            lambda new, old: jnp.asarray(new, old.dtype) if is_weight(old) else new, loaded, tree
        )
    weights, rebuild = _named_weights(eqx.nn.inference_mode(tree))
    state_slot = object()
    supplied = {"key": None, "state": state_slot} if stateful else {"key": None}
    method, arrange = _method_call(module, request, **supplied)

    def apply(params: Any, *inputs: Any) -> Any:
        args, kwargs = arrange(inputs)
        if not stateful:
            return getattr(rebuild(params), method)(*args, **kwargs)
        model, state = rebuild(params)
        args, kwargs = jax.tree.map(lambda x: state if x is state_slot else x, (args, kwargs))
        if not any(x is state for x in (*args, *kwargs.values())):
            kwargs["state"] = state
        return getattr(model, method)(*args, **kwargs)[0]

    model = Model(apply, weights)
    if not request.vmap and trace_error(model, request):
        batched = vmapped(model)
        if not trace_error(batched, request):
            request.note(f"{request.name} takes one example, so it is mapped over the first axis")
            return batched
    return model


def _fill_in_order(tree: Any, source: Checkpoint) -> Any:
    """Reads what equinox.tree_serialise_leaves wrote: every array and Python number, in order."""
    with_paths, structure = jax.tree.flatten_with_path(tree)
    leaves = [leaf for _, leaf in with_paths]
    saved = [
        i for i, x in enumerate(leaves) if is_weight(x) or isinstance(x, int | float | complex)
    ]
    if len(saved) != len(source.tree):
        raise InputError(
            f"{source.label} holds {len(source.tree)} values and the model has {len(saved)}; "
            "the file is truncated, or the model's settings (--build) are not those it was "
            "saved with"
        )
    for index, array in zip(saved, source.tree):
        leaf = leaves[index]
        expected = leaf if is_weight(leaf) else jnp.asarray(leaf)
        if not fits(array, expected):
            raise InputError(
                f"{source.label} does not fit the model: {name_of(with_paths[index][0])} is "
                f"{describe_array(array)}, and the model expects {describe_array(expected)}"
            )
        leaves[index] = array if is_weight(leaf) else type(leaf)(array.item())
    return jax.tree.unflatten(structure, leaves)


def _from_transformers(model: Any, own_params: Any, request: Request) -> Model:
    method, arrange = _method_call(model, request)
    if source := _source(own_params, request):
        shapes = model.params_shape_tree
        if "params" in shapes:
            params = source.fill(shapes)
        else:
            params = source.fill({"params": shapes})["params"]
    else:
        params = model.params
        _note_own_weights(request)

    def apply(params: Any, *inputs: Any) -> Any:
        args, kwargs = arrange(inputs)
        output = getattr(model, method)(*args, params=params, **kwargs)
        return dict(output.items()) if isinstance(output, Mapping) else output

    return Model(apply, params)
