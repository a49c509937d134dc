"""The counter-based generators Threefry and Philox, and XLA's way of drawing bits from them.

Both are from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (2011).
"""

import functools
import math
import operator
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax2tf.decompose.common import elementwise
from jax2tf.dims import Dim, Shape
from jax2tf.ir.table import Table

DECOMPOSITIONS = Table()
decomposition = DECOMPOSITIONS.add


_THREEFRY_PARITY = np.uint32(0x1BD11BDA)
_THREEFRY_ROUNDS = 20
_ROTATIONS_OF_TWO = ((13,), (15,), (26,), (6,), (17,), (29,), (16,), (24,))
_ROTATIONS_OF_FOUR = ((10, 26), (11, 21), (13, 27), (23, 5), (6, 20), (17, 11), (25, 10), (18, 20))
_PHILOX_ROUNDS = 10
_PHILOX_KEY_STEPS = (np.uint32(0x9E3779B9), np.uint32(0xBB67AE85))


def _rotate_left(word: Array, count: int) -> Array:
    # The two parts share no bit, and a sum is far cheaper than `or` where there are no bit ops.
    return (word << np.uint32(count)) + (word >> np.uint32(32 - count))


def _threefry(
    key: Sequence[Array], counter: Sequence[Array], rotations: Sequence[Sequence[int]]
) -> list[Array]:
    schedule = [*key, functools.reduce(operator.xor, key) ^ _THREEFRY_PARITY]
    words = [word + part for word, part in zip(counter, key)]
    for done in range(1, _THREEFRY_ROUNDS + 1):
        for pair, count in enumerate(rotations[(done - 1) % len(rotations)]):
            left, right = 2 * pair, 2 * pair + 1
            words[left] = words[left] + words[right]
            words[right] = _rotate_left(words[right], count) ^ words[left]
        words[1::2] = words[1::2][::-1]
        if done % 4 == 0:
            injection = done // 4
            subkey = [schedule[(injection + i) % len(schedule)] for i in range(len(words))]
            subkey[-1] = subkey[-1] + np.uint32(injection)
            words = [word + part for word, part in zip(words, subkey)]
    return words


@decomposition("threefry2x32")
def threefry2x32(*words: Array) -> list[Array]:
    return _threefry(words[:2], words[2:], _ROTATIONS_OF_TWO)


@decomposition("threefry2x32", when=lambda _, target: target.scarce_memory)
def threefry2x32_in_loops(*operands: Array) -> list[Array]:
    """Five times four rounds, in int32, with a product and a quotient for each rotation."""
    first, second, *counter = (x.astype(np.int32) for x in operands)
    counts = np.resize(np.ravel(_ROTATIONS_OF_TWO), _THREEFRY_ROUNDS).reshape(-1, 4)
    powers = [jnp.asarray(2**n, np.int32) for n in (counts, 32 - counts, counts - 1)]

    def one_round(words: list[Array], powers: tuple[Array, ...]) -> tuple[list[Array], None]:
        (left, right), (up, down, sign) = words, powers
        top = (right < 0).astype(np.int32)
        high = elementwise("trunc_div", right + top * np.int32(-(2**31)), down) + top * sign
        return [left + right, (right * up + high) ^ (left + right)], None

    def four_rounds(state: list[Array], step: tuple[Array, ...]) -> tuple[list[Array], None]:
        (*words, a, b, c), (injection, *powers) = state, step
        left, right = lax.scan(one_round, words, tuple(powers))[0]
        return [left + b, right + c + injection, b, c, a], None

    words = jnp.broadcast_arrays(counter[0] + first, counter[1] + second)
    keys = jnp.broadcast_arrays(first, second, first ^ second ^ np.int32(_THREEFRY_PARITY))
    steps = (jnp.arange(1, len(counts) + 1, dtype=np.int32), *powers)
    return [x.astype(np.uint32) for x in lax.scan(four_rounds, [*words, *keys], steps)[0][:2]]


@decomposition("threefry4x32")
def threefry4x32(*words: Array) -> list[Array]:
    return _threefry(words[:4], words[4:], _ROTATIONS_OF_FOUR)


def _philox(
    key: Sequence[Array], counter: Sequence[Array], multipliers: Sequence[int]
) -> list[Array]:
    words = list(counter)
    for _ in range(_PHILOX_ROUNDS):
        products = [
            (mulhi(word, jnp.uint32(multiplier)), word * np.uint32(multiplier))
            for word, multiplier in zip(words[::2], multipliers)
        ]
        mixed = []
        for (high, low), other, part in zip(products[::-1], words[1::2], key):
            mixed += [high ^ other ^ part, low]
        words = mixed
        key = [part + step for part, step in zip(key, _PHILOX_KEY_STEPS)]
    return words


