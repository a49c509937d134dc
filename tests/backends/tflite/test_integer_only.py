"""`integer_io`: files without a float, which are right on LiteRT and on TFLite Micro alike."""

import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from integer_files import RUNTIMES, dtypes_in, stream
from jax import lax
from jax.experimental import checkify
from litert_files import slow

import jax2tf

pytestmark = [pytest.mark.needs("tflite"), pytest.mark.needs("micro"), pytest.mark.any_jax]

# The budget holds on the export's own held-out examples. These are further ones, and few.
SLACK = 1.5


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def weight(*shape, seed=0):
    return normal(*shape, seed=seed) / np.float32(np.prod(shape[:-1]) ** 0.5)


def normals(*shape):
    return lambda seed: normal(*shape, seed=seed)


def with_weights(model, example):
    like, seeds = jax.eval_shape(model.init, jax.random.key(0), example), iter(range(999))

    def drawn(path, w):
        x = weight(*w.shape, seed=next(seeds))
        return x if w.ndim > 1 else ("scale" in str(path)) + 0.1 * x

    params = jax.tree.map_with_path(drawn, like)
    return lambda _, x: model.apply(params, x)


def export(fn, draw, folder, precision="int8", budget=None, to="tflite", **options):
    options.setdefault("inputs", {"x": jax.ShapeDtypeStruct(draw(0).shape, draw(0).dtype)})
    return jax2tf.export(
        fn,
        None,
        folder / ("model.tflite" if to == "tflite" else "model"),
        to=to,
        quantize=jax2tf.Recipe(precision, integer_io=True, budget=budget),
        examples=[{"x": draw(seed)} for seed in range(32)],
        **options,
    )


def assert_right_in_integers(report, fn, draw, state=None):
    assert "float32" not in dtypes_in(report) and not report.limits["integer-only hardware"]
    calls, want, step = [{"x": draw(seed)} for seed in range(100, 124)], [], jax.jit(fn)
    for call in calls:
        y, state = (step(None, **call), None) if state is None else step(None, state, **call)
        want.append(y)
    for where in RUNTIMES if report.to == "tflite" else ["Micro"]:
        gaps = stream(report, calls, where) - np.array(want)
        error = (
            np.mean(gaps != 0)
            if gaps.dtype.kind == "i"
            else np.sqrt(np.mean(gaps**2)) / np.std(want)
        )
        assert error < SLACK * report.quantization["budget"], where


def precisions(report):
    return {layer["precision"] for layer in report.quantization["layers"]}


# ---- State ----


def buffered(_, past, x):
    window = jnp.concatenate([past, jax.nn.relu(x)], 1)
    return jax.nn.relu(window.reshape(1, -1) @ weight(32, 16)) @ weight(16, 16), window[:, 1:]


def lstm(_, state, x):
    i, f, g, o = jnp.split(x @ weight(8, 64) + state[0] @ weight(16, 64), 4, 1)
    c = jax.nn.sigmoid(f + 1) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
    h = jax.nn.sigmoid(o) * jnp.tanh(c)
    return h @ weight(16, 8), (h, c)


def ring(_, state, x):
    rows, count = state[0].at[state[1] % 6].set(x[0]), state[1] + 1
    return jnp.roll(rows, -count, 0).reshape(1, -1) @ weight(48, 16), (rows, count)


STREAMS = {
    "buffer": (buffered, normals(1, 1, 8), jnp.zeros((1, 3, 8))),
    "lstm": (lstm, normals(1, 8), (jnp.zeros((1, 16)), jnp.full((1, 16), 0.5))),
    "ring": (ring, normals(1, 8), (jnp.zeros((6, 8)), jnp.int32(0))),
}


@pytest.mark.parametrize(
    ("name", "to"),
    [("buffer", "micro"), slow("lstm", "micro"), slow("ring", "micro")]
    + [slow(name, "tflite") for name in STREAMS],
)
def test_held_state_is_integers(name, to, tmp_path):
    fn, draw, state = STREAMS[name]
    assert_right_in_integers(export(fn, draw, tmp_path, to=to, state=state), fn, draw, state)


def test_explicit_state_starts_as_zero_bytes_and_is_fed_back_as_it_is(tmp_path):
    fn, draw, state = STREAMS["buffer"]
    report = export(fn, draw, tmp_path, state=state, explicit_state=True)
    codes = {x["name"]: (x["scale"], x["zero_point"]) for x in report.quantization["codes"]}
    assert codes["state"] == codes["new_state"] and codes["state"][1] == 0
    assert_right_in_integers(report, fn, draw, state)


