"""One function of an export, traced, with names for its inputs and outputs."""

import dataclasses
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import tensorflow as tf

from jax2tf import dims
from jax2tf.arguments import plain_containers
from jax2tf.errors import InputError
from jax2tf.exporting.binding import takes_keywords
from jax2tf.frontend import compat
from jax2tf.frontend.importer import import_jaxpr, physical, physical_array
from jax2tf.ir.builder import Builder, Result
from jax2tf.ir.graph import Graph, prune
from jax2tf.program import trace_flat
from jax2tf.specs import parse_inputs

Feeds = dict[str, np.ndarray]
DEFAULT_SIGNATURE = "serving_default"


@dataclasses.dataclass(frozen=True)
class Signature:
    """A further function of the same weights. The fields are as `export`'s arguments."""

    fn: Callable[..., Any]
    inputs: Mapping[str, Any]
    _: dataclasses.KW_ONLY
    constraints: Sequence[str] = ()
    examples: Sequence[Mapping[str, Any]] = ()
    preprocess: Any = None
    postprocess: Callable[[Any], Any] | None = None


def path_name(path: Sequence[Any], separator: str) -> str:
    return jax.tree_util.keystr(tuple(path), simple=True, separator=separator)


def _names_and_roles(params: Any) -> Iterator[tuple[str, bool]]:
    """For each leaf, its name, and whether Flax would train it rather than keep it as state."""
    nnx = sys.modules.get("flax.nnx")

    def is_box(node: Any) -> bool:
        return nnx is not None and isinstance(node, nnx.Variable)

    nodes = jax.tree_util.tree_leaves_with_path(params, is_leaf=is_box)
    collections = [path_name(path[:1], "") for path, _ in nodes]
    is_flax = "params" in collections
    for (path, node), collection in zip(nodes, collections):
        if nnx is not None and is_box(node):
            learned = isinstance(node, nnx.Param)
        else:
            learned = collection == "params" if is_flax else collection != "batch_stats"
        for inner, _ in jax.tree_util.tree_leaves_with_path(node):
            yield path_name(path + inner[1:], "/") or "params", learned


class Parameters:
    """The arrays in a tree of parameters. Its other leaves are constants of the program."""

    def __init__(self, params: Any) -> None:
        params = plain_containers(params)
        self._tree: Any
        paths, self._tree = jax.tree_util.tree_flatten_with_path(params)
        self._leaves = [leaf.numpy() if tf.is_tensor(leaf) else leaf for _, leaf in paths]
        if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in self._leaves):
            raise InputError("params holds shapes without values; initialise or restore it first")
        self._places = [
            i for i, leaf in enumerate(self._leaves) if isinstance(leaf, np.ndarray | jax.Array)
        ]
        roles = list(_names_and_roles(params))
        self.names = [roles[i][0] for i in self._places]
        self.learned = [roles[i][1] for i in self._places]
        self.arrays = [self._leaves[i] for i in self._places]

    def with_arrays(self, arrays: Sequence[Any]) -> Any:
        replaced = dict(zip(self._places, arrays, strict=True))
        return self._tree.unflatten(replaced.get(i, leaf) for i, leaf in enumerate(self._leaves))

    def arrays_of(self, params: Any) -> list[Any]:
        leaves = self._tree.flatten_up_to(params)
        return [leaves[i] for i in self._places]

    def host_arrays(self) -> list[np.ndarray]:
        avals = map(jax.typeof, self.arrays)
        return [
            np.asarray(physical_array(x, a), physical(a)[1]) for x, a in zip(self.arrays, avals)
        ]


def output_names(outputs: Any) -> list[str]:
    """Dictionary keys and field names; "output" for a lone array, "output_0" in a tuple."""
    names = []
    for path, _ in jax.tree_util.tree_leaves_with_path(outputs):
        name = re.sub(r"[^\w.\-/]", "_", path_name(path, "_"), flags=re.ASCII)
        names.append(name if name[:1].isalpha() else f"output_{name}".rstrip("_"))
    if len(set(names)) < len(names):
        twice = sorted({name for name in names if names.count(name) > 1})
        raise InputError(f"several outputs would be named {twice}; give them distinct keys")
    if not names:
        raise InputError("the function returns no arrays, so there is nothing to export")
    return names


