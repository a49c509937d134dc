"""The user's `step`, as a function of flat weights and a flat cache that computes in float32."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax2tf import dims, dtypes
from jax2tf.errors import InputError, Jax2TfError, listing, summary
from jax2tf.frontend import compat
from jax2tf.frontend.compat_float32 import in_float32, is_half, widened
from jax2tf.frontend.entry import Signature
from jax2tf.frontend.importer import trace_flat
from jax2tf.frontend.parameters import Parameters
from jax2tf.frontend.trees import Tree, in_order_of, path_name
from jax2tf.loading.signatures import as_functions

_CONTRACT = "step(params, cache, tokens[1,T], positions[1,T]) returns (logits[1,T,V], cache)"
# The arrays of a cache that a step changes.
Leaves = list[Tree]


class Untraceable(InputError):
    """The step raises an error on this many tokens."""


class Step:
    """Traces the step once for each number of tokens, and checks what it returns.

    `names` and `initial` are of the cache's leaves that it changes. The others are constants.
    """

    def __init__(self, fn: Tree, params: Tree, cache: Tree, note: Callable[[str], None]) -> None:
        if not callable(fn):
            raise InputError(f"step is a {type(fn).__name__}, and no function: {_CONTRACT}")
        one = Signature(fn, {"tokens": "int32[1,1]", "positions": "int32[1,1]"})
        signatures, params = as_functions({"step": one}, params, cache, note)
        self._fn, self.parameters = signatures["step"].fn, Parameters(params)
        self._cache, self._jaxprs = cache, dict[tuple[int, object], compat.Jaxpr]()
        given = _named_leaves(cache)
        self._all_names, self._all = list(given), [_as_array(*pair) for pair in given.items()]
        jaxpr = self.jaxpr(1).jaxpr
        self.vocab_size: int = jaxpr.outvars[0].aval.shape[-1]
        old, new = jaxpr.invars[len(jaxpr.invars) - len(given) :], jaxpr.outvars[1:]
        self._changed = [i for i, (x, y) in enumerate(zip(old, new)) if x is not y]
        if not self._changed:
            raise InputError(
                "the step returns its cache as it was, so each token would be read without those "
                "before it; return the new cache, with these tokens' keys and values in it. If "
                "a module holds them, split them off, as nnx.split(model, nnx.Cache, ...) does"
            )
        if keys := [self._all_names[i] for i in self._changed if compat.key_impl(self._all[i])]:
            raise InputError(
                f"the step draws random numbers from {listing(keys)}; turn dropout off, and "
                "return logits in the place of a sampled token"
            )
        self.names = [self._all_names[i] for i in self._changed]
        self._all = [_in_float32(x) for x in self._all]
        self.initial: list[np.ndarray] = [self._all[i] for i in self._changed]

    def __call__(
        self, weights: Sequence[ArrayLike], cache: Leaves, tokens: jax.Array, start: ArrayLike
    ) -> tuple[jax.Array, Leaves]:
        """Read tokens[1,T] from position `start` on. Returns logits[1,T,V] and the new cache."""
        count, changed = tokens.shape[1], dict(zip(self._changed, cache, strict=True))
        positions = (start + jnp.arange(count, dtype=np.int32))[None]
        leaves = [changed.get(i, x) for i, x in enumerate(self._all)]
        arguments = [tokens, positions, *map(widened, weights), *leaves]
        logits, *new = compat.evaluate(self.jaxpr(count), *arguments)
        return logits, [new[i] for i in self._changed]

    def jaxpr(self, count: int) -> compat.Jaxpr:
        """The step on `count` tokens: (tokens, positions, *weights, *cache) -> (logits, *cache)."""
        if (key := (count, jax.config.jax_default_matmul_precision)) not in self._jaxprs:
            ids = jax.ShapeDtypeStruct((1, count), np.int32)
            leaves = [_as_array(*pair) for pair in _named_leaves(self._cache).items()]
            try:
                jaxpr, _ = trace_flat(self._call, [ids, ids, self.parameters.arrays, leaves])
            except Jax2TfError:
                raise
            except Exception as error:
                raise Untraceable(
                    f"the step fails under jax.jit with T = {count}, where {_CONTRACT}: "
                    f"{summary(error)}"
                ) from error
            jaxpr = compat.plain_arrays_only(jaxpr)
            values = (x for each in compat.equations(jaxpr) for x in (*each.invars, *each.outvars))
            has_halves = any(is_half(x.aval) for x in values)
            self._jaxprs[key] = compat.closed(in_float32(jaxpr)) if has_halves else jaxpr
        return self._jaxprs[key]

    def _call(
        self, tokens: jax.Array, positions: jax.Array, weights: Leaves, old: Leaves
    ) -> list[jax.Array]:
        params = self.parameters.with_arrays(weights)
        cache = in_order_of(self._cache, jax.tree.unflatten(jax.tree.structure(self._cache), old))
        result = self._fn(params, cache, tokens, positions)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise InputError(f"the step returns a {type(result).__name__}, and {_CONTRACT}")
        logits, new = _checked_logits(result[0], tokens.shape[1]), _named_leaves(result[1])
        if differing := sorted(new.keys() ^ set(self._all_names)):
            raise InputError(
                f"the step returns a cache that is nested otherwise than `cache`, at "
                f"{listing(differing)}; {_CONTRACT}"
            )
        return [logits, *(_checked_leaf(n, x, new[n]) for n, x in zip(self._all_names, old))]


def _named_leaves(cache: Tree) -> dict[str, Tree]:
    return {path_name(path): x for path, x in jax.tree.leaves_with_path({"cache": cache})}


def _as_array(name: str, leaf: Tree) -> Tree:
    if compat.key_impl(leaf):
        return leaf
    if not isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float):
        raise InputError(
            f"`cache` is a pytree of the arrays with which a conversation starts, and {name} is a "
            f"{type(leaf).__name__}; give its value, such as jnp.zeros(shape), or register its "
            "class, as jax.tree_util.register_dataclass does"
        )
    array = np.asarray(leaf)
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)


def _in_float32(leaf: Tree) -> Tree:
    """An empty cache takes no memory, as untouched zeros."""
    return np.zeros(leaf.shape, np.float32) if is_half(leaf) and not leaf.any() else widened(leaf)


def _checked_logits(logits: Tree, count: int) -> jax.Array:
    is_array = isinstance(logits, jax.Array | np.ndarray)
    if not is_array or logits.shape[:-1] != (1, count) or not dtypes.is_float(logits.dtype):
        found = dims.spec_text(logits.shape, logits.dtype) if is_array else type(logits).__name__
        raise InputError(f"with T = {count} the step's logits are {found}, and {_CONTRACT}")
    return jnp.asarray(logits, np.float32)


def _checked_leaf(name: str, old: jax.Array, new: Tree) -> Tree:
    if new is old or compat.key_impl(old):
        return new
    leaf = jnp.asarray(new)
    if leaf.shape != old.shape or dtypes.is_inexact(leaf.dtype) != dtypes.is_inexact(old.dtype):
        was, now = (dims.spec_text(x.shape, x.dtype) for x in (old, leaf))
        raise InputError(
            f"{name} starts as {was}, and the step returns it as {now}; a cache keeps one shape "
            "and dtype, so make it as long as the context, and write into it with "
            "jax.lax.dynamic_update_slice"
        )
    return leaf.astype(old.dtype)
