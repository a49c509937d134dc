"""Finding, by running the step, what each array of a cache is, and how long the context is."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from jax.typing import ArrayLike

from jax2tf import dtypes
from jax2tf.errors import InputError
from jax2tf.language.reference import Reference, logit_error
from jax2tf.language.step import Leaves

SHORTEST_CONTEXT = 16
# A ring buffer shorter than this is a sliding window, and says nothing of the context.
_SHORTEST_RING_AS_CONTEXT, _DEFAULT_CONTEXT = 128, 2048
# The positions at which the step is watched: an early one, and one beyond any cache.
_EARLY, _FAR = 5, 2**22 + 5
_ROUNDING = 1e-5


class Rows(NamedTuple):
    """The axis of an array along which the token at position p writes row p, and its length."""

    axis: int
    length: int


@dataclasses.dataclass(frozen=True)
class CacheRoles:
    """What the leaves of a cache are, by their indices. Any that is not named is opaque state."""

    context: int
    # The first values of those that count tokens. They follow from the position, and are not kept.
    counters: Mapping[int, np.ndarray]
    rows: Mapping[int, Rows]
    # Those with a row for every position, which has no effect until its token has been read.
    plain: frozenset[int]
    kept: tuple[int, ...]

    @property
    def bears_padding(self) -> bool:
        """Whether all that padding writes is overwritten before it is read."""
        return self.plain.issuperset(self.kept)

    def moved(self, cache: Leaves, position: ArrayLike) -> Leaves:
        return _with_counters(cache, self.counters, position)


def find_roles(
    reference: Reference, context: int | None, note: Callable[[str], None]
) -> CacheRoles:
    initial, tokens = reference.step.initial, reference.random_tokens(_EARLY + 1)
    _, before = reference.read(initial, tokens[:_EARLY], 0)
    _, after = reference.read(before, tokens[_EARLY:], _EARLY)
    counters = {
        i: x
        for i, x in enumerate(initial)
        if dtypes.is_integer(x.dtype) and x.itemsize > 2 and (after[i] == x + _EARLY + 1).all()
    }

    def read_at(position: int) -> Leaves:
        cache = _with_counters(before, counters, position)
        return reference.read(cache, tokens[_EARLY:], position)[1]

    if counters:  # One that wraps around, or stops, is state like any other.
        far = read_at(_FAR)
        counters = {i: x for i, x in counters.items() if (far[i] == x + _FAR + 1).all()}
    kept, rows = tuple(i for i in range(len(initial)) if i not in counters), {}
    for i in kept:
        written = _written(before[i], after[i])
        if axes := [axis for axis, indices in enumerate(written) if indices == {_EARLY}]:
            rows[i] = Rows(axes[0], initial[i].shape[axes[0]])

    # Past its end, a ring buffer starts again. Any other array writes its last row, or nothing.
    ends = []
    for length in sorted({each.length for each in rows.values()}):
        past = read_at(length + 2)
        own = (_written(before[i], past[i])[x.axis] for i, x in rows.items() if x.length == length)
        ends += [length] * all(indices <= {length - 1} for indices in own)
    context = _context(context, ends, [each.length for each in rows.values()], note)

    whole = frozenset(i for i, each in rows.items() if each.length >= context)
    roles = CacheRoles(context, counters, rows, whole, kept)
    is_hidden = not whole or _hides_later_rows(reference, roles)
    return roles if is_hidden else dataclasses.replace(roles, plain=frozenset())


def _with_counters(
    cache: Leaves, counters: Mapping[int, np.ndarray], position: ArrayLike
) -> Leaves:
    """The cache, with the counters as they stand once `position` tokens have been read."""
    return [
        (counters[i] + position).astype(counters[i].dtype) if i in counters else x
        for i, x in enumerate(cache)
    ]


def _written(old: ArrayLike, new: ArrayLike) -> list[set[int]]:
    """For each axis, the indices at which some element has changed."""
    changed = np.asarray(old) != np.asarray(new)
    places = np.unravel_index(np.flatnonzero(changed), changed.shape) if changed.ndim else ()
    return [set(np.unique(indices).tolist()) for indices in places]


def _context(
    given: int | None, ends: list[int], lengths: list[int], note: Callable[[str], None]
) -> int:
    if ends and (given or 0) > min(ends):
        raise InputError(
            f"context is {given}, and the cache has room for {min(ends)} tokens; make the cache "
            "longer, or leave `context` out"
        )
    if not (context := given or min(ends, default=0)):
        longest = max(lengths, default=0)
        context = longest if longest >= _SHORTEST_RING_AS_CONTEXT else _DEFAULT_CONTEXT
        note(
            f"the cache does not show where the context ends, so it is taken to be {context:,} "
            "tokens; `context` sets another length"
        )
    if context < SHORTEST_CONTEXT:
        raise InputError(
            f"the cache has room for {context} tokens; make it as long as a conversation, and at "
            f"least {SHORTEST_CONTEXT}"
        )
    return context


def _hides_later_rows(reference: Reference, roles: CacheRoles) -> bool:
    """Whether a conversation is the same over the rows that a longer one has left behind."""
    initial, tokens = reference.step.initial, reference.random_tokens(3 + 2 * _EARLY)
    _, used = reference.read(initial, tokens[3:], 0)
    stale = [used[i] if i in roles.plain else x for i, x in enumerate(initial)]
    got, want = (reference.read(cache, tokens[:3], 0)[0] for cache in (stale, initial))
    return logit_error(got, want).relative <= _ROUNDING
