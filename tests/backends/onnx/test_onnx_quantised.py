"""Quantised ONNX files: their size, their error on new inputs, and the kernels that run them."""

from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import normal
from jax import lax

import jax2tf
from jax2tf import Recipe

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.any_jax

IMAGES = ("NHWC", "HWIO", "NHWC")
# The most bits that a weight may take in the file, and the largest error on new inputs.
LIMITS = {"float16": (17, 0.01), "dynamic": (9.5, 0.07), "int8": (10, 0.05), "int4": (6, 0.25)}
DENSE_KERNELS = {"dynamic": "MatMulIntegerToFloat", "int8": "QGemm", "int4": "MatMulNBits"}


def weight(*shape, seed=0):
    return normal(*shape, seed=[seed, *shape]) / np.float32(np.sqrt(np.prod(shape[:-1])))


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def export(fn, params, path, draw, quantize, **options):
    """Export with a dynamic batch, calibrated on what `draw(seed)` gives."""
    x = draw(0)
    spec = f"{x.dtype}[{','.join(map(str, ['b', *x.shape[1:]]))}]"
    examples = [{"x": draw(seed)} for seed in range(8)]
    options |= {"inputs": {"x": spec}, "examples": examples, "quantize": quantize}
    report = jax2tf.export(fn, params, path / "m.onnx", **options)
    assert report.verified
    return report


def run(path, **feeds):
    return onnxruntime.InferenceSession(path).run(None, feeds)[0]


def error(got, want):
    return np.sqrt(np.mean(np.square(got - np.float32(want)))) / np.std(np.float32(want))


def bits(report, params):
    return 8 * report.size_bytes / sum(w.size for w in jax.tree.leaves(params))


def nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from nodes(attribute.g)


