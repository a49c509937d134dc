"""`convert` with dynamic dimensions, in each mode."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from helpers import MODES, assert_matches_jax, assert_trees_close, converted, normal
from jax import lax

import jax2tf
from jax2tf import InputError

every_mode = pytest.mark.parametrize("mode", MODES)
# For costly tests. The others run native mode too.
main_modes = pytest.mark.parametrize(
    "mode",
    [
        "plain",
        pytest.param("xla", marks=pytest.mark.any_jax),
        pytest.param("native", marks=pytest.mark.slow),
    ],
)
KERNEL = normal(3, 3, 2, 2, seed=1)
NHWC = ("NHWC", "HWIO", "NHWC")


def dimensions_as_values(x):
    h, w = x.shape
    numbers = jnp.array([h * w, h // 2, w % 3, (h - w) // 2, jax.core.max_dim(h, w), h**2])
    return numbers, x.sum() / (h * w), jnp.arange(h + 1), jnp.eye(h, w), jnp.full((w,), h)


def moves(x):
    h, w = x.shape
    return (
        x.reshape(h * w),
        jnp.concatenate([x, x[:1]]),
        x[::2, ::-1],
        x[: h // 2],
        jnp.tile(x, (2, 1)),
        jnp.repeat(x, 3, axis=1),
        jnp.roll(x, 1, 0),
        lax.pad(x, 1.0, [(1, w, 1), (0, 2, 0)]),
        jnp.tril(x),
        lax.dynamic_slice(x, (x.argmax(), 0), (1, w)),
    )


def indexing(x):
    best = x.argmax(1)
    rows = jnp.arange(x.shape[0])
    return (
        x[rows, best],
        x.at[rows, best].set(0.0),
        x.at[:, best].add(1.0),
        jnp.take_along_axis(x, best[:, None], 1),
        jax.nn.one_hot(best, x.shape[1]),
    )


def along_a_dynamic_axis(x):
    return (
        jnp.sort(x, 1),
        jnp.argsort(x, 0),
        lax.top_k(x, 1),
        jnp.cumsum(x, 0),
        lax.cummax(x, 1),
        jax.nn.softmax(x @ x.T),
        x.var(0),
        lax.reduce(x, 0.0, lambda a, b: jnp.maximum(abs(a), abs(b)), (1,)),
    )


def loops(x):
    scanned = lax.scan(lambda c, row: (c * 0.5 + row, c), x[0], x, reverse=True)
    counted = lax.fori_loop(0, x.shape[1], lambda i, v: v + x[:, i], x[:, 0])
    return scanned, counted, lax.cond(x.sum() > 0, jnp.sin, jnp.cos, x)


def strided_windows(x):
    image = jnp.stack([x, -x], -1)[None]
    window = ((1, 3, 2, 1), (1, 2, 3, 1), "SAME")
    return (
        lax.conv_general_dilated(image, KERNEL, (2, 3), "SAME", dimension_numbers=NHWC),
        lax.conv_transpose(image, KERNEL, (2, 2), "SAME"),
        lax.reduce_window(image, -jnp.inf, lax.max, *window),
        lax.reduce_window(image, 0.0, lax.add, *window),
    )


def random_numbers(x):
    key = jax.random.key(3)
    return jax.random.uniform(key, x.shape), jax.random.key_data(jax.random.split(key, x.shape[0]))


@main_modes
@pytest.mark.parametrize(
    "function",
    [
        dimensions_as_values,
        moves,
        indexing,
        along_a_dynamic_axis,
        loops,
        strided_windows,
        random_numbers,
    ],
)
def test_dynamic_height_and_width(function, mode):
    calls = [(normal(*shape),) for shape in ((1, 1), (4, 7), (5, 3))][mode != "plain" :]
    assert_matches_jax(function, *calls, mode=mode, shapes=["h, w"], tolerance=1e-4)


@pytest.mark.parametrize(
    "mode", ["plain", *(pytest.param(m, marks=pytest.mark.slow) for m in ("xla", "native"))]
)
def test_gradient_of_strided_windows(mode):
    def loss(x):
        return sum((y**2).mean() for y in jax.jit(strided_windows)(x))

    f = converted(loss, (normal(1, 1),), mode, ["h, w"])
    for x in (normal(4, 7), normal(5, 3)):
        with tf.GradientTape() as tape:
            y = f(variable := tf.Variable(x))
        assert_trees_close(tape.gradient(y, variable), jax.jit(jax.grad(loss))(x), 1e-4)


@every_mode
def test_expressions_in_specs_and_constraints(mode):
    def function(audio, edges):
        frames = audio.reshape(-1, 16)
        return frames[:3] * 2, frames.sum(1) + edges[1:]

    calls = [(normal(16 * t), normal(t + 1)) for t in (3, 5)]
    assert_matches_jax(function, *calls, mode=mode, shapes=["16*t", "t+1"], constraints=["t >= 3"])


BROKEN = [
    ((6, 5), r"dimension 0 of args.0.* declared as 4.b"),
    ((8, 3), r"dimension 0 of args.1.* declared as b"),
    ((0, 0), "must be at least 1"),
    ((24, 6), r"constraint.*does not hold"),
]


@pytest.mark.any_jax
@every_mode
@pytest.mark.parametrize("jit_compile", [False, True])
def test_input_that_breaks_its_spec_fails_at_run_time(mode, jit_compile):
    f = jax2tf.convert(
        lambda x, y: x.reshape(4, -1) + y,
        polymorphic_shapes=["4*b", "b"],
        polymorphic_constraints=["b <= 5"],
        **MODES[mode],
    )
    specs = [tf.TensorSpec([None])] * 2
    traced = tf.function(lambda x, y: f(x, y), input_signature=specs, jit_compile=jit_compile)
    assert traced(tf.ones(8), tf.ones(2)).shape == (4, 2)
    for sizes, message in BROKEN[1:]:
        # Under XLA the message is the name of an op, which cannot hold spaces or punctuation.
        with pytest.raises(tf.errors.InvalidArgumentError, match=message.replace(" ", ".")):
            traced(*map(tf.ones, sizes))
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"(?s)args.0.*\[7"):
        traced(tf.ones(7), tf.ones(1))


@pytest.mark.parametrize(("sizes", "message"), BROKEN)
def test_known_sizes_are_checked_at_once(sizes, message):
    f = jax2tf.convert(
        lambda x, y: y, polymorphic_shapes=["4*b", "b"], polymorphic_constraints=["b <= 5"]
    )
    with pytest.raises(InputError, match=message):
        f(*map(tf.ones, sizes))


def test_fixed_size_is_checked_where_tensorflow_does_not_know_it():
    f = jax2tf.convert(lambda x: x.mean(), polymorphic_shapes=["b, 3"], enable_xla=False)
    traced = tf.function(lambda x: f(x), input_signature=[tf.TensorSpec(None)])
    assert traced(tf.ones((2, 3))) == 1
    for shape in ((2, 4), (2, 3, 2)):
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"args\[0\] is declared"):
            traced(tf.ones(shape))


@pytest.mark.parametrize("mode", ["plain", "xla"])
def test_bitwise_reduction_of_an_axis_that_may_turn_out_empty(mode):
    def fn(x):
        return [f(x[1:], (0,)) for f in (lax.reduce_and, lax.reduce_or, lax.reduce_xor)]

    x = np.uint8([[1, 2], [7, 200], [13, 255]])
    assert_matches_jax(fn, (x,), (x[:1],), mode=mode, shapes=["b, 2"])


def test_function_is_traced_once_for_all_sizes():
    traces = []
    f = jax2tf.convert(lambda x: traces.append(x) or x.shape[0], polymorphic_shapes=["b"])
    assert [int(f(np.ones(n))) for n in (2, 3, 4)] == [2, 3, 4]
    assert len(traces) == 1


@pytest.mark.parametrize(
    "shapes",
    [
        "b, ...",
        ["b, _"],
        [{"x": "(b, 3)", "y": jax2tf.PolyShape("b", ...)}],
        ({"x": "in, 3", "y": "in, d"},),
    ],
)
def test_spellings(shapes):
    f = jax2tf.convert(lambda d: d["x"].sum(1) + d["y"].sum(1), polymorphic_shapes=shapes)
    spec = tf.TensorSpec([None, 3])
    traced = tf.function(lambda d: f(d), input_signature=[{"x": spec, "y": spec}])
    assert traced({"x": tf.ones((2, 3)), "y": tf.ones((2, 3))}).numpy().tolist() == [6, 6]


def test_known_sizes_stay_known_to_tensorflow():
    f = converted(lambda x: jnp.tile(x, (2, 2)), (normal(2, 3),), shapes=["b, 3"])
    assert f.structured_outputs.shape.as_list() == [None, 6]


def test_eval_polymorphic_shape():
    evaluate = jax2tf.eval_polymorphic_shape(
        lambda x: jnp.concatenate([x, x]), polymorphic_shapes=["b, 3"]
    )
    spec, text = evaluate(tf.TensorSpec([None, 3]))
    assert (text, spec.dtype) == ("(2*b, 3)", np.float32)
