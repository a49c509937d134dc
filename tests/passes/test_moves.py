"""Slices, joins and reshapes that are left out. `ops` also compares the numbers with JAX's."""

import jax.numpy as jnp
import pytest
from helpers import lowered, normal, ops

A, B = normal(3, 4), normal(5, 4)


@pytest.mark.parametrize(
    ("rows", "joins"),
    [(slice(1, 3), 0), (slice(4, 7), 0), (slice(3, 8), 0), (slice(2, 5), 1), (slice(3, 8, 2), 1)],
)
def test_a_slice_within_one_part_skips_the_join(rows, joins):
    assert ops(lambda a, b: jnp.concatenate([a, b])[rows, 1:], A, B)["concatenate"] == joins


@pytest.mark.parametrize("place", range(4))
def test_one_element_is_read_where_it_was_made(place):
    def fn(a, b):
        return jnp.stack([a.ravel(), b.ravel()[8:]], 1)[3::5].ravel()[place]

    assert ops(fn, A, B) == {"slice": 1}


@pytest.mark.parametrize(("axis", "reshapes"), [(0, 1), (1, 8)])
def test_many_parts_are_joined_before_they_are_reshaped(axis, reshapes):
    def fn(a):
        return jnp.concatenate([(a * n).reshape(2, 6) for n in range(2, 10)], axis)

    assert sum(node.op == "reshape" for node in lowered(fn, A).nodes) == reshapes
