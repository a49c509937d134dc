"""Rewriting what a target lacks into what it has, until it has a kernel for every node."""

import functools
from collections.abc import Collection, Hashable, Iterator

import jax
from jax.errors import InconclusiveDimensionOperation

from jax2tf import dtypes
from jax2tf.decompose import BUILT_IN, decompositions, with_params
from jax2tf.errors import Obstacle, UnsupportedError
from jax2tf.frontend import compat
from jax2tf.frontend.importer import inline_jaxpr, trace_unless_declined
from jax2tf.frontend.trees import Tree
from jax2tf.frontend.unsupported import UNSUPPORTED_PRIMITIVES
from jax2tf.ir import ops
from jax2tf.ir.builder import ANY_OP, Builder, Rewrites, params_key, rewrite, types_of
from jax2tf.ir.extensions import USERS_DECOMPOSITIONS, USERS_RULES
from jax2tf.ir.graph import Graph, Node, Value
from jax2tf.ir.table import AnyFunction, keywords
from jax2tf.ir.target import Target
from jax2tf.passes.loops import lower_scan
from jax2tf.passes.rank import reduce_rank
from jax2tf.passes.widen import skip_rounding, widen

_DEEPEST_REWRITE = 40


def is_legal(node: Node, target: Target) -> bool:
    """Whether the target has a kernel for the node, or the user a rule."""
    return target.has_kernel_for(node) or _users_rule(node, target) is not None


def _users_rule(node: Node, target: Target) -> AnyFunction | None:
    return None if target.translate else next(USERS_RULES.matching(node, target), None)


def legalise(
    graph: Graph, target: Target, cleanup: Rewrites, only: Collection[str] | None = None
) -> Graph:
    """Make every node legal, or raise with all that cannot be. `only` limits it to some ops."""
    legaliser = _Legaliser(target)
    rewrites = Rewrites(cleanup)
    rewrites.on(*(only or [ANY_OP]))(legaliser)
    graph = rewrite(graph, rewrites)
    # Only what the results depend on stands in the way.
    obstacles = [node.params["obstacle"] for node in graph.walk() if node.op == "refused"]
    obstacles += [
        Obstacle("a result", "", _missing_dtype(value, target))
        for value in graph.outputs
        if value.node is None and target.physical(value.dtype) not in target.dtypes
    ]
    if obstacles and not only:
        raise UnsupportedError(target.name, obstacles)
    return graph


class _Legaliser:
    """The rewrite: an illegal node -> its widened form, its decomposition, or `refused`."""

    # It ends a circular decomposition itself, with a refusal.
    deepest_nesting = 2 * _DEEPEST_REWRITE

    def __init__(self, target: Target) -> None:
        self.target = target
        self.inliner = DecompositionInliner()
        self.enclosing: list[str] = []
        self.unrounded: dict[Value, Value] = {}

    def __call__(self, b: Builder, node: Node) -> list[Value] | None:
        if node.op == "refused":
            return None
        if node.op == "scan":
            return None if self.target.has_kernel_for(node) else lower_scan(b, node)
        self.enclosing.append(node.op)
        try:
            return self._legal_form(b, node)
        except NotImplementedError as refusal:
            params = {"obstacle": Obstacle(self.enclosing[0], str(node.source), str(refusal))}
            return b.add("refused", node.inputs, types_of(node.outputs), params, effect=node.effect)
        finally:
            self.enclosing.pop()

    def _legal_form(self, b: Builder, node: Node) -> list[Value] | None:
        target = self.target
        for value in node.inputs + node.outputs:
            if target.physical(value.dtype) not in target.dtypes:
                raise NotImplementedError(_missing_dtype(value, target))
        if node.op in UNSUPPORTED_PRIMITIVES and not (
            USERS_RULES[node.op] or USERS_DECOMPOSITIONS[node.op]
        ):
            raise NotImplementedError(UNSUPPORTED_PRIMITIVES[node.op])
        if len(self.enclosing) > _DEEPEST_REWRITE:
            raise NotImplementedError(f"its decomposition leads back to itself, through {node.op}")
        is_original = len(self.enclosing) == 1
        if is_original and (wide := skip_rounding(b, node, self.unrounded)):
            return [wide]
        if (translated := self._translated(b, node)) is not None:
            return translated
        if is_legal(node, target):
            rule, schema = _users_rule(node, target), ops.KERNELS.get(node.op)
            known = {*schema.params, *schema.optional} if schema else set()
            _check_params(node, keywords(rule) if rule else known)
            return reduce_rank(b, node, target.max_rank)
        by_compiler = target.by_compiler if node.primitive else None
        if by_compiler and _has_unstable_ties(node):
            return by_compiler(b, node)
        if (widened := widen(b, node, target, self.unrounded)) is not None:
            return widened
        try:
            return self._decomposed(b, node)
        except NotImplementedError:
            if not by_compiler:
                raise
        return by_compiler(b, node)

    def _translated(self, b: Builder, node: Node) -> list[Value] | None:
        """A user's TensorFlow code as JAX code, on a target that cannot run TensorFlow."""
        # A rule for `sin` may well use a sine.
        if not self.target.translate or node.op in self.enclosing[:-1]:
            return None
        function = self.target.translate(node, self.target)
        return self.inliner.inline(b, node, functools.partial(function)) if function else None

    def _candidates(self, node: Node) -> Iterator[functools.partial[Tree]]:
        for function in decompositions(node, self.target):
            _check_params(node, keywords(function))
            yield with_params(function, node, self.target)
        original = node.primitive
        if original and (lowering := compat.lowering_in_jax(original.primitive)):
            yield functools.partial(lowering, **original.params)

    def _decomposed(self, b: Builder, node: Node) -> list[Value]:
        for candidate in self._candidates(node):
            if (results := self.inliner.inline(b, node, candidate)) is not None:
                return results
        dtype = f" of {ops.computation_dtype(node)}" if node.inputs else ""
        raise NotImplementedError(
            f"{self.target.name} has no op for {node.op}{dtype}; {_advice(node, self.target)}"
        )


