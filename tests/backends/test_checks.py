"""What JAX or a spec refuses, an export does not answer."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_trees_close, needing, normal, written
from jax import lax
from jax.experimental import checkify
from runtimes import run_onnx

import jax2tf
from jax2tf.errors import ExportError
from jax2tf.frontend import compat

FAILURES = (tf.errors.InvalidArgumentError, ExportError, RuntimeError)
MESSAGES = ["plain", "unused", "scan", "branch", "vmap", "endless", "condition", "body", "second"]
GOOD = np.ones(len(MESSAGES), np.float32)
WEIGHT = normal(len(GOOD), len(GOOD))


def positive(x, message):
    return eqx.error_if(x, x <= 0, f"the {message} check")


def guarded(weight, x):
    """Each element of `x` fails another check, unless it is positive."""

    def step(total, row):
        checkify.check(row > 0, "the scan check")
        return total + row, total

    checkify.check(x[0] > 0, "the plain check")
    positive(x[1], "unused")
    parts = [
        lax.scan(step, 0.0, jnp.ones(5).at[3].set(x[2]))[1].sum(),
        lax.cond(x[3] < 0.5, lambda: positive(x[3], "branch"), lambda: positive(x[3] + 5, "other")),
        jax.vmap(lambda y: positive(y, "vmap"))(jnp.ones(3).at[1].set(x[4])).sum(),
        lax.while_loop(lambda y: y < 9, lambda y: 2 * y, positive(x[5], "endless")),
        lax.while_loop(lambda y: positive(y, "condition") < 9, lambda y: 2 * y, x[6]),
        lax.while_loop(lambda y: y < 9, lambda y: 2 * positive(y, "body"), x[7]),
        eqx.branched_error_if(x[8], x[8] <= 0, jnp.int32(x[8] < 0), ["first", "the second check"]),
    ]
    return jnp.stack(parts).sum() + x @ weight


def in_jax(fn, *args):
    with compat.raising_checks():
        return jax.jit(fn)(*args)


def bad(place):
    return np.where(np.arange(len(GOOD)) == place, np.float32(-1), GOOD)


@pytest.fixture
def calls(request, tmp_path):
    """From a model, to a function that calls it for each runtime of the format."""

    def calls(fn, inputs, to, **options):
        written(fn, inputs, path := tmp_path / "model", to, **options)
        if to == "tfjs":
            node = request.getfixturevalue("node")
            return [lambda b=b, **xs: node.run(path, xs, b) for b in node.backends]
        if to == "onnx":
            return [lambda **xs: run_onnx(path, xs)]
        return [signatures(path, to)["serving_default"]]

    return calls


def signatures(path, to):
    if to == "savedmodel":
        return tf.saved_model.load(path).signatures
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(path))
    interpreter.allocate_tensors()
    return {key: interpreter.get_signature_runner(key) for key in interpreter.get_signature_list()}


def form(to, *, slow=False, **options):
    marks = [pytest.mark.needs(to), *[pytest.mark.slow] * slow]
    return pytest.param(to, options, marks=marks, id="-".join([to, *options]))


@pytest.mark.parametrize(
    ("to", "options"),
    [
        form("savedmodel"),
        form("savedmodel", jit_compile=True),
        form("savedmodel", trainable=True, slow=True),
        form("savedmodel", trainable=True, jit_compile=True, slow=True),
        form("tflite"),
        form("tflite", delegate="gpu", slow=True),
        form("tfjs"),
        form("onnx"),
    ],
)
def test_a_failed_check_fails_the_call_wherever_it_stands(to, options, calls):
    want = in_jax(guarded, WEIGHT, GOOD)
    for call in calls(guarded, {"x": GOOD}, to, params=WEIGHT, **options):
        for place, message in enumerate(MESSAGES):
            text = "GATHER_ND" if to == "tflite" else f"the {message} check"
            with pytest.raises(FAILURES, match=text):
                call(x=bad(place))
            assert_trees_close(call(x=GOOD)["output"], want)


@pytest.mark.any_jax
@pytest.mark.parametrize("to", [needing("tflite"), needing("tfjs"), needing("onnx")])
def test_inputs_that_break_their_specs_get_no_answer(to, calls):
    def fn(_, x, y):
        return x[:, :8].sum() + y.mean()

    inputs = {"x": "f32[b,4*t]", "y": "f32[b]"}
    cases = [
        ((2, 12), 2, "the constraint 2 >= t does not hold"),
        ((2, 6), 2, r"dimension 1 of x is declared as 4\*t"),
        ((2, 4), 3, "the size of dimension 0 of x"),
        ((2, 4), 1, "the size of dimension 0 of x"),
        ((0, 4), 0, "b must be at least 1"),
    ]
    for call in calls(fn, inputs, to, constraints=["t <= 2"]):
        for shape, rows, message in cases:
            with pytest.raises((*FAILURES, ValueError), match=None if to == "tflite" else message):
                call(x=normal(*shape), y=normal(rows))
            x, y = normal(3, 8), normal(3)
            assert_trees_close(call(x=x, y=y)["output"], jax.jit(fn)(None, x, y))


@pytest.mark.any_jax
@pytest.mark.parametrize(
    ("to", "op"), [needing("tflite", "TANH"), needing("tfjs", "Tanh"), needing("onnx", "Tanh")]
)
def test_a_dynamic_batch_or_a_check_of_weights_costs_no_op(to, op, tmp_path):
    def fn(scale, x):
        checkify.check(scale.min() > 0, "the scale is positive")
        return jnp.tanh(x)

    ops = written(fn, {"x": "f32[b,4]"}, tmp_path / "model", to, params=np.ones(2))[2]
    assert ops == {op: 1}


@pytest.mark.any_jax
@pytest.mark.needs("tflite")
def test_tflite_inputs_can_be_resized_in_turn_and_a_tensor_names_the_check(tmp_path):
    from ai_edge_litert.interpreter import Interpreter

    inputs, path = {"x": "f32[b]", "y": "f32[b]"}, tmp_path / "model"
    written(lambda _, x, y: x + y, inputs, path, "tflite")
    interpreter = Interpreter(str(path))
    for detail in interpreter.get_input_details():
        interpreter.resize_tensor_input(detail["index"], [3], strict=True)
        interpreter.allocate_tensors()
    interpreter.invoke()
    names = [detail["name"] for detail in interpreter.get_tensor_details()]
    assert any("dimension 0 of y is declared as b" in name for name in names)


@pytest.mark.any_jax
@pytest.mark.needs("tflite")
def test_tflite_outputs_are_void_after_a_failure_that_the_caller_ignores(tmp_path):
    from ai_edge_litert.interpreter import Interpreter

    def fn(_, x):
        x = positive(x, "input")
        return x.reshape(-1, 1, 1, 1, 1, 2) * 2, x.astype(jnp.bfloat16), x.astype(int), x > 1, 1.5

    written(fn, {"x": "f32[b,2]"}, tmp_path / "model", "tflite")
    interpreter = Interpreter(str(tmp_path / "model"))
    interpreter.resize_tensor_input(place := interpreter.get_input_details()[0]["index"], [3, 2])
    interpreter.allocate_tensors()
    assert list(interpreter.get_output_details()[1]["shape"]) == [3, 2]
    interpreter.set_tensor(place, -np.ones((3, 2), np.float32))
    with pytest.raises(RuntimeError, match="GATHER_ND"):
        interpreter.invoke()
    for detail, want in zip(interpreter.get_output_details(), [np.nan] * 2 + [-(2**31), 1, np.nan]):
        np.testing.assert_array_equal(interpreter.get_tensor(detail["index"]), want)


@pytest.mark.any_jax
@pytest.mark.parametrize("to", ["savedmodel", needing("tflite"), needing("tfjs")])
def test_a_check_sees_a_nan_that_a_fused_layer_would_drop(to, calls):
    def fn(weight, x):
        y = jax.nn.relu(x @ weight + weight[0])
        return eqx.error_if(y, jnp.isnan(y).any(), "no number")

    x = normal(2, len(WEIGHT))
    for call in calls(fn, {"x": x}, to, params=WEIGHT):
        assert_trees_close(call(x=x)["output"], fn(WEIGHT, x))
        with pytest.raises(FAILURES):
            call(x=np.where(x == x.max(), np.nan, x))


def counter(scale, state, x):
    """The new state is ready before the check is."""
    state = {"total": state["total"] + scale * x, "calls": state["calls"] + 1}
    return state["total"] + positive(jnp.tanh(2 * x).min(), "late") * state["calls"], state


STATE, ONES = {"total": np.zeros(2, np.float32), "calls": 0}, np.ones(2, np.float32)


@pytest.mark.any_jax
@pytest.mark.parametrize(
    ("to", "options"),
    [
        form("savedmodel"),
        form("savedmodel", jit_compile=True),
        form("savedmodel", trainable=True, jit_compile=True, slow=True),
        form("tflite"),
    ],
)
def test_a_call_that_fails_leaves_the_state_as_it_was(to, options, tmp_path):
    scale, path = np.float32([3, 2]), tmp_path / "model"
    jax2tf.export(counter, scale, path, inputs={"x": ONES}, state=STATE, to=to, **options)
    call, state = signatures(path, to)["serving_default"], STATE
    for _ in range(2):
        want, state = jax.jit(counter)(scale, state, ONES)
        assert_trees_close(call(x=ONES)["output"], want)
        with pytest.raises(FAILURES):
            call(x=-ONES)


@pytest.mark.any_jax
def test_timing_the_candidates_survives_a_state_that_runs_out(tmp_path):
    def fn(_, used, x):
        return eqx.error_if(x, used >= 4, "the cache is full") + used, used + 1

    jax2tf.export(fn, None, tmp_path, inputs={"x": ONES}, state=0, jit_compile="auto")
    call = signatures(tmp_path, "savedmodel")["serving_default"]
    assert [call(x=ONES)["output"][0] for _ in range(4)] == [1, 2, 3, 4]
    with pytest.raises(FAILURES, match="the cache is full"):
        call(x=ONES)


@pytest.mark.any_jax
@pytest.mark.parametrize("loaded", [False, True], ids=["convert", "loaded"])
def test_inside_a_callers_compilation_the_answer_is_void(loaded, tmp_path):
    def fn(x):
        x = eqx.branched_error_if(x, x.min() <= 0, jnp.argmin(x), ["first", "second"])
        return {"floats": x, "integers": x.astype(int)}

    if loaded:
        jax2tf.export(lambda _, x: fn(x), None, tmp_path, inputs={"x": ONES})
    inner = tf.saved_model.load(tmp_path) if loaded else jax2tf.convert(fn)
    compiled = tf.function(lambda x: inner(x), jit_compile=True, autograph=False)
    assert_trees_close(compiled(tf.constant(ONES)), jax.jit(fn)(ONES))
    got = compiled(tf.constant(-ONES))
    assert np.isnan(got["floats"]).all() and (got["integers"].numpy() == -(2**31)).all()


@pytest.mark.any_jax
def test_tensorflow_code_after_a_failed_check_does_not_run():
    calls = tf.Variable(0.0)

    def fn(x):
        x = positive(x, "early")
        return x + jax2tf.call_tf(lambda x: calls.assign_add(tf.reduce_sum(x)))(x)

    with pytest.raises(tf.errors.InvalidArgumentError, match="the early check"):
        jax2tf.convert(fn, enable_xla=False)(-ONES)
    assert calls.numpy() == 0


@pytest.mark.any_jax
@pytest.mark.parametrize(
    ("to", "options"), [form("tflite", quantize="int8"), form("tfjs", quantize="uint8", slow=True)]
)
def test_a_quantised_model_keeps_its_check(to, options, tmp_path, request):
    def fn(weight, x):
        return positive(x, "input") @ weight

    x, path = 1 + abs(normal(64, 64)), tmp_path / "model"
    options = {"inputs": {"x": "f32[b,64]"}, "examples": [{"x": x}], "to": to, **options}
    assert jax2tf.export(fn, normal(64, 64), path, **options).verified
    with pytest.raises(FAILURES):
        if to == "tfjs":
            request.getfixturevalue("node").run(path, {"x": -x})
        else:
            signatures(path, to)["serving_default"](x=-x)
