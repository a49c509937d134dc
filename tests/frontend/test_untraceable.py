"""A function that JAX cannot trace is refused in our own words, with the way out."""

import jax
import jax.numpy as jnp
import pytest

import jax2tf


def check(fn, spec):
    return jax2tf.check(lambda _, x: fn(x), None, inputs={"x": spec})


@pytest.mark.parametrize("spec", ["float32[6]", "float32[n]"])
@pytest.mark.parametrize("fn", [jnp.unique, jnp.nonzero, jnp.trim_zeros, lambda x: x[x > 0]])
def test_a_shape_that_depends_on_values(fn, spec):
    with pytest.raises(jax2tf.InputError, match=r"jax\.jit cannot run it.*a fixed size"):
        check(fn, spec)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: jnp.stack(list(x)),
        lambda x: x.reshape(-1, 3),
        lambda x: x if len(x) > 4 else -x,
        lambda x: jax.lax.associative_scan(jnp.add, x),
        lambda x: jnp.searchsorted(x, x, method="sort"),
    ],
)
def test_a_function_that_needs_a_fixed_size(fn):
    with pytest.raises(jax2tf.InputError, match="dimensions n are dynamic; give them fixed sizes"):
        check(fn, "float32[n]")


def test_another_fault_is_not_blamed_on_a_dynamic_dimension():
    with pytest.raises(ZeroDivisionError):
        check(lambda x: 1 / 0, "float32[n]")
