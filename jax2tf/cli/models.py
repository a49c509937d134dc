"""Turns whatever MODULE:NAME stands for into one function, `fn(params, *inputs)`, and its params.

Flax, Equinox and transformers are never imported here unless the user's module has done so.
"""

import dataclasses
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax2tf.cli import calling
from jax2tf.cli.checkpoints import Note, UnnamedArrays
from jax2tf.cli.failures import summary
from jax2tf.cli.layouts import layouts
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
from jax2tf.specs import InputSpec

_INFERENCE_FLAGS = {
    "train": False,
    "training": False,
    "is_training": False,
    "deterministic": True,
    "use_running_average": True,
    "inference": True,
}
_SEED_PARAMETERS = {"rngs", "rng", "key"}
_WEIGHT_PARAMETERS = {"params", "variables", "weights"}
_MAX_FACTORY_DEPTH = 4


class Model(NamedTuple):
    fn: Callable[..., Any]
    params: Any


@dataclasses.dataclass(frozen=True)
class Request:
    """What the command line says about the model."""

    name: str
    inputs: Mapping[str, InputSpec]
    note: Note
    checkpoint: Checkpoint | None = None
    build: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    constants: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    method: str | None = None
    vmap: bool = False


def load_model(found: Any, request: Request) -> Model:
    found, seeded = _run_factories(found, request)
    own_params = None
    if isinstance(found, tuple | list) and len(found) == 2:
        found, own_params = found
        if callable(own_params) and not _adapter(own_params):
            found, own_params = own_params, None  # The (init, apply) of Haiku and stax.
    elif hasattr(found, "apply_fn") and hasattr(found, "params"):
        found, own_params = found.apply_fn, found
        if not _is_linen(getattr(found, "__self__", None)):
            own_params = own_params.params
    if _is(found, "flax.nnx", "GraphDef") and own_params is not None:
        found, own_params = sys.modules["flax.nnx"].merge(found, own_params), None
    if inspect.ismethod(found) and _adapter(found.__self__):
        if found.__name__ not in ("apply", "__call__"):
            request = dataclasses.replace(request, method=found.__name__)
        found = found.__self__
    elif isinstance(found, tuple) and callable(getattr(found, "apply", None)):
        found = found.apply  # type: ignore[attr-defined]

    adapter = _adapter(found) or _from_function
    if adapter is _from_function and not callable(found):
        raise InputError(
            f"{request.name} gives a {type(found).__name__}; it must be a function, a Flax, "
            "Equinox or transformers model, a (model, params) pair, or a factory of one"
        )
    if seeded and request.checkpoint is None:
        raise _needs_weights(request, "would be built with random weights")
    model = adapter(found, own_params, request)
    if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(model.params)):
        raise _needs_weights(request, "has shapes in place of weights")
    return _vmapped(model) if request.vmap else model


def _is(value: Any, module: str, class_name: str) -> bool:
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], class_name, ()))


def _is_linen(value: Any) -> bool:
    return _is(value, "flax.linen", "Module")


def _adapter(value: Any) -> Callable[[Any, Any, Request], Model] | None:
    if _is_linen(value):
        return _from_linen
    if _is(value, "flax.nnx", "Module"):
        return _from_nnx
    # eqx.filter_jit makes a Module out of a plain function.
    if _is(value, "equinox", "Module") and not inspect.isfunction(inspect.unwrap(value)):
        return _from_equinox
    if _is(value, "transformers.modeling_flax_utils", "FlaxPreTrainedModel"):
        return _from_transformers
    return None


def _needs_weights(request: Request, because: str) -> InputError:
    return InputError(f"{request.name} {because}; give its checkpoint with --params")


def _run_factories(found: Any, request: Request) -> tuple[Any, bool]:
    """Calls classes and factories. Also says whether one needed a random seed from us."""
    build, seeded = dict(request.build), False
    for _ in range(_MAX_FACTORY_DEPTH):
        if not callable(found) or _adapter(found):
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


def _seed(parameter: str) -> Any:
    if parameter == "rngs" and "flax.nnx" in sys.modules:
        return sys.modules["flax.nnx"].Rngs(0)
    return jax.random.key(0)


def _abstract_inputs(request: Request) -> list[jax.ShapeDtypeStruct]:
    """The inputs as the model sees them, which under --vmap is one example of each."""
    if request.vmap and not all(spec.shape for spec in request.inputs.values()):
        raise InputError("--vmap maps over the first axis of every input, so none can be a scalar")
    return [
        jax.ShapeDtypeStruct(spec.shape[request.vmap :], jax.dtypes.canonicalize_dtype(spec.dtype))
        for spec in request.inputs.values()
    ]


def _trace_error(model: Model, request: Request) -> Exception | None:
    inputs = _abstract_inputs(request)
    try:
        jax.eval_shape(model.fn, model.params, *inputs)
    except Exception as error:
        return error
    return None


