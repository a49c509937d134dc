import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from helpers import MODES, assert_matches_jax, assert_trees_close, normal

import jax2tf
from jax2tf import InputError, call_tf

X = normal(2, 3)


def tf_wave(x):
    return tf.sin(x) * tf.reduce_sum(x)


def jax_wave(x):
    return jnp.sin(x) * x.sum()


def total(f):
    return lambda x: f(x).sum()


TRANSFORMATIONS = {
    "eager": lambda f: f,
    "jit": jax.jit,
    "grad": lambda f: jax.grad(total(f)),
    "jit of grad": lambda f: jax.jit(jax.grad(total(f))),
    "second order": lambda f: jax.jit(jax.grad(total(jax.grad(total(f))))),
    "vmap": lambda f: jax.vmap(f, in_axes=1),
    "vmap of grad": lambda f: jax.vmap(jax.grad(total(f))),
    "grad of vmap": lambda f: jax.grad(total(jax.vmap(f))),
    "grad of scan": lambda f: jax.grad(total(lambda x: jax.lax.map(f, x))),
    "grad of remat": lambda f: jax.grad(total(jax.checkpoint(f))),
    "cond": lambda f: lambda x: jax.lax.cond(x[0, 0] > 0, f, jnp.cos, x),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_transformation(name):
    transform = TRANSFORMATIONS[name]
    assert_trees_close(transform(call_tf(tf_wave))(X), transform(jax_wave)(X))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_pytrees_keywords_and_wide_results(wrap):
    def function(pair, scale):
        return {"scaled": pair[0] * scale, "best": tf.argmax(pair[1], 1), "nothing": None}

    want = {"scaled": X * 2, "best": X.argmax(1).astype(np.int32), "nothing": None}
    assert_trees_close(wrap(call_tf(function))((X, X), scale=2.0), want)


def test_eager_call_needs_no_graph():
    def function(x):
        return tf.strings.length(tf.strings.as_string(x[x.numpy() > 0]))

    assert call_tf(function)(np.array([5, -1, 120])).tolist() == [1, 3]


def test_gradient_with_integers_lookups_and_a_custom_rule():
    @tf.custom_gradient
    def tripled_gradient(x):
        return x, lambda upstream: 3 * tf.convert_to_tensor(upstream)

    f = call_tf(lambda x, rows, unused: (tf.gather(tripled_gradient(x), rows), rows + 1))
    got = jax.grad(lambda x, u: f(x, np.array([1, 1]), u)[0].sum(), (0, 1))(X, 1.0)
    assert_trees_close(got, (np.float32([[0] * 3, [6] * 3]), np.float32(0)))


def test_complex_gradient():
    def gradient(f):
        return jax.grad(lambda z: (f(z) * (1 + 2j)).real)(np.complex64(1 - 3j))

    assert_trees_close(gradient(call_tf(lambda z: z * z)), gradient(lambda z: z * z))


def test_variables_are_read_at_each_call():
    scale = tf.Variable(2.0)
    f = jax.jit(call_tf(lambda x: x * scale))
    assert f(3.0) == 6
    scale.assign(5.0)
    assert f(3.0) == 15


def test_ordered_effects_run_although_unused():
    digits = tf.Variable(0)
    append = call_tf(lambda digit: digits.assign(digits * 10 + digit), ordered=True)

    def write(x):
        for offset in range(3):
            append(x + offset)

    jax.jit(write)(1)
    jax.effects_barrier()
    assert digits.numpy() == 123
    digits.assign(0)
    jax2tf.convert(write)(4)
    assert digits.numpy() == 456


@pytest.mark.parametrize("mode", MODES)
def test_convert_restores_the_original_ops(mode):
    ops = assert_matches_jax(lambda x: call_tf(tf.nn.softsign)(x * 2) + 1, (X,), mode=mode)
    assert ops["Softsign"] == 1


def test_dynamic_dimensions_need_declared_results():
    def declared(x):
        return call_tf(tf_wave, output_shape_dtype=jax.ShapeDtypeStruct(x.shape, x.dtype))(x)

    assert_matches_jax(jax.grad(total(declared)), (X,), (normal(5, 3),), shapes=["b, 3"])
    with pytest.raises(InputError, match="output_shape_dtype"):
        jax2tf.convert(call_tf(tf_wave), polymorphic_shapes=["b, 3"])(X)


@pytest.mark.parametrize("mode", MODES)
def test_variables_get_their_gradient_through_convert_and_a_save(mode, tmp_path):
    module = tf.Module()
    module.w = tf.Variable(normal(3, seed=1))
    layer = jax.jit(call_tf(lambda x: tf.sin(x * module.w)))
    function = jax2tf.convert(lambda x: jax.lax.map(layer, x) ** 2, **MODES[mode])
    module.f = tf.function(function, input_signature=[tf.TensorSpec(X.shape)])
    tf.saved_model.save(module, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    want = jax.grad(lambda x, w: (jnp.sin(x * w) ** 2).sum(), (0, 1))(X, module.w.numpy())
    for f, w in ((function, module.w), (loaded.f, loaded.w)):
        x = tf.Variable(X)
        with tf.GradientTape() as tape:
            y = f(x)
        assert_trees_close(tape.gradient(y, (x, w)), want)


def test_converted_function_called_back_from_jax():
    round_trip = call_tf(jax2tf.convert(jax_wave, enable_xla=False))
    assert_trees_close(jax.jit(jax.grad(total(round_trip)))(X), jax.grad(total(jax_wave))(X))


def test_export_saves_the_variables(tmp_path):
    scale = tf.Variable(3.0)
    layer = call_tf(lambda x: x * scale)
    jax2tf.export(lambda p, x: layer(x) + p, X, tmp_path / "model", inputs={"x": X})
    assert_trees_close(tf.saved_model.load(str(tmp_path / "model"))(X), X * 3 + X)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: call_tf(3), "takes a function"),
        (lambda: call_tf(tf.sin)("text"), "numeric arrays"),
        (lambda: call_tf(tf.sin)(jax.random.key(0)), "key_data"),
        (lambda: call_tf(tf.strings.as_string)(X), "JAX cannot hold"),
        (lambda: call_tf(tf.sin, output_shape_dtype=X.T)(X), "output_shape_dtype says"),
        (lambda: jax.jit(call_tf(lambda x: x[x > 0]))(X), "declare the results"),
    ],
)
def test_misuse(attempt, message):
    with pytest.raises(InputError, match=message):
        attempt()
