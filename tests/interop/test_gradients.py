import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from helpers import MODES, assert_trees_close, normal
from jax import lax
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

import jax2tf

every_mode = pytest.mark.parametrize("mode", MODES)
# Gradients are attached in the same way in each mode.
plain_first = pytest.mark.parametrize(
    "mode", ["plain", *(pytest.param(mode, marks=pytest.mark.slow) for mode in ("xla", "native"))]
)
X = normal(2, 3)
WEIGHTS = normal(3, 200, seed=1) / 9  # Large enough to be captured, and not inlined.


def gradient(f, x):
    x = tf.convert_to_tensor(x)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = f(x)
    return tape.gradient(y, x)


def jax_gradient(f):
    return jax.grad(lambda x: f(x).sum())


def reloaded(function, folder, shape=X.shape, **options):
    module = tf.Module()
    module.f = tf.function(function, input_signature=[tf.TensorSpec(shape)], **options)
    tf.saved_model.save(module, str(folder))
    return tf.saved_model.load(str(folder))


@jax.custom_vjp
def skewed(x):
    return x**2


# Wrong on purpose, so that differentiating the forward ops gives another answer at each order.
skewed.defvjp(lambda x: (x**2, x), lambda x, g: (g * jnp.sin(x) * lax.stop_gradient(x),))


def model(x):
    return jnp.tanh(skewed(x) @ WEIGHTS) @ WEIGHTS.T - x.mean(0)


def unbounded_loop(x):
    return lax.while_loop(lambda v: v.max() < 9, lambda v: v * v + 1, x)


@every_mode
@pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "function"])
def test_first_and_second_order(mode, wrap):
    f = wrap(jax2tf.convert(model, polymorphic_shapes=["b, 3"], **MODES[mode]))
    assert_trees_close(gradient(f, X), jax_gradient(model)(X))
    second = gradient(lambda x: gradient(f, x), X)
    assert_trees_close(second, jax_gradient(jax_gradient(model))(X))


@every_mode
@pytest.mark.any_jax
def test_tape_under_jit_compile(mode):
    f = jax2tf.convert(model, polymorphic_shapes=["b, 3"], **MODES[mode])
    spec = [tf.TensorSpec([None, 3])]
    step = tf.function(lambda x: gradient(f, x), jit_compile=True, input_signature=spec)
    assert_trees_close(step(X), jax_gradient(model)(X))


@plain_first
def test_two_orders_survive_a_save(mode, tmp_path, caplog):
    f = jax2tf.convert(model, polymorphic_shapes=["b, 3"], **MODES[mode])
    loaded = reloaded(f, tmp_path, [None, 3])
    assert "unsaved custom gradients" not in caplog.text
    for x in (X, normal(5, 3)):
        assert_trees_close(gradient(loaded.f, x), jax_gradient(model)(x))
    second = gradient(lambda x: gradient(loaded.f, x), X)
    assert_trees_close(second, jax_gradient(jax_gradient(model))(X))
    if mode == "plain":
        saved = SavedModel.FromString((tmp_path / "saved_model.pb").read_bytes())
        functions = saved.meta_graphs[0].graph_def.library.function
        assert not [n.op for f in functions for n in f.node_def if n.op.startswith("Xla")]


@pytest.mark.any_jax
def test_large_function_saves_one_order_and_says_so(tmp_path, caplog):
    def deep(x):
        for _ in range(101):
            x = jnp.sin(x)
        return x

    loaded = reloaded(jax2tf.convert(deep), tmp_path)
    assert "unsaved custom gradients" not in caplog.text
    x = tf.Variable(X)
    with tf.GradientTape(persistent=True) as tape:
        y = loaded.f(x)
    assert_trees_close(tape.gradient(y, x), jax_gradient(deep)(X))
    with pytest.raises(LookupError, match="order were not saved"):
        gradient(lambda x: gradient(loaded.f, x), X)


@pytest.mark.any_jax
def test_saved_function_that_takes_gradients_itself(tmp_path):
    f = jax2tf.convert(model)
    loaded = reloaded(lambda x: gradient(lambda x: gradient(f, x), x), tmp_path)
    assert_trees_close(loaded.f(X), jax_gradient(jax_gradient(model))(X))


@pytest.mark.any_jax
def test_compiled_function_saves_its_gradient(tmp_path):
    f = jax2tf.convert(model, polymorphic_shapes=["b, 3"])
    loaded = reloaded(f, tmp_path, [None, 3], jit_compile=True)
    assert_trees_close(gradient(loaded.f, X), jax_gradient(model)(X))


@plain_first
def test_unused_and_integer_results_after_a_save(mode, tmp_path):
    def several(x):
        return x**2, x.argmax(1), jnp.cumsum(x, 0).reshape(-1)

    f = jax2tf.convert(several, polymorphic_shapes=["b, 3"], **MODES[mode])
    loaded = reloaded(f, tmp_path, [None, 3])
    for function in (f, loaded.f):
        assert_trees_close(gradient(lambda x, f=function: f(x)[0], X), 2 * X)


@plain_first
def test_integer_input_and_custom_jvp(mode):
    @jax.custom_jvp
    def rounded(x):
        return jnp.round(x)

    rounded.defjvp(lambda primals, tangents: (rounded(*primals), 2 * tangents[0]))
    f = jax2tf.convert(lambda x, rows: rounded(x)[rows], **MODES[mode])
    x, rows = tf.Variable(X), tf.Variable([1, 1, 0])
    with tf.GradientTape() as tape:
        y = f(x, rows)
    of_x, of_rows = tape.gradient(y, [x, rows])
    assert of_rows is None
    assert_trees_close(of_x, np.float32([[2] * 3, [4] * 3]))


@plain_first
def test_complex_gradient_follows_tensorflow(mode):
    z = (X + 1j * normal(2, 3, seed=2)).astype(np.complex64)
    f = jax2tf.convert(lambda z: z * z * (1 + 2j), **MODES[mode])
    got = gradient(lambda z: tf.math.imag(f(z)), z)
    assert_trees_close(got, gradient(lambda z: tf.math.imag(z * z * (1 + 2j)), z))


@pytest.mark.any_jax
def test_jacobian_and_forward_mode():
    f, x = jax2tf.convert(model, enable_xla=False), tf.Variable(X)
    with tf.GradientTape() as tape:
        y = f(x)
    want = jax.jacrev(model)(X)
    assert_trees_close(tape.jacobian(y, x), want)
    with tf.autodiff.ForwardAccumulator(x, tf.ones_like(x)) as accumulator:
        y = f(x)
    assert_trees_close(accumulator.jvp(y), want.sum((2, 3)))


@plain_first
def test_function_with_no_gradient_saves_and_fails_when_differentiated(mode, tmp_path):
    f = jax2tf.convert(unbounded_loop, **MODES[mode])
    loaded = reloaded(f, tmp_path)
    assert_trees_close(loaded.f(X), unbounded_loop(X))
    with pytest.raises(LookupError, match=r"no gradient.*while_loop"):
        gradient(f, X)
    for function in (loaded.f, tf.function(f, jit_compile=True)):
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"no.gradient"):
            gradient(function, X)


@plain_first
@pytest.mark.any_jax
def test_with_gradient_false_raises(mode, tmp_path):
    f = jax2tf.convert(model, with_gradient=False, **MODES[mode])
    x = tf.Variable(X)
    with tf.GradientTape():
        assert_trees_close(f(x), model(X))
    for function in (f, tf.function(f, jit_compile=True), reloaded(f, tmp_path).f):
        with pytest.raises(LookupError, match="with_gradient=False"):
            gradient(function, X)
