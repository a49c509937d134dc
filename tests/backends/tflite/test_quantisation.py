"""Narrow weights and int8 arithmetic on LiteRT."""

import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import normal
from jax import lax
from litert_files import allocated, export, run, slow

import jax2tf

pytestmark = [pytest.mark.needs("tflite"), pytest.mark.any_jax]

# The root mean square error, over the answer's spread. An 8-bit range that spans 8 standard
# deviations is off by 0.009 of one, and float16 by 0.0002; these models have up to a dozen steps.
BOUNDS = {"float16": 0.002, "dynamic": 0.03, "int8": 0.06, "int16": 0.03, "int4": 0.25}


def error(got, want):
    return np.sqrt(np.mean((got - np.asarray(want)) ** 2)) / np.std(want)


class Mobile(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.relu6(nn.Conv(32, (3, 3), 2, [(1, 1), (1, 1)])(x))
        y = nn.hard_swish(nn.Conv(32, (7, 7), feature_group_count=32)(x))
        x = x + nn.Conv(32, (3, 3), feature_group_count=2)(y * nn.sigmoid(y))
        x = nn.ConvTranspose(32, (2, 2), (2, 2))(nn.max_pool(x, (2, 2), (2, 2)))
        return nn.Dense(40)(jnp.concatenate([x, nn.tanh(x)], -1).mean((1, 2)))


class Recurrent(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.RNN(nn.GRUCell(48))(x)
        w = self.param("w", nn.initializers.lecun_normal(), (48, 48))
        return lax.cond(x.sum() > 1e9, lambda: -(x @ w), lambda: x @ w)


class Masked(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.MultiHeadDotProductAttention(2)(x, mask=nn.make_causal_mask(x[..., 0]))


MODELS = {
    "mobile": (Mobile(), (8, 8, 8)),
    "recurrent": (Recurrent(), (5, 48)),
    "masked": (Masked(), (6, 48)),
}
# Each model and each precision at least once.
QUICK = [
    ("mobile", "int8"),
    ("mobile", "int16"),
    ("mobile", "int4"),
    ("recurrent", "dynamic"),
    ("masked", "float16"),
]


@pytest.mark.parametrize(
    ("name", "quantize"), [x if x in QUICK else slow(*x) for x in itertools.product(MODELS, BOUNDS)]
)
def test_the_error_is_that_of_rounding(name, quantize, tmp_path):
    model, shape = MODELS[name]
    x = normal(16, *shape)
    like = jax.eval_shape(model.init, jax.random.key(0), x)
    params = jax.tree.map(
        lambda w: normal(*w.shape) / np.float32(np.sqrt(w.size / w.shape[-1] + 9)), like
    )
    inputs = {"x": f"f32[b,{','.join(map(str, shape))}]"}
    report = export(model.apply, params, tmp_path, inputs, quantize=quantize, examples=[{"x": x}])
    assert (
        1e-5 < error(run(report, x=x)["output"], jax.jit(model.apply)(params, x)) < BOUNDS[quantize]
    )
    assert not [x for x in report.quantization["layers"] if "alone" in x["reason"]]


@pytest.mark.parametrize("quantize", ["int8", slow("int16")])
def test_quantised_values_are_padded_where_a_dynamic_dimension_may_leave_none(quantize, tmp_path):
    model = nn.Sequential([nn.Conv(32, (3, 3), padding="VALID") for _ in range(2)])
    x = normal(8, 9, 9, 8)
    params = model.init(jax.random.key(0), x)

    def fn(params, x):
        return jnp.pad(model.apply(params, x), ((0, 0), (1, 0), (1, 0), (0, 0)))

    inputs = {"x": "f32[b,h,w,8]"}
    report = export(fn, params, tmp_path, inputs, quantize=quantize, examples=[{"x": x}])
    assert {layer["precision"] for layer in report.quantization["layers"]} == {quantize}
    assert error(run(report, x=x)["output"], fn(params, x)) < BOUNDS[quantize]
    tiny = x[:1, :2, :3]
    np.testing.assert_array_equal(run(report, x=tiny)["output"], fn(params, tiny), strict=True)


@pytest.mark.parametrize("dtype", ["int8", slow("int16")])
def test_integer_inputs_and_outputs_leave_no_float(dtype, tmp_path):
    model, x = nn.Sequential([Mobile(), lambda y: nn.softmax(8 * y)]), normal(16, 8, 8, 8)
    params = jax.jit(model.init)(jax.random.key(0), x)
    recipe = jax2tf.Recipe(dtype, integer_io=True, budget=0.2)
    report = export(model.apply, params, tmp_path, {"x": x}, quantize=recipe)
    assert report.signatures["serving_default"]["outputs"] == {"output": f"{dtype}[16,40]"}
    (taken, given), limits = report.quantization["codes"], np.iinfo(dtype)
    values = np.clip(np.rint(x / taken["scale"]) + taken["zero_point"], limits.min, limits.max)
    got = run(report, x=values.astype(dtype))["output"].astype(np.float32)
    want = jax.jit(model.apply)(params, x)
    assert error((got - given["zero_point"]) * given["scale"], want) < 0.06
    assert not report.limits["integer-only hardware"]
    assert np.float32 not in {t["dtype"] for t in allocated(report).get_tensor_details()}


@pytest.mark.parametrize(
    ("quantize", "share"),
    [slow("float16", 0.52), ("dynamic", 0.33), slow("int8", 0.36), ("int4", 0.16)],
)
def test_a_tied_embedding_is_stored_once(quantize, share, tmp_path):
    def fn(table, ids):
        return jnp.tanh(table[ids]) @ table.T

    table, ids = jnp.asarray(normal(500, 128)), np.arange(0, 500, 5, dtype=np.int32)
    report = export(
        fn, table, tmp_path, {"ids": "i32[b]"}, quantize=quantize, examples=[{"ids": ids}]
    )
    assert report.size_bytes < share * table.nbytes
    assert error(run(report, ids=ids)["output"], fn(table, ids)) < BOUNDS[quantize]


@pytest.mark.parametrize("quantize", [x if x == "int8" else slow(x) for x in BOUNDS])
def test_a_constant_mask_is_left_exact(quantize, tmp_path):
    mask, x = np.triu(np.full((40, 40), -1e9, np.float32), 1), normal(40, 40)

    def fn(w, x):
        return nn.softmax(x @ w + mask)

    report = export(fn, x / 8, tmp_path, {"x": x}, quantize=quantize)
    got = run(report, x=x)["output"]
    assert not np.triu(got, 1).any() and error(got, fn(x / 8, x)) < BOUNDS[quantize]


def test_a_large_bias_beside_tiny_weights(tmp_path):
    weights, bias, x = normal(8, 8) * np.float32([1e-9] + [1] * 7), 3 + normal(8), normal(9, 8)
    report = export(lambda w, x: x @ w + bias, weights, tmp_path, {"x": x}, quantize="int8")
    assert error(run(report, x=x)["output"], x @ weights + bias) < BOUNDS["int8"]


@pytest.mark.parametrize("spec", ["i32[]", "i32[b,t]", slow("i32[2,t]")])
def test_an_int4_table_is_read_at_any_shape(spec, tmp_path):
    table = jnp.asarray(normal(50, 64))
    report = export(lambda table, ids: table[ids], table, tmp_path, {"ids": spec}, quantize="int4")
    ids = np.int32(49) if spec == "i32[]" else np.int32([[0, 49, -1], [7, 70, 3]])
    assert report.op_counts["EMBEDDING_LOOKUP"] == 1
    assert error(run(report, ids=np.asarray(ids))["output"], table[ids]) < 0.1