def _vmapped(model: Model) -> Model:
    def batched(params: Any, *inputs: Any) -> Any:
        return jax.vmap(lambda *example: model.fn(params, *example))(*inputs)

    return Model(batched, model.params)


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
        if flag in _INFERENCE_FLAGS and parameter.default is not _INFERENCE_FLAGS[flag]:
            constants[flag] = _INFERENCE_FLAGS[flag]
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

    expected = jax.eval_shape(init, *_abstract_inputs(request))
    for name, leaf in leaves_with_names(expected.get("params")):
        if any(jax.export.is_symbolic_dim(size) for size in leaf.shape):
            raise InputError(
                f"the weight {name} would be {describe_array(leaf)}, which depends on a free "
                "dimension; give that dimension its size in --input"
            )
    source = _source(own_params, request)
    if source is None:
        if jax.tree.leaves(expected):
            raise _needs_weights(request, "is a linen module, which holds no weights")
        return Model(apply, {})
    if request.method:
        # init has seen only the submodules that this method uses.
        source = dataclasses.replace(source, ignore_extra=True)
    # Collections that the module only writes to, such as sown losses, need not have been saved.
    model = Model(apply, source.fill(expected, optional=set(expected) - {"params", "batch_stats"}))
    if len(model.params) < len(expected) and _trace_error(model, request):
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
    if not request.vmap and _trace_error(model, request):
        batched = _vmapped(model)
        if not _trace_error(batched, request):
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


def _from_function(function: Any, own_params: Any, request: Request) -> Model:
    if request.method:
        if not callable(getattr(function, request.method, None)):
            raise InputError(f"{request.name} has no method '{request.method}'; drop --method")
        function = getattr(function, request.method)
    parameters = calling.parameters_of(function)
    takes_params = request.checkpoint is not None or own_params is not None
    names = list(request.inputs)
    if takes_params:
        names.insert(0, _weights_parameter(parameters, request))
    else:
        _check_takes_no_weights(parameters, request)
    arrange = calling.arrangement(request.name, parameters, names, request.constants)

    def apply(params: Any, *inputs: Any) -> Any:
        args, kwargs = arrange((params, *inputs) if takes_params else inputs)
        return function(*args, **kwargs)

    if request.checkpoint is None:
        return Model(apply, {} if own_params is None else own_params)
    if own_params is None:
        return _with_accepted_layout(apply, request.checkpoint, request)
    if isinstance(own_params, Mapping) and "params" in own_params:
        return Model(apply, request.checkpoint.fill(own_params))
    return Model(apply, request.checkpoint.fill({"params": own_params})["params"])


def _weights_parameter(parameters: list[inspect.Parameter], request: Request) -> str:
    """The parameter called params or variables, or else the first."""
    if calling.takes_any_positional(parameters[:1]):
        return "the weights"
    names = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    name = next(iter([n for n in names if n in ("params", "variables")] or names), None)
    has_room = len(names) > len(request.inputs) or len(names) < len(parameters)
    if name is None or name in request.inputs or name in request.constants or not has_room:
        raise InputError(
            f"{request.name} takes ({', '.join(names)}), which leaves no place for the weights; "
            "it is called as fn(params, *inputs)"
        )
    return name


def _check_takes_no_weights(parameters: list[inspect.Parameter], request: Request) -> None:
    absent = calling.required(parameters, {*request.constants, *request.inputs})
    if absent and absent[0] in _WEIGHT_PARAMETERS and absent[0] == parameters[0].name:
        raise _needs_weights(request, f"takes '{absent[0]}'")
    needed = calling.required(parameters, {*request.constants, *_INFERENCE_FLAGS})
    if len(needed) == len(request.inputs) + 1 and needed[0] not in request.inputs:
        raise InputError(
            f"{request.name} takes ({', '.join(needed)}), one more than is given; if {needed[0]} "
            "is its weights, add --params, and otherwise add an --input or a --kwarg"
        )


def _with_accepted_layout(
    apply: Callable[..., Any], checkpoint: Checkpoint, request: Request
) -> Model:
    errors = []
    for changes, params in layouts(checkpoint):
        error = _trace_error(Model(apply, params), request)
        if error is None:
            if changes:
                request.note(f"{request.name} gets {checkpoint.label} with {'; '.join(changes)}")
            return Model(apply, params)
        errors.append(error)
    # A layout that got past the look-ups has the error that the user needs to see.
    error = min(errors, key=_is_lookup_failure, default=None)
    held = listing(f"{'/'.join(k)} {describe_array(v)}" for k, v in checkpoint.arrays().items())
    cause = f": {summary(error)}" if error else ""
    raise InputError(
        f"{request.name} fails on {checkpoint.label}{cause}\nThe checkpoint holds {held}."
    ) from error


def _is_lookup_failure(error: Exception) -> bool:
    name = type(error).__name__
    return (
        isinstance(error, LookupError | AttributeError)
        or "NotFound" in name
        or "InvalidVariables" in name
        or any(kind in str(error) for kind in ("list indices", "'dict'", "'str'"))
    )
