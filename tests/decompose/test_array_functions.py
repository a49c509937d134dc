"""Functions of jax.numpy and its relatives that fail only in how their primitives combine."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_matches_jax, needing, normal

import jax2tf

pytestmark = pytest.mark.any_jax


def test_numpy_integers_as_axes():
    one = np.int64(1)
    assert_matches_jax(
        lambda x: (jax.lax.argmax(x, one, np.int32), jax.lax.cumsum(x, one), jnp.sort(x, one)),
        (normal(3, 4),),
    )


@pytest.mark.parametrize("to", [needing("tflite"), needing("tfjs")])
def test_complex_numbers_inside_other_primitives(tmp_path, to):
    def fn(_, x):
        z = jax.lax.complex(x, x[::-1])
        results = (
            jax.scipy.linalg.solve_triangular(z[:, :3] + 9 * jnp.eye(3), z),
            z.at[np.array([2, 0, 2])].add(z).at[:, 1:3].mul(2j),
            jnp.sort(z) * jnp.arange(4, dtype=z.dtype),
            jnp.convolve(z[0], z[1]),
        )
        return [(y.real, y.imag) for y in results]

    report = jax2tf.export(fn, None, tmp_path / "model", inputs={"x": "float32[3,4]"}, to=to)
    assert report.verified and report.max_error < 1e-4


def test_squared_difference_of_each_integer_type(tmp_path):
    """As in the distance between two images, and inside `jax.random.randint`."""

    def fn(_, x, y):
        differences = [x.astype(t) - y.astype(t) for t in ("uint8", "int8", "int16", "uint32")]
        return [d * d for d in differences] + [jnp.square(d - 1) for d in differences]

    inputs = {"x": np.int32([200, 3, 70_000]), "y": np.int32([1, 90, 5])}
    assert jax2tf.export(fn, None, tmp_path / "model", inputs=inputs).verified