class DecompositionInliner:
    """Replaces nodes with JAX functions, each traced once for the same parameters and types."""

    def __init__(self) -> None:
        self.traces: dict[Hashable, compat.Jaxpr | None] = {}

    def inline(
        self, b: Builder, node: Node, candidate: functools.partial[Tree]
    ) -> list[Value] | None:
        """The results of the function on the node's operands, or None if it declines."""
        if (jaxpr := self._trace(candidate, node)) is None:
            return None
        results = inline_jaxpr(b, jaxpr, node.inputs)
        return [_with_shape(b, node, got, want) for got, want in zip(results, node.outputs)]

    def _trace(self, candidate: functools.partial[Tree], node: Node) -> compat.Jaxpr | None:
        values = node.inputs + node.outputs
        params = params_key(candidate.keywords)
        key = (candidate.func, candidate.args, params, *types_of(values))
        if params is not None and key in self.traces:
            return self.traces[key]

        wide = any(value.dtype.itemsize > 4 and value.dtype != dtypes.COMPLEX64 for value in values)
        # Our own counters and indices stay 32 bits wide wherever the data allows.
        holds_jaxpr = any("jaxpr" in name for name in node.params)
        try:
            with jax.enable_x64(wide or (holds_jaxpr and compat.x64_is_on())):
                jaxpr = trace_unless_declined(candidate, node.inputs, node.outputs)
        except InconclusiveDimensionOperation as error:
            raise NotImplementedError(
                f"it needs to know more about a dynamic dimension ({str(error).splitlines()[0]}); "
                "give that dimension a fixed size, or add a constraint"
            ) from None
        self.traces[key] = jaxpr
        return jaxpr


def _has_unstable_ties(node: Node) -> bool:
    """Whether it is an unstable sort, whose order of equal keys only XLA can reproduce."""
    params = node.params
    return node.op == "sort" and not params["is_stable"] and len(node.inputs) > params["num_keys"]


def _check_params(node: Node, known: Collection[str]) -> None:
    """Refuse unknown parameters, so that one that a later JAX adds is never ignored."""
    if unknown := sorted(set(node.params) - set(known)):
        raise NotImplementedError(
            f"its parameters {unknown} are unknown to its rule; "
            "upgrade jax2tf, or use native_serialization=True"
        )


def _with_shape(b: Builder, node: Node, got: Value, want: Value) -> Value:
    """A decomposition's result, with the shape that the node's own result has."""
    if node.op in ops.ELEMENTWISE:
        return b.broadcast(got, want.shape)
    # Equal sizes can be spelled as different symbolic expressions.
    spelling_differs = got.ndim == want.ndim and all(
        x == y or not (isinstance(x, int) and isinstance(y, int))
        for x, y in zip(got.shape, want.shape)
    )
    return b.reshape(got, want.shape) if spelling_differs else got


def _missing_dtype(value: Value, target: Target) -> str:
    elsewhere = f", or export a {target.larger_format}"
    if value.dtype in dtypes.COMPLEX:
        advice = "compute on the real and imaginary parts" + elsewhere
    elif value.dtype in dtypes.STANDARD | dtypes.FLOAT8:
        advice = "use a 32-bit type (turn jax_enable_x64 off)" + elsewhere
    else:
        advice = "convert it to a wider type, or use native_serialization=True"
    return f"{target.name} has no {value.dtype}; {advice}"


def _advice(node: Node, target: Target) -> str:
    if target.larger_format and (node.op in ops.KERNELS or BUILT_IN[node.op]):
        return f"a {target.larger_format} export can hold it"
    return (
        "convert(enable_xla=True) would run it as StableHLO, "
        "or give it a meaning with jax2tf.decomposition"
    )