def _with_field_names(outputs: Any) -> Any:
    """Mappings and dataclasses as dicts: some flatten without their names, or not at all."""

    def is_named(node: Any) -> bool:
        is_record = dataclasses.is_dataclass(node) or isinstance(node, Mapping)
        return is_record and type(node) is not dict

    def as_dict(node: Any) -> Any:
        if not is_named(node):
            return node
        if isinstance(node, Mapping):
            return _with_field_names(dict(node))
        fields = [f.name for f in dataclasses.fields(node) if f.metadata.get("pytree_node", True)]
        return _with_field_names({name: getattr(node, name) for name in fields})

    return jax.tree.map(as_dict, outputs, is_leaf=is_named)


class Entry:
    def __init__(self, name: str, signature: Signature, parameters: Parameters) -> None:
        self.name, self.signature, self.parameters = name, signature, parameters
        given = signature.inputs
        self._key_impls = {
            name: impl
            for name, value in (given.items() if isinstance(given, Mapping) else ())
            if (impl := compat.key_impl(value))
        }
        if self._key_impls:
            keys = {name: jax.ShapeDtypeStruct(*physical(given[name])) for name in self._key_impls}
            given = {**given, **keys}
        specs = parse_inputs(given, signature.constraints)
        self._by_name = takes_keywords(signature.fn, list(specs))
        # Without x64, JAX computes in 32 bits whatever it is given.
        self.inputs: dict[str, Result] = {
            name: (spec.shape, np.dtype(jax.dtypes.canonicalize_dtype(spec.dtype)))
            for name, spec in specs.items()
        }
        self.warnings = [
            f"input {name} is {self.inputs[name][1]} and not {spec.dtype}, as jax_enable_x64 is off"
            for name, spec in specs.items()
            if spec.dtype != self.inputs[name][1] and spec.example is None
        ]
        self.given_arrays = {
            n: spec.example for n, spec in specs.items() if spec.example is not None
        }
        abstract = [jax.ShapeDtypeStruct(*result) for result in self.inputs.values()]
        self.jaxpr, results = trace_flat(self.call, [abstract, parameters.arrays])
        self.outputs = dict(zip(output_names(results), map(physical, self.jaxpr.out_avals)))
        self.output_tree: Any = jax.tree.structure(results)

    def call(self, inputs: Sequence[Any], arrays: Sequence[Any]) -> Any:
        typed = [
            jax.random.wrap_key_data(x, impl=self._key_impls[name])
            if name in self._key_impls
            else x
            for name, x in zip(self.inputs, inputs)
        ]
        args, kwargs = ([], dict(zip(self.inputs, typed))) if self._by_name else (typed, {})
        params = self.parameters.with_arrays(arrays)
        return _with_field_names(self.signature.fn(params, *args, **kwargs))

    def frozen_graph(self) -> Graph:
        """The imported graph, with the parameters as constants."""
        builder = Builder()
        inputs = [builder.input(*result) for result in self.inputs.values()]
        weights = [builder.constant(array) for array in self.parameters.host_arrays()]
        outputs = builder.inline(import_jaxpr(self.jaxpr), inputs + weights)
        return prune(builder.finish(inputs, outputs))

    def tensor_specs(self, physical_dtype: Callable[[np.dtype], np.dtype]) -> list[tf.TensorSpec]:
        return [
            tf.TensorSpec(
                [n if dims.is_static(n) else None for n in shape], physical_dtype(dtype), name
            )
            for name, (shape, dtype) in self.inputs.items()
        ]

    def describe(self, physical_dtype: Callable[[np.dtype], np.dtype]) -> dict[str, dict[str, str]]:
        return {
            side: {
                name: f"{physical_dtype(dtype)}[{','.join(map(str, shape))}]"
                for name, (shape, dtype) in results.items()
            }
            for side, results in (("inputs", self.inputs), ("outputs", self.outputs))
        }