@pytest.mark.slow
def test_state_that_keeps_growing_is_named(tmp_path):
    def fn(_, total, x):
        return jnp.tanh(x @ weight(8, 8)) + 1e-4 * total, total + jnp.abs(x)

    report = export(fn, normals(1, 8), tmp_path, state=jnp.zeros((1, 8)))
    assert any(re.match("state grows to .* clipped", text) for text in report.warnings)


# ---- Ops ----


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, ids):
        x = 7 * nn.Embed(50, 16)(ids)
        x += nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(x), mask=nn.make_causal_mask(ids))
        return nn.Dense(20)(x + nn.Dense(16)(nn.gelu(nn.Dense(32)(nn.RMSNorm()(x)))))


def tokens(seed):
    return np.random.default_rng(seed).integers(50, size=(1, 8), dtype=np.int32)


def pixels(seed):
    return np.random.default_rng(seed).integers(256, size=(1, 16, 16, 3), dtype=np.int16)


def images():
    layers = [lambda x: x / 255 - 0.5, nn.Conv(8, (3, 3), 2), nn.GroupNorm(2), nn.swish]
    layers += [lambda x: nn.max_pool(x, (3, 3), (2, 2), [(1, 1), (1, 1)])]
    layers += [nn.Conv(8, (3, 3), feature_group_count=8), nn.relu6]
    layers += [lambda x: nn.avg_pool(x, (2, 2)).reshape(1, -1), nn.Dense(10)]
    return with_weights(nn.Sequential(layers), pixels(0))


def functions(_, x):
    first, y = x[:, :1], x[:, ::-1]
    parts = [jnp.log(abs(x) + 0.5), jnp.sqrt(x * x + 0.1), jnp.exp(-x * x), jnp.sin(x), nn.elu(x)]
    parts += [nn.leaky_relu(x), nn.softplus(x), nn.hard_swish(x), nn.gelu(x, approximate=False)]
    parts += [x / (1 + abs(y)), abs(lax.complex(x, y)), jnp.where(x > first, x, x + 0.1)]
    parts += [x.clip(-1, 1), x.cumsum(1) / 4, x[:, np.int32([5, 0, 2])], nn.log_softmax(x) / 4]
    return jnp.concatenate([*parts, x.max(1)[:, None], x.min(1)[:, None]], 1)


def looping(_, x):
    def turn(h, row):
        return (h := 0.5 * h + jnp.tanh(row @ weight(8, 8) + x[0])), h

    rows = lax.scan(turn, jnp.zeros(8), x)[1]
    return lax.cond(x.sum() > 0, lambda: rows * 1.01, lambda: rows)


def masked(_, x):
    keep = (x > -9) & (np.arange(8) < np.int32([[3], [8], [5], [6]]))
    by_factor = nn.softmax(x - 1e9 * (1 - keep.astype(x.dtype)))
    largest = jnp.where(keep, x, -jnp.inf).max(1, keepdims=True)
    return (
        nn.softmax(x, where=keep) + by_factor + largest / keep.astype(x.dtype).sum(1, keepdims=True)
    )


def convolutions():
    layers = [nn.Conv(8, 3, kernel_dilation=2, padding="CAUSAL"), nn.relu]
    layers += [nn.Conv(8, 3, feature_group_count=8), nn.relu6, nn.ConvTranspose(4, 4, (2,))]
    return with_weights(nn.Sequential(layers), normal(1, 12, 4))


def classes(_, x):
    return jnp.argmax(nn.relu(x @ weight(16, 32)) @ weight(32, 5), -1)


def spectrogram(_, x):
    magnitudes = jnp.abs(jnp.fft.rfft(x * np.float32(np.hanning(128))))
    return jnp.log(magnitudes @ abs(weight(65, 16)) + 1e-3) @ weight(16, 8)


# The function, its inputs, the precision and the budget.
MODELS = {
    "transformer": (with_weights(Transformer(), tokens(0)), tokens, "int8", None),
    "functions": (functions, normals(4, 16), "int16", 0.005),
    "looping": (looping, normals(6, 8), "int8", None),
    "masked": (masked, normals(4, 8), "int16", 0.01),
    "convolutions": (convolutions(), normals(1, 12, 4), "int16", 0.001),
    "images": (images(), pixels, "int8", None),
    "relu6": (lambda _, x: nn.relu6(3 * x) @ weight(64, 64), normals(1, 64), "int8", None),
    "classes": (classes, normals(32, 16), "int8", None),
    "classes in int16": (classes, normals(32, 16), "int16", 0.02),
    "spectrogram": (spectrogram, lambda n: normal(2, 128, seed=n) / 2 ** (n % 5), "int16", None),
    "counts": (
        lambda _, x: x / 1e5 @ weight(16, 8),
        lambda n: np.int32(1e5 * normal(4, 16, seed=n)),
        "int8",
        None,
    ),
}
QUICK = [("transformer", "micro"), ("functions", "tflite"), ("looping", "tflite")]