@decomposition("philox2x32")
def philox2x32(*words: Array) -> list[Array]:
    return _philox(words[:1], words[1:], [0xD256D193])


@decomposition("philox4x32")
def philox4x32(*words: Array) -> list[Array]:
    return _philox(words[:2], words[2:], [0xD2511F53, 0xCD9E8D57])


@decomposition("mulhi")
def mulhi(x: Array, y: Array) -> Array:
    """The upper half of a product, by long multiplication on half words, signed or unsigned."""
    half = np.array(jnp.iinfo(x.dtype).bits // 2, x.dtype)

    def halves(word: Array) -> tuple[Array, Array]:
        high = word >> half
        return high, word - (high << half)

    (x_high, x_low), (y_high, y_low) = halves(x), halves(y)
    carry, middle = halves(x_high * y_low + lax.shift_right_logical(x_low * y_low, half))
    return x_high * y_high + carry + ((x_low * y_high + middle) >> half)


@decomposition("iota_2x32_shape")
def iota_2x32_shape(*, shape: Shape) -> list[Array]:
    size = math.prod(shape)
    if isinstance(size, int) and size >= 2**31:
        index = lax.iota(np.uint64, size).reshape(shape)
        return [(index >> np.uint64(32)).astype(np.uint32), index.astype(np.uint32)]
    return [jnp.zeros(shape, np.uint32), lax.iota(np.uint32, size).reshape(shape)]


def _add_to_counter(counter: Sequence[Array], amount: Array) -> list[Array]:
    """Add to a number that is held as words, the least significant first."""
    words = []
    for word in counter:
        words.append(word + amount)
        amount = (words[-1] < word).astype(np.uint32)
    return words


def _join_words(low: Array, high: Array) -> Array:
    return low.astype(np.uint64) + (high.astype(np.uint64) << np.uint64(32))


def _draw_philox(state: Sequence[Array], shape: Shape, wide: bool) -> tuple[Array, Dim]:
    """Random bits in XLA's order, and by how much they advance the counter."""
    size = math.prod(shape)
    per_block = 2 if wide else 4
    blocks = (size + per_block - 1) // per_block
    counter = _add_to_counter([*state[2:], *state[:2]], lax.iota(np.uint32, blocks))
    words = philox4x32(*state[:2], *counter)
    if wide:
        words = [_join_words(*words[:2]), _join_words(*words[2:])]
    return lax.slice(jnp.stack(words, axis=1).ravel(), [0], [size]).reshape(shape), blocks


def _draw_threefry(state: Sequence[Array], shape: Shape, wide: bool) -> tuple[Array, Dim]:
    """Random bits in XLA's order, and by how much they advance the counter."""

    def draw(shape: Shape) -> list[Array]:
        index = lax.iota(np.uint32, math.prod(shape)).reshape(shape)
        return threefry2x32(*state[:2], *_add_to_counter(state[2:], index))

    if wide:
        return _join_words(*draw(shape)), math.prod(shape)
    sizes = shape or (1,)
    axis = _paired_axis(sizes)
    before, pairs, after = sizes[:axis], (sizes[axis] + 1) // 2, sizes[axis + 1 :]
    halved = (*before, pairs, *after)
    bits = jnp.stack(draw(halved), axis=axis + 1).reshape(*before, 2 * pairs, *after)
    return lax.slice(bits, [0] * len(sizes), sizes).reshape(shape), math.prod(halved)


def _paired_axis(shape: Shape) -> int:
    """The axis along which XLA lays a block's two words: the first even one, else the longest."""
    if len(shape) == 1:
        return 0
    for axis, size in enumerate(shape):
        if size % 2 == 0:
            return axis
        if not isinstance(size, int):
            raise NotImplementedError(
                "the order of RNG_THREE_FRY's bits depends on whether a dynamic dimension is even; "
                "draw a flat array and reshape it, or use RNG_PHILOX"
            )
    return shape.index(max(shape))


@decomposition("rng_bit_generator")
def rng_bit_generator(
    key: Array, *, shape: Shape, dtype: np.dtype, algorithm: object
) -> list[Array]:
    """Draw as XLA does on the CPU: Philox by default, from a 64-bit key and a 64-bit counter."""
    packed = key.dtype == np.uint64
    if packed:
        key = jnp.stack([key, key >> np.uint64(32)], axis=1).ravel().astype(np.uint32)
    state = list(key)
    draw = _draw_threefry if algorithm == lax.RandomAlgorithm.RNG_THREE_FRY else _draw_philox
    bits, blocks = draw(state, tuple(shape), np.dtype(dtype) == np.uint64)
    state[2:] = _add_to_counter(state[2:], jnp.asarray(blocks, np.uint32))
    if packed:
        state = [_join_words(*state[:2]), _join_words(*state[2:])]
    return [jnp.stack(state), bits.astype(dtype)]
