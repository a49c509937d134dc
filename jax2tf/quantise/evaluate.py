"""Running a lowered graph node by node, so that calibration can observe every value in it.

Common ops run in NumPy, which needs no compilation for each shape. Any other is run by JAX's own
primitive, or decomposed into those ops, as for a runtime that lacks it.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping, Sequence

import jax
import numpy as np
from jax import lax
from scipy import special

from jax2tf import dims
from jax2tf.ir.builder import Rewrites
from jax2tf.ir.graph import Graph, Node, Value
from jax2tf.ir.target import Feature, Target
from jax2tf.passes.canonical import CANONICAL
from jax2tf.passes.evaluate import NUMPY_OPS
from jax2tf.passes.legalise import legalise

# Called with each value and its array, on every step of a loop.
Observer = Callable[[Value, np.ndarray], None]
# Takes a node's operands and parameters. Several results come as a list.
_Op = Callable[..., object]
_IMAGES = ("NHWC", "HWIO", "NHWC")
_EXACT = lax.Precision.HIGHEST


@functools.partial(jax.jit, static_argnames=("strides", "dilations", "padding"))
def _convolve(
    x: jax.Array,
    weights: jax.Array,
    strides: Sequence[int],
    dilations: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
) -> jax.Array:
    axes = _IMAGES if x.ndim == 4 else ("NDHWC", "DHWIO", "NDHWC")
    groups = x.shape[-1] // weights.shape[-2]
    return lax.conv_general_dilated(
        x, weights, strides, padding, None, dilations, axes, groups, precision=_EXACT
    )


def _convolve_transposed(
    shape: Sequence[int], x: np.ndarray, weights: np.ndarray, strides: Sequence[int], padding: str
) -> np.ndarray:
    forward = functools.partial(
        _convolve, weights=weights, strides=strides, dilations=(1, 1), padding=padding
    )
    return np.asarray(jax.linear_transpose(forward, jax.ShapeDtypeStruct(shape, x.dtype))(x)[0])


def _pool(
    start: float,
    join: _Op,
    x: np.ndarray,
    sizes: Sequence[int],
    strides: Sequence[int],
    padding: str,
) -> np.ndarray:
    return np.asarray(lax.reduce_window(x, start, join, (1, *sizes, 1), (1, *strides, 1), padding))


def _window(starts: np.ndarray, shape: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(start, start + size) for start, size in zip(starts, shape))


def _updated(
    x: np.ndarray, place: np.ndarray | tuple[slice, ...], update: np.ndarray
) -> np.ndarray:
    (x := x.copy())[place] = update
    return x


def _segment_sum(shape: Sequence[int], updates: np.ndarray, rows: np.ndarray) -> np.ndarray:
    np.add.at(total := np.zeros(shape, updates.dtype), rows, updates)
    return total


def _running(function: _Op, x: np.ndarray, axis: int, reverse: bool) -> object:
    order = (axis,) * reverse
    return np.flip(np.asarray(function(np.flip(x, order), axis)), order)


_SAME_IN_NUMPY = """
    floor_mod:mod right_shift ceil tanh sin cos tan asin acos atan atan2 expm1 log1p pow
    finite_exp:exp finite_log:log finite_sqrt:sqrt small_sin:sin small_cos:cos bias_add:add"""
_REDUCTIONS = (
    "reduce_sum:sum reduce_prod:prod reduce_and:all reduce_or:any largest:max smallest:min mean"
)


def _in_numpy(table: str) -> dict[str, _Op]:
    return {pair.split(":")[0]: getattr(np, pair.split(":")[-1]) for pair in table.split()}


_FUNCTIONS: dict[str, _Op] = {
    **NUMPY_OPS,
    **_in_numpy(_SAME_IN_NUMPY),
    **{op: lambda x, axes, f=f: f(x, axes) for op, f in _in_numpy(_REDUCTIONS).items()},
    **{op: functools.partial(_running, f) for op, f in _in_numpy("cumsum cumprod").items()},
    "cast": np.asarray,
    "rem": np.fmod,
    "is_finite": np.isfinite,
    "erf": special.erf,
    "erfc": special.erfc,
    "trunc_div": lambda x, y: (x - np.fmod(x, y)) // y,
    "round": lambda x, rounding_method: np.rint(x),
    "finite_rsqrt": NUMPY_OPS["rsqrt"],
    "logistic": special.expit,
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "hard_swish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "gelu": lambda x, approximate: (
        x
        * (
            (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x * x * x))) / 2
            if approximate
            else special.ndtr(x)
        )
    ),
    **dict.fromkeys(("softmax", "loose_softmax"), lambda x: special.softmax(x, -1)),
    "matmul": lambda a, b, transpose_a, transpose_b: (
        (a.mT if transpose_a else a) @ (b.mT if transpose_b else b)
    ),
    "conv2d": _convolve,
    "conv3d": _convolve,
    "depthwise_conv2d": lambda x, w, **window: _convolve(
        x, w.reshape(*w.shape[:2], 1, -1), **window
    ),
    "max_pool": functools.partial(_pool, -np.inf, lax.max),
    "avg_pool": lambda x, **window: (
        _pool(0.0, lax.add, x, **window) / _pool(0.0, lax.add, np.ones_like(x), **window)
    ),
    "split": lambda x, sizes, axis: np.split(x, np.cumsum(sizes[:-1], dtype=int), axis),
    "update_slice": lambda x, starts, update: _updated(x, _window(starts, update.shape), update),
    "set_rows": _updated,
    "pad_edges": lambda x, value, padding: np.pad(x, padding, constant_values=value),
    "take_rows": operator.getitem,
    "arg_extreme": lambda x, axis, largest: (np.argmax if largest else np.argmin)(x, axis),
    "bitcast_convert_type": lambda x, new_dtype: x.view(new_dtype),
    "dim_as_value": lambda dim: dim,
    "check": lambda failed, code, messages: [],
}
# These take the result's shape first.
_TO_SHAPE: dict[str, _Op] = {
    "reshape": lambda shape, x: x.reshape(shape),
    "broadcast": lambda shape, x: np.broadcast_to(x, shape),
    "slice_at": lambda shape, x, starts: x[_window(starts, shape)],
    "range": lambda shape: np.arange(*shape),
    "top": lambda shape, x: list(lax.top_k(x, shape[-1])),
    "segment_sum": _segment_sum,
    "conv2d_transpose": _convolve_transposed,
}


class Evaluator:
    """Runs graphs that were lowered for `target`, and shows `observe` each value."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._own_target = dataclasses.replace(
            target,
            name="calibration",
            kernels=dict.fromkeys([*_FUNCTIONS, *_TO_SHAPE, "if", "while"], target.dtypes),
            limits={},
            features=frozenset(Feature),
        )
        self._ends: dict[Graph, dict[Node, list[Value]]] = {}
        self._decompositions: dict[Node, Graph] = {}

    def __call__(
        self,
        graph: Graph,
        inputs: Sequence[np.ndarray],
        sizes: Mapping[str, int],
        observe: Observer,
    ) -> list[np.ndarray]:
        self._sizes, self._observe = sizes, observe
        self._arrays: dict[Value, np.ndarray] = {}
        wide = any(x.dtype.itemsize > 4 for x in inputs)
        with np.errstate(all="ignore"), jax.enable_x64(wide):
            return self._run(graph, inputs)

    def _read(self, value: Value) -> np.ndarray:
        if value.const is None:
            return self._arrays[value]
        return value.const.astype(self._target.physical(value.dtype), copy=False)

    def _bind(self, values: Sequence[Value], arrays: Sequence[object]) -> None:
        for value, array in zip(values, arrays, strict=True):
            array = np.asarray(array).astype(self._target.physical(value.dtype), copy=False)
            self._arrays[value] = array
            self._observe(value, array)

    def _run(self, graph: Graph, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        if graph not in self._ends:
            self._ends[graph] = _last_uses(graph)
        self._bind(graph.inputs, inputs)
        for node in graph.nodes:
            results = self._results(node, list(map(self._read, node.inputs)))
            self._bind(node.outputs, results if isinstance(results, list) else [results])
            for value in self._ends[graph].get(node, ()):
                del self._arrays[value]
        return list(map(self._read, graph.outputs))

    def _results(self, node: Node, operands: list[np.ndarray]) -> object:
        if node.op == "if":
            return self._run(node.regions[not operands[0]], [])
        if node.op == "while":
            while self._run(node.regions[0], operands)[0]:
                operands = self._run(node.regions[1], operands)
            return operands
        if node.op == "scan":
            return self._scan(node, operands)
        if node.op not in self._own_target.kernels:
            if node.primitive:
                return list(node.primitive.on_data(*operands))
            return self._run(self._decomposed(node), operands)
        params = {name: self._static(value) for name, value in node.params.items()}
        if node.op in _TO_SHAPE:
            return _TO_SHAPE[node.op](self._static(node.output.shape), *operands, **params)
        return _FUNCTIONS[node.op](*operands, **params)

    def _scan(self, node: Node, operands: list[np.ndarray]) -> list[np.ndarray]:
        carried, order = node.params["num_carry"], -1 if node.params["reverse"] else 1
        state, rows = operands[:carried], []
        for step in range(dims.evaluate(node.params["length"], self._sizes))[::order]:
            results = self._run(node.regions[0], state + [x[step] for x in operands[carried:]])
            state = results[:carried]
            rows.append(results[carried:])
        return state + [np.stack(each) for each in zip(*rows[::order])]

    def _decomposed(self, node: Node) -> Graph:
        if node not in self._decompositions:
            inputs = [Value(x.shape, x.dtype) for x in node.inputs]
            alone = Graph(inputs, [dataclasses.replace(node, inputs=inputs)], node.outputs)
            self._decompositions[node] = legalise(alone, self._own_target, Rewrites(CANONICAL))
        return self._decompositions[node]

    def _static(self, param: dims.Dim) -> object:
        """The parameter, with numbers in the place of dynamic dimensions."""
        if isinstance(param, tuple | list):
            return tuple(map(self._static, param))
        return dims.evaluate(param, self._sizes) if jax.export.is_symbolic_dim(param) else param


def _last_uses(graph: Graph) -> dict[Node, list[Value]]:
    """By node, the region's own values that nothing after it reads."""
    alive = {y for node in graph.nodes for y in node.outputs} - set(graph.outputs)
    ends = {}
    for node in reversed(graph.nodes):
        touched = {*node.operands(), *node.outputs}
        ends[node] = list(touched & alive)
        alive -= touched
    return ends