@pytest.mark.parametrize(
    ("name", "to"),
    [(n, to) if (n, to) in QUICK else slow(n, to) for n in MODELS for to in ("tflite", "micro")],
)
def test_every_op_is_on_integers(name, to, tmp_path):
    fn, draw, precision, budget = MODELS[name]
    assert_right_in_integers(export(fn, draw, tmp_path, precision, budget, to), fn, draw)


@pytest.mark.slow
def test_dynamic_dimensions_and_checks_bring_no_float(tmp_path):
    def fn(_, x):
        checkify.check(x.min() > -2, "too low")
        return jax.nn.standardize(x @ weight(8, 16))

    report = export(
        fn,
        lambda n: abs(normal(4, 8, seed=n)),
        tmp_path,
        inputs={"x": "f32[b,8]"},
        ranges={"x": (0, 4)},
    )
    assert "float32" not in dtypes_in(report) and report.op_counts["GATHER_ND"]


def test_an_op_that_stays_in_floats_is_the_first_warning(tmp_path):
    report = export(lambda _, x: lax.top_k(x, 4)[0], normals(4, 8), tmp_path)
    assert "float32" in dtypes_in(report)
    assert re.search(
        r"cannot run the whole model: .* at \S*test_integer_only.py", report.warnings[0]
    )


@pytest.mark.slow
def test_integers_that_pass_through_floats_stay_exact(tmp_path):
    def fn(_, x):
        return jnp.floor(x * 0.37).astype(jnp.int32)

    def draw(seed):
        return np.int32(1e4 * normal(64, seed=seed))

    got = stream(export(fn, draw, tmp_path), [{"x": draw(99)}], "builtin")
    np.testing.assert_array_equal(got[0], fn(None, draw(99)))


# ---- The budget ----


def deep(_, x):
    for seed in range(6):
        x = nn.relu(x @ (1.4 * weight(32, 32, seed=seed)))
    return x @ weight(32, 32, seed=9)


@pytest.mark.parametrize(
    ("precision", "budget", "widest"),
    [slow("int8", 0.022, "int16"), ("int16", 0.002, "int16 weights")],
)
def test_the_budget_widens_layers_within_integers(precision, budget, widest, tmp_path):
    report = export(deep, normals(8, 32), tmp_path, precision, budget)
    assert widest in precisions(report) <= {"int8", "int16", "int16 weights"}
    assert_right_in_integers(report, deep, normals(8, 32))


SPREAD, MEAN = np.geomspace(0.02, 20, 24, dtype=np.float32), normal(24)


def policy(_, x):
    return jnp.tanh(nn.swish((x - MEAN) / SPREAD @ weight(24, 32)) @ weight(32, 12))


def observations(seed):
    return normal(1, 24, seed=seed) * SPREAD + MEAN


def test_an_input_whose_scale_is_the_error_is_named(tmp_path):
    with pytest.raises(jax2tf.VerificationError, match=r'the input x of(?s:.*)"int16"') as caught:
        export(policy, observations, tmp_path)
    assert "matmul" not in str(caught.value) and "the output output" not in str(caught.value)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_int16_is_the_way_out_for_that_input(tmp_path):
    assert_right_in_integers(export(policy, observations, tmp_path, "int16"), policy, observations)


@pytest.mark.slow
def test_a_value_that_16_bits_cannot_hold_is_refused_with_its_line(tmp_path):
    def fn(_, x):
        return jnp.log(jnp.square(x * np.geomspace(1e-2, 1, 16, dtype=np.float32)).mean(0))

    with pytest.raises(jax2tf.VerificationError, match=r"even with(?s:.*)test_integer_only.py"):
        export(fn, normals(8, 16), tmp_path)


def test_int8_on_micro_falls_back_to_no_hybrid_layer(tmp_path):
    def fn(_, x, ids):
        return policy(None, x) + jnp.asarray(normal(200, 12))[ids]

    examples = [{"x": observations(n), "ids": tokens(n)[0, :1]} for n in range(32)]
    inputs = {"x": "f32[1,24]", "ids": "i32[1]"}
    report = jax2tf.export(
        fn, None, tmp_path / "model", to="micro", inputs=inputs, examples=examples, quantize="int8"
    )
    assert {"int8 weights", "int16"} <= precisions(report) and report.max_error < 0.04
