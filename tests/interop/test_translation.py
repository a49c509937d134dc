"""TensorFlow code of the user's, in an export to a runtime that has no TensorFlow ops."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_trees_close, normal, written
from jax.extend.core import Primitive
from litert_files import export

import jax2tf
from jax2tf.ir.extensions import USERS_RULES

pytestmark = [pytest.mark.needs("tflite"), pytest.mark.any_jax]

X, KERNEL, WEIGHT, VECTOR = normal(3, 6, 6, 4), normal(3, 3, 4, 2), normal(4, 4), abs(normal(4))
VARIABLE = tf.Variable(WEIGHT)
UNARY = """
    abs acos asin asinh atan atanh ceil cos cosh erf erfc exp expm1 floor lgamma log log1p negative
    reciprocal rint round rsqrt sigmoid sign sin sinh softplus softsign sqrt square tan tanh is_nan
    is_finite is_inf"""
BINARY = """
    add subtract multiply divide floordiv floormod pow atan2 maximum minimum squared_difference
    divide_no_nan equal not_equal less less_equal greater greater_equal"""
CASES = {
    "unary": lambda x: (
        [getattr(tf.math, n)(tf.sigmoid(x)) for n in UNARY.split()] + [tf.acosh(x * x + 2)]
    ),
    "binary": lambda x: [getattr(tf.math, n)(abs(x), VECTOR) for n in BINARY.split()],
    "activations": lambda x: [
        f(x)
        for f in (
            tf.nn.elu,
            tf.nn.selu,
            tf.nn.relu,
            tf.nn.relu6,
            tf.nn.gelu,
            tf.nn.softmax,
            tf.nn.log_softmax,
            tf.nn.leaky_relu,
            tf.nn.silu,
        )
    ],
    "logic": lambda x: [
        tf.where((x > 0) & ~(x > 1) | (x < -1), x, tf.zeros_like(x)),
        tf.clip_by_value(x, 0, 1) + tf.add_n([x, x, tf.ones_like(x)]),
        tf.one_hot(tf.argmax(x, 3), 4) + tf.cast(tf.argmin(x, -1), tf.float32)[..., None],
        *tf.math.top_k(x, 2),
    ],
    "reductions": lambda x: [
        *(f(x, (1, -1), keepdims=True) for f in (tf.reduce_sum, tf.reduce_prod, tf.reduce_mean)),
        *(tf.reduce_max(x), tf.reduce_min(x, 0), tf.reduce_all(x > 0, 3), tf.reduce_any(x > 0, 3)),
        tf.cumsum(x, -1, exclusive=True, reverse=True),
    ],
    "layers": lambda x: [
        tf.nn.bias_add(x @ VARIABLE, VECTOR),
        tf.matmul(x, x, transpose_b=True) + tf.einsum("bhwc,bhvc->bhwv", x, x),
        tf.matmul(x[:, 0, 0], WEIGHT, transpose_b=True),
        tf.nn.conv2d(x, KERNEL, 2, "SAME"),
        tf.nn.conv2d(x, KERNEL, 1, [[0, 0], [1, 2], [0, 1], [0, 0]], dilations=2),
        tf.nn.depthwise_conv2d(x, KERNEL, [1, 1, 1, 1], "VALID"),
        tf.nn.max_pool2d(x, 3, 2, "SAME") + tf.nn.avg_pool2d(x, 3, 2, "SAME"),
        tf.compat.v1.nn.fused_batch_norm(x, *[VECTOR] * 4, is_training=False)[0],
        tf.gather(VARIABLE, tf.argmax(x, 3)),
    ],
    "images": lambda x: [
        *(tf.image.resize(x, (9, 4), method) for method in ("bilinear", "nearest")),
        *(
            tf.compat.v1.image.resize(x, (9, 4), m, corners)
            for m in (0, 1)
            for corners in (False, True)
        ),
    ],
    "shapes": lambda x: [
        tf.reshape(x, [tf.shape(x)[0] * 6, -1]) / tf.cast(tf.size(x), tf.float32),
        tf.transpose(x[:, 1:5:2, None, ..., -1], (0, 3, 2, 1)),
        tf.concat(tf.split(x, 2, 1)[::-1] + tf.split(x, [1, -1], 1), 1),
        tf.stack(tf.unstack(x, axis=3), 1)
        + tf.fill(tf.concat([tf.shape(x)[:1], [1, 1, 1]], 0), 2.0),
        tf.squeeze(tf.expand_dims(tf.tile(tf.reverse(x, [2]), [1, 2, 1, 1]), 1), [1]),
        tf.slice(x, [0, 1, 0, 0], [-1, 2, -1, 3]),
        *(
            tf.pad(x, [[0, 0], [1, 2], [0, 0], [1, 0]], *how)
            for how in [(), ("REFLECT",), ("CONSTANT", 2)]
        ),
        tf.gather(x, [3, 0], axis=-1),
        tf.gather(x, tf.argmax(x, 3)[..., None], axis=3, batch_dims=3),
        tf.gather_nd(WEIGHT, tf.stack([tf.argmax(x, 3), tf.argmin(x, 3)], -1)),
        tf.broadcast_to(tf.range(tf.shape(x)[0])[:, None], [tf.shape(x)[0], 2]),
    ],
    "control": lambda x: [
        tf.function(tf.sin)(x),
        tf.cond(tf.reduce_sum(x) > 0, lambda: x @ VARIABLE, lambda: -x),
        tf.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, tf.tanh(y) + x), (0, x))[1],
    ],
}


@pytest.mark.parametrize("name", CASES)
def test_call_tf_gives_tensorflows_answer(name, tmp_path, litert):
    # Sizes that grow with the batch are declared as free.
    small, want = (jax.tree.map(np.asarray, CASES[name](tf.constant(x))) for x in (X[:1], X))

    def fn(_, x):
        def declared(one, three):
            shape = [n if n == m else n * x.shape[0] for n, m in zip(one.shape, three.shape)]
            return jax.ShapeDtypeStruct(shape, one.dtype)

        return jax2tf.call_tf(CASES[name], output_shape_dtype=jax.tree.map(declared, small, want))(
            x
        )

    _, entry, _ = written(fn, {"x": "f32[b,6,6,4]"}, tmp_path / "model", "tflite")
    got = litert.run(tmp_path / "model", entry.name, {"x": X})
    for output, expected in zip(entry.outputs, want, strict=True):
        np.testing.assert_allclose(got[output], expected, 1e-4, 1e-5, err_msg=output)


def test_an_op_with_no_translation_is_refused_by_name(tmp_path):
    with pytest.raises(jax2tf.UnsupportedError, match=r"translation.py:.*op Zeta.*SavedModel"):
        export(lambda _, x: jax2tf.call_tf(tf.math.zeta)(x, x), None, tmp_path, {"x": X})


def test_a_users_rule(tmp_path, monkeypatch):
    primitive = Primitive("test_shrink")
    primitive.def_abstract_eval(lambda x, *, scale: x)
    monkeypatch.setitem(USERS_RULES._handlers, primitive.name, [])

    @jax2tf.rule(primitive.name, needs="Tanh")
    def shrink(ctx, x, *, scale):
        return scale * tf.tanh(x) / tf.cast(ctx.dim(ctx.result.shape[0]), x.dtype)

    path = tmp_path / "model"
    backend, entry, _ = written(
        lambda _, x: primitive.bind(x, scale=3.0), {"x": "f32[b]"}, path, "tflite"
    )
    with backend.runtimes(path) as runtimes:
        got = runtimes["LiteRT"].run(entry, {"x": VECTOR})["output"]
    assert_trees_close(got, 3 * np.tanh(VECTOR) / 4)


def test_a_users_rule_for_one_of_jaxs_primitives_is_verified(tmp_path, monkeypatch):
    monkeypatch.setitem(USERS_RULES._handlers, "sin", [])
    jax2tf.rule("sin")(lambda ctx, x: 1.01 * tf.sin(x))
    with pytest.raises(jax2tf.VerificationError, match="diverges is sin"):
        export(lambda _, x: jnp.sin(x) + 1, None, tmp_path, {"x": X})
