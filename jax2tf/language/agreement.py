"""Checking in JAX that the step gives the same logits for tokens read together as one by one."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jax2tf.errors import InputError
from jax2tf.frontend import compat
from jax2tf.language.cache_roles import CacheRoles
from jax2tf.language.reference import Reference, logit_error
from jax2tf.language.step import Leaves, Untraceable

_BLOCK = 16


class _Disagreement(NamedTuple):
    error: float
    start: int


def checked_block(
    reference: Reference, roles: CacheRoles, tolerance: float, note: Callable[[str], None]
) -> int:
    """The number of tokens that the step was seen to read together. Raises if it is faulty.

    That is 1 for a step that takes no more, or whose ring buffer is right only then.
    """
    rings = sorted({x.length for x in roles.rows.values() if x.length < roles.context})
    block = min(_BLOCK, roles.context // 4, *rings)
    try:
        reference.step.jaxpr(block)
    except Untraceable as error:
        reason = f"it takes no {block} at once ({error.__cause__!s:.120})"
    else:
        if roles.bears_padding:
            check_agreement(reference, roles, block, tolerance)
            return block
        across = [length - block // 2 for length in rings]
        if not (found := _disagreement(reference, roles, block, across, tolerance)):
            return block
        if early := _disagreement(reference, roles, 2, None, tolerance):
            raise _refusal(reference, 2, early, tolerance)
        reason = f"{block} at once give other logits from position {found.start} on"
    note(f"prefill is slow, since it gives the step one token at a time: {reason}")
    return 1


def check_agreement(reference: Reference, roles: CacheRoles, count: int, tolerance: float) -> None:
    if found := _disagreement(reference, roles, count, [], tolerance):
        raise _refusal(reference, count, found, tolerance)


def _disagreement(
    reference: Reference, roles: CacheRoles, count: int, later: list[int] | None, tolerance: float
) -> _Disagreement | None:
    """Compares two calls from the start; unless `later` is None, also there and at the end."""
    cache, end = reference.step.initial, 0
    far = [] if later is None else [*later, roles.context - count - 1]
    for start in [0, count + 1, *far]:
        if (start := max(start, end)) < roles.context - count:
            error, cache = _compare(reference, roles.moved(cache, start), start, count)
            end = start + count + 1
            if error > tolerance:
                return _Disagreement(error, start)
    return None


def _compare(reference: Reference, cache: Leaves, start: int, count: int) -> tuple[float, Leaves]:
    """The error of one call against `count` calls, in their logits and those of the next token."""
    *tokens, last = reference.random_tokens(count + 1)
    together, other = reference.read(cache, tokens, start, count)
    rows = [*together, *reference.read(other, [last], start + count)[0]]
    error = 0.0
    for position, (token, got) in enumerate(zip([*tokens, last], rows), start):
        (want,), cache = reference.read(cache, [token], position)
        check_finite(want, position)
        error = max(error, logit_error(got, want).relative)
    return error, cache


def check_finite(logits: np.ndarray, position: int) -> None:
    """Some logits may be masked with -inf."""
    if not np.isfinite(logits.max()):
        raise InputError(
            f"the step's logits hold NaN or infinity at position {position:,} in JAX. "
            + (
                "If the model's table of positions ends before that, give its length as `context`"
                if position > 2 * _BLOCK + 1
                else "Check the weights, and that the mask lets each token see itself"
            )
        )


def _refusal(
    reference: Reference, count: int, found: _Disagreement, tolerance: float
) -> InputError:
    return InputError(
        f"the step's prefill and decode disagree in JAX: {count} tokens from position "
        f"{found.start:,} on give other logits together than one by one (off by {found.error:.2g}, "
        f"where `tolerance` is {tolerance:g}). {_likely_cause(reference, count, found, tolerance)}"
    )


def _likely_cause(reference: Reference, count: int, found: _Disagreement, tolerance: float) -> str:
    step, tokens = reference.step, reference.random_tokens(count)
    if any(x.primitive.name.startswith("random_") for x in compat.equations(step.jaxpr(count))):
        return "It draws random numbers: turn dropout off"
    logits, cache = reference.read(step.initial, tokens, 0, count)
    others = [tokens[0], *((x + 1) % step.vocab_size for x in tokens[1:])]
    first = reference.read(step.initial, others, 0, count)[0][0]
    if logit_error(first, logits[0]).relative > tolerance:
        return "Later tokens change an earlier one's logits: give attention a causal mask"
    here, there = (reference.read(cache, tokens, n, count)[0] for n in (count, count + 1))
    if np.array_equal(here, there):
        return (
            "It ignores its positions: use them for the position embedding, for the mask, and as "
            "the place at which the cache is written"
        )
    if found.start > count + 1:
        return "They agree at the start: apply a window, or scale positions, alike for any T"
    return (
        "Check that the position embedding, the mask and the place at which the cache is written "
        "all follow `positions`, that a counter grows by T, and that all the new cache is returned"
    )
