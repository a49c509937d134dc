"""The signatures of a language model, `decode` and `prefill_N`, as functions around its step."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax2tf import dtypes
from jax2tf.frontend.entry import Entry, Signature
from jax2tf.frontend.state import output_name
from jax2tf.frontend.trees import Tree
from jax2tf.language import stacks
from jax2tf.language.cache_roles import CacheRoles
from jax2tf.language.step import Leaves, Step

# Takes the weights, the cache, tokens[1,T] and input_pos[T]. Gives any logits, and the cache.
_Body = Callable[[Leaves, Leaves, jax.Array, jax.Array], tuple[jax.Array | None, Leaves]]
# The part of the cache that holds the tokens read. LiteRT-LM knows a cache by such a name.
_HISTORY = "kv_cache_k_tokens"


@dataclasses.dataclass(frozen=True)
class Signatures:
    step: Step
    roles: CacheRoles
    # The number of tokens that the step is known to read together. If it is more than 1 and the
    # cache bears padding, any number will do.
    block: int
    # For a format in which an output cannot have an input's name.
    renames_outputs: bool

    @property
    def is_direct(self) -> bool:
        """Whether a prefill is one call of the step, on its padding too."""
        return self.block > 1 and self.roles.bears_padding

    @functools.cached_property
    def _stacks(self) -> dict[int, tuple[int, ...]]:
        return stacks.stack_shapes(self.step, self.roles)

    @functools.cached_property
    def cache_names(self) -> dict[tuple[int, tuple[int, ...]], str]:
        """By leaf and index into its stack, an input's name, whether it holds keys or values."""
        parts = [(i, index) for i, shape in self._stacks.items() for index in np.ndindex(shape)]
        return {part: f"kv_cache_{'kv'[n % 2]}_{n // 2}" for n, part in enumerate(parts)}

    @property
    def cache_outputs(self) -> dict[str, str]:
        names = [*self.cache_names.values(), *[_HISTORY] * self.is_direct]
        return {x: output_name(x) if self.renames_outputs else x for x in names}

    def with_logits(self, name: str, count: int) -> Entry:
        """The entry that reads `count` tokens, none of them padding, and gives their logits."""
        return self._entry(name, count, self._read)

    def prefill(self, count: int) -> Entry:
        """The entry that reads up to `count` tokens. Padding is at the end, with position 0."""
        return self._entry(f"prefill_{count}", count, self._prefill)

    def _entry(self, name: str, count: int, body: _Body) -> Entry:
        initial, names = self.step.initial, self.cache_names

        def fn(params: Tree, tokens: jax.Array, input_pos: jax.Array, *kept: jax.Array) -> Tree:
            cache: Leaves = list(initial)
            history: list[jax.Array] = []
            if self.is_direct:
                tokens, input_pos, *history = _within_context(tokens, input_pos, kept[-1])
            for i, shape in self._stacks.items():
                x = stacks.joined([x for (leaf, _), x in zip(names, kept) if leaf == i], shape)
                cache[i] = self._restarted(i, x.astype(initial[i].dtype), input_pos[0])
            logits, cache = body(self.step.parameters.arrays_of(params), cache, tokens, input_pos)
            new = (cache[i][index].astype(x.dtype) for (i, index), x in zip(names, kept))
            outputs = dict(zip(self.cache_outputs.values(), [*new, *history]))
            return outputs if logits is None else {"logits": logits, **outputs}

        inputs = {"tokens": f"int32[1,{count}]", "input_pos": f"int32[{count}]"}
        kept = {
            n: jax.ShapeDtypeStruct(initial[i][index].shape, _stored(initial[i]))
            for (i, index), n in names.items()
        }
        if self.is_direct:
            kept[_HISTORY] = jax.ShapeDtypeStruct((1, self.roles.context), np.int32)
        return Entry(name, Signature(fn, inputs | kept), self.step.parameters)

    def _restarted(self, leaf: int, x: jax.Array, start: jax.Array) -> jax.Array:
        """Position 0 starts a conversation, on zeros or on what the last one has left."""
        first = self.step.initial[leaf]
        if leaf in self.roles.plain and leaf in self._zeros:
            return x
        return jnp.where(start == 0, first.flat[0] if (first == first.flat[0]).all() else first, x)

    @functools.cached_property
    def _zeros(self) -> set[int]:
        return {i for i, x in enumerate(self.step.initial) if not x.any()}

    def _read(
        self, weights: Sequence[ArrayLike], cache: Leaves, tokens: jax.Array, input_pos: jax.Array
    ) -> tuple[jax.Array, Leaves]:
        # So that passes can prove that no index is negative, or overflows.
        start = jnp.clip(input_pos[0], 0, 2**30)
        return self.step(weights, self.roles.moved(cache, start), tokens, start)

    def _prefill(
        self, weights: Leaves, cache: Leaves, tokens: jax.Array, input_pos: jax.Array
    ) -> tuple[None, Leaves]:
        if self.is_direct:
            return None, self._read(weights, cache, tokens, input_pos)[1]

        def read(size: int, first: ArrayLike, turn: jax.Array, cache: Leaves) -> Leaves:
            offset = (first + turn * size).astype(np.int32)
            part = jax.lax.dynamic_slice_in_dim(tokens, offset, size, 1)
            return self._read(weights, cache, part, input_pos[:1] + offset)[1]

        # Padding would stay in this cache, so loops read the real tokens and no more.
        real, done = 1 + jnp.sum(input_pos[1:] > 0, dtype=np.int32), jnp.zeros((), np.int32)
        for size in sorted({self.block if self.block <= tokens.shape[1] else 1, 1}, reverse=True):
            turns = (real - done) // size
            cache = jax.lax.fori_loop(0, turns, functools.partial(read, size, done), cache)
            done += turns * size
        return None, cache


def _within_context(
    tokens: jax.Array, input_pos: jax.Array, history: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Moves a call whose padding passes the end of the context back, over tokens already read.

    The step would write its rows further back, over others. Now it writes those again as they were.
    Returns the tokens, their first position, and the history with them in it.
    """
    count = tokens.shape[1]
    start = jnp.clip(input_pos[0], 0, history.shape[1] - count)
    if count > 1:
        back = input_pos[0] - start
        moved = jax.lax.dynamic_slice_in_dim(jnp.tile(tokens, 2), count - back, count, 1)
        earlier = jax.lax.dynamic_slice_in_dim(history, start, count, 1)
        tokens = jnp.where(np.arange(count)[None] < back, earlier, moved)
    return tokens, start[None], jax.lax.dynamic_update_slice_in_dim(history, tokens, start, 1)


def _stored(leaf: np.ndarray) -> np.dtype:
    """The dtype in which a leaf travels: one that every runtime takes."""
    if leaf.dtype == np.int8 or leaf.dtype.kind == "c":
        return leaf.dtype
    return dtypes.FLOAT32 if dtypes.is_float(leaf.dtype) else dtypes.INT32