def kernels(path):
    """The operators that ONNX Runtime runs, after its own fusion."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path.with_suffix(".optimised.onnx"))
    onnxruntime.InferenceSession(path, options)
    model = onnx.load(options.optimized_model_filepath, load_external_data=False)
    return Counter(node.op_type for node in nodes(model.graph))


def check(fn, params, path, draw, quantize, **options):
    """Export, check the size and the error on a new input, and return the kernels."""
    report = export(fn, params, path, draw, quantize, **options)
    most_bits, limit = LIMITS[quantize]
    assert bits(report, params) < most_bits
    assert error(run(report.path, x=draw(99)), fn(params, draw(99))) < limit
    return kernels(report.path)


MLP = {"a": weight(128, 256), "bias": normal(256) / 9, "b": weight(256, 256), "c": weight(256, 64)}


def mlp(p, x):
    return jax.nn.relu(jax.nn.relu(x @ p["a"] + p["bias"]) @ p["b"]) @ p["c"]


def rows(seed):
    return normal(32, 128, seed=seed)


@pytest.mark.parametrize(
    ("quantize", "expected"),
    [
        ("float16", {"Cast": 0}),
        ("dynamic", {"MatMulIntegerToFloat": 3, "DequantizeLinear": 0}),
        ("int8", {"QGemm": 2, "MatMulIntegerToFloat": 1, "Relu": 0}),
        ("int4", {"MatMulNBits": 3, "DequantizeLinear": 0}),
    ],
)
def test_dense_layers_run_on_fused_kernels(quantize, expected, tmp_path):
    found = check(mlp, MLP, tmp_path, rows, quantize)
    assert {name: found[name] for name in expected} == expected


@pytest.mark.parametrize("quantize", ["dynamic", "int8"])
def test_no_kernel_multiplies_uint8_by_int8(quantize, tmp_path):
    """That saturates on x86 without VNNI, above all where weights and inputs are all large."""
    signs = {"w": np.sign(weight(128, 256))}

    def draw(seed):
        return np.sign(rows(seed))

    check(lambda p, x: x @ p["w"], signs, tmp_path, draw, quantize)
    stored = {x.data_type for x in onnx.load(tmp_path / "m.onnx").graph.initializer}
    assert onnx.TensorProto.UINT8 in stored and onnx.TensorProto.INT8 not in stored


@pytest.mark.parametrize("quantize", ["dynamic", slow("int4")])
def test_a_row_does_not_depend_on_the_others(quantize, tmp_path):
    path, x = export(mlp, MLP, tmp_path, rows, quantize).path, rows(99)
    usual = run(path, x=x)
    x[0], x[1], x[2, 5], x[3, 0] = 0, 1e4 * x[1], np.nan, np.inf
    got = run(path, x=x)
    np.testing.assert_array_equal(got[4:], usual[4:])
    assert error(got[0], mlp(MLP, x[0])) < 0.3 and np.isnan(got[2:4]).all()
    assert run(path, x=x[:0]).shape == (0, 64)


CNN = {
    "first": weight(3, 3, 8, 64),
    "bias": normal(64) / 9,
    "grouped": weight(3, 3, 32, 64),
    "depthwise": weight(5, 3, 1, 64),
    "middle": weight(3, 3, 64, 64),
    "up": weight(4, 2, 64, 32) * 2,
}


def conv(x, w):
    groups = x.shape[-1] // w.shape[2]
    return lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, IMAGES, groups)


def cnn(p, x):
    x = jax.nn.relu(conv(x, p["first"]) + p["bias"])
    x = jax.nn.relu(x + conv(x, p["grouped"]))
    x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
    x = conv(jax.nn.relu6(2 * conv(x, p["depthwise"])), p["middle"])
    return lax.conv_transpose(x, p["up"], (2, 2), "SAME")


def images(seed):
    return normal(4, 12, 10, 8, seed=seed)


@pytest.mark.parametrize("quantize", ["int8", "dynamic", slow("float16")])
def test_convolutions(quantize, tmp_path):
    found = check(cnn, CNN, tmp_path, images, quantize)
    assert found["ConvTranspose"] == 1
    if quantize == "int8":
        assert (found["QLinearConv"], found["QLinearAdd"], found["QuantizeLinear"]) == (4, 1, 1)
    else:
        assert not found["DequantizeLinear"] and not found["Cast"]


def test_the_runtime_does_not_quantise_a_float_layer_between_integer_ones(tmp_path):
    params = {name: weight(3, 3, 8, 8, seed=i) for i, name in enumerate("abc")}

    def fn(p, x):
        return conv(jax.nn.relu(conv(jax.nn.relu(conv(x, p["a"])), p["b"])), p["c"])

    report = export(fn, params, tmp_path, images, Recipe("int8", weights={"b": "float32"}))
    assert kernels(report.path)["QLinearConv"] == 2


TIED = {"table": normal(512, 128), "qkv": weight(128, 384), "out": weight(128, 128)}


def language_model(p, x):
    h = p["table"][x]
    q, k, v = jnp.split((h @ p["qkv"]).reshape(*x.shape, 12, 32), 3, 2)
    h += jax.nn.dot_product_attention(q, k, v).reshape(h.shape) @ p["out"]
    return jax.nn.standardize(h) @ p["table"].T / 128


def tokens(seed):
    return np.random.default_rng(seed).integers(0, 512, (4, 16), np.int32)


@pytest.mark.parametrize("quantize", ["int4", "dynamic", slow("int8"), slow("float16")])
def test_a_tied_embedding_is_stored_once(quantize, tmp_path):
    found = check(language_model, TIED, tmp_path, tokens, quantize)
    if quantize in ("int4", "dynamic"):
        assert found[DENSE_KERNELS[quantize]] == 3


def recurrent(p, x):
    def step(state):
        return (state[0] + 1, jnp.tanh(state[1] @ p["w"] + x))

    return lax.while_loop(lambda state: state[0] < 2 + (x[0, 0] > 0), step, (0, x))[1]


@pytest.mark.parametrize("quantize", ["int4", slow("dynamic"), slow("int8")])
def test_a_layer_in_a_loop(quantize, tmp_path):
    params = {"w": weight(256, 256) / 2}
    found = check(recurrent, params, tmp_path, lambda seed: normal(32, 256, seed=seed), quantize)
    assert found["Loop"] == found[DENSE_KERNELS[quantize]] == 1


@pytest.mark.parametrize("quantize", ["int8", slow("int4")])
def test_a_layer_in_a_scan(quantize, tmp_path):
    def fn(w, x):
        def step(h, row):
            return (jnp.tanh(h @ w + row),) * 2

        return lax.scan(step, x, jnp.stack([x, -x, x / 2]), reverse=True)[1].sum(0)

    found = check(fn, weight(256, 256) / 2, tmp_path, lambda n: normal(32, 256, seed=n), quantize)
    assert found["Scan"] == found[DENSE_KERNELS[quantize]] == 1
    assert "ScatterND" not in found


@pytest.mark.parametrize("quantize", ["dynamic", slow("int4")])
def test_a_scan_over_layers(quantize, tmp_path):
    def fn(stack, x):
        return lax.scan(lambda h, w: (h + jnp.tanh(h @ w), None), x, stack)[0]

    found = check(fn, normal(3, 128, 128) / 16, tmp_path, rows, quantize)
    assert found[DENSE_KERNELS[quantize]] == 3


def test_int4_that_two_layers_read_is_not_dequantised_on_each_call(tmp_path):
    def fn(w, x):
        return jnp.tanh(x @ w) @ w

    def draw(seed):
        return normal(32, 256, seed=seed)

    assert not check(fn, weight(256, 256), tmp_path, draw, "int4")["DequantizeLinear"]


def test_weights_that_are_no_dense_layers(tmp_path):
    def fn(w, x):
        return jnp.einsum("bed,edf->bef", x, w)

    check(fn, normal(4, 128, 128), tmp_path, lambda seed: normal(8, 4, 128, seed=seed), "dynamic")


@pytest.mark.slow
@pytest.mark.parametrize("quantize", ["int4", "dynamic", "int8"])
def test_signatures_with_state_share_their_weights(quantize, tmp_path):
    def step(p, h, x):
        h = h / 2 + p["table"][x] @ p["out"]
        return h @ p["table"].T / 128, h

    params, start = {name: TIED[name] for name in ("table", "out")}, np.zeros((16, 128), "f4")
    inputs, examples = {"x": "i32[16]"}, [{"x": tokens(seed)[0]} for seed in range(12)]
    functions = {"step": step, "embed": lambda p, h, x: (p["table"][x], h)}
    signatures = {k: jax2tf.Signature(f, inputs, examples=examples) for k, f in functions.items()}
    options = {"to": "onnx", "state": start, "signatures": signatures, "quantize": quantize}
    report = jax2tf.export(None, params, tmp_path / "m", explicit_state=True, **options)
    x = tokens(99)[0]
    assert bits(report, params) < LIMITS[quantize][0]
    got = run(report.path / "step.onnx", x=x, state=start)
    assert error(got, step(params, start, x)[0]) < LIMITS[quantize][1]


@pytest.mark.parametrize("quantize", ["int8", slow("dynamic"), slow("int4"), slow("float16")])
def test_a_model_in_bfloat16(quantize, tmp_path):
    params = jax.tree.map(lambda w: jnp.asarray(w, jnp.bfloat16), MLP)

    def fn(p, x):
        return mlp(p, x.astype(jnp.bfloat16)).astype(jnp.float32)

    check(fn, params, tmp_path, rows, quantize)


@pytest.mark.parametrize("quantize", ["dynamic", slow("int8"), slow("int4"), slow("float16")])
def test_a_model_in_float64(quantize, tmp_path):
    with jax.enable_x64():
        params = jax.tree.map(np.float64, MLP)
        check(mlp, params, tmp_path, lambda seed: np.float64(rows(seed)), quantize)


@pytest.mark.parametrize("quantize", ["int8", slow("dynamic"), slow("float16")])
def test_the_oldest_opset(quantize, tmp_path):
    check(mlp, MLP, tmp_path, rows, quantize, opset=13)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "int4", "opset": 20}, "int4 from opset 21"),
        ({"quantize": Recipe("dynamic", weights={"a": "int4"}), "opset": 13}, "opset=21"),
        ({"quantize": Recipe("int8", integer_io=True)}, "drop integer_io"),
    ],
)
def test_what_onnx_cannot_hold_is_refused_before_tracing(options, message, tmp_path):
    def untraceable(p, x):
        return pytest.fail("traced")

    with pytest.raises(jax2tf.InputError, match=message):
        export(untraceable, MLP, tmp_path, rows, **options)


def integers(dtype, top):
    return jnp.asarray(np.clip(np.rint(normal(256, 256) * top / 3), -top - 1, top), dtype)


SCALES, BY_BLOCK = np.exp(normal(256)) / 500, np.exp(normal(8, 1, 256)) / 50


def by_block(q, x):
    return x @ (q.astype(x.dtype).reshape(8, 32, 256) * BY_BLOCK).reshape(256, 256)


def scaled_kernel(q, x):
    return conv(x.reshape(-1, 2, 2, 64), q.reshape(2, 2, 64, 256) * SCALES)


@pytest.mark.parametrize(
    ("weights", "fn", "opset", "most_bits"),
    [
        (jnp.asarray(weight(256, 256), jnp.bfloat16), lambda w, x: x @ w, 23, 17),
        (integers(jnp.int8, 127), lambda q, x: x @ (q * SCALES), 23, 9),
        (integers(jnp.int4, 7), by_block, 23, 6),
        slow(integers(jnp.int4, 7), by_block, 20, 10),
        slow(weight(256, 256).astype(np.float16), lambda w, x: x @ w, 23, 17),
        slow(integers(jnp.int8, 127), lambda q, x: q[x.argmax(1)] * SCALES, 23, 9),
        slow(integers(jnp.int8, 127), scaled_kernel, 23, 9),
    ],
)
def test_narrow_weights_stay_narrow_and_exact(weights, fn, opset, most_bits, tmp_path):
    report = jax2tf.export(
        fn, weights, tmp_path / "m.onnx", inputs={"x": "f32[b,256]"}, opset=opset
    )
    assert report.max_error < 1e-4 and not report.warnings
    assert bits(report, weights) < most_bits
