"""Exports to TF.js and TFLite, run on the real runtimes, where those have traps of their own."""

import contextlib
import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import needing, normal, slow_on_onnx, written
from jax import lax
from runtimes import run_onnx

import jax2tf
from jax2tf.errors import UnsupportedError

pytestmark = pytest.mark.any_jax

INF, NAN = np.inf, np.nan
FLOATS = np.float32([0, -0.0, 1, -1, 0.5, -2.5, 3, 1e-6, 100, -1e4, INF, -INF, NAN])
INTEGERS = np.int32([0, 1, -1, 7, -7, 33, 2**24 + 1, -(2**24) - 3, 2**31 - 1, -(2**31)])


@pytest.fixture(params=[needing("tfjs"), needing("tflite"), slow_on_onnx()])
def to(request):
    return request.param


@pytest.fixture
def check(to, tmp_path, request):
    """Writes `fn` as export does, and compares element by element. "b" is a dynamic batch."""

    def check(fn, *args, dynamic=True, assume_finite=False, rtol=1e-4, atol=1e-5):
        feeds = {f"x{i}": x for i, x in enumerate(args)}
        specs = {
            name: f"{x.dtype}[{','.join(map(str, ('b', *x.shape[1:])))}]" if dynamic else x
            for name, x in feeds.items()
        }
        path = tmp_path / "export"
        backend, entry, counts = written(
            lambda _, *xs: fn(*xs), specs, path, to, assume_finite=assume_finite
        )
        feeds = backend.as_stored(entry, feeds)
        if to == "tflite":
            runs = {"LiteRT": request.getfixturevalue("litert").run(path, entry.name, feeds)}
        elif to == "onnx":
            runs = {"ONNX Runtime": run_onnx(path, feeds)}
        else:
            node = request.getfixturevalue("node")
            runs = {name: node.run(path, feeds, name) for name in node.backends}
        expected = dict(zip(entry.outputs, map(np.asarray, jax.tree.leaves(jax.jit(fn)(*args)))))
        for where, outputs in runs.items():
            for name, array in expected.items():
                want = array.astype(backend.ports(entry).outputs[name][1])
                limits = (rtol, atol) if want.dtype.kind == "f" else (0, 0)
                label = f"{name} on {where}"
                np.testing.assert_allclose(outputs[name], want, *limits, err_msg=label, strict=True)
        return counts

    return check


def all_pairs(values):
    return [side.ravel() for side in np.meshgrid(values, values)]


def test_unary_functions_at_their_edges(check):
    names = "sign sqrt rsqrt exp expm1 log log1p sin cos tan asin acos atan erf logistic round"
    # With no absolute slack, so that small results count.
    check(lambda x: {name: getattr(lax, name)(x) for name in names.split()}, FLOATS, atol=1e-30)


def test_tangents_near_poles_and_zeros(check):
    turns = np.arange(-2000, 2000, 37) * np.pi / 2
    check(jnp.tan, np.float32([turns + 1e-3, turns - 3e-4]), atol=0)


def test_binary_functions_at_their_edges(check):
    def fn(x, y):
        results = {n: getattr(lax, n)(x, y) for n in ("div", "pow", "rem", "atan2", "max", "min")}
        return results | {"negated": ~(x > y), "by_root": x / jnp.sqrt(y), "by_zero": 0 * x}

    check(fn, *all_pairs(FLOATS))


def test_orders_with_nan_infinity_and_signed_zero(check):
    def fn(x):
        return x.max(1), x.argmax(1), x.argmin(1), jnp.sort(x), jnp.argsort(x)

    check(fn, np.stack(all_pairs(FLOATS), 1))


def test_top_k_with_nan_of_either_sign_is_exact_or_refused(check, to):
    x = np.float32([[INF, NAN, -NAN, -INF, 3, -0.0, 0]])
    refusal = pytest.raises(UnsupportedError, match="leave assume_finite on")
    with refusal if to != "tflite" else contextlib.nullcontext():
        check(lambda x: lax.top_k(x, 7), x)


def test_top_k_of_masked_values_takes_one_pass(check):
    x = np.float32([[-INF, -0.0, 0, -INF, 3, -1, 3, -INF]])
    counts = check(lambda x: lax.top_k(x, 7), x, assume_finite=True)
    assert sum(counts.get(op, 0) for op in ("TopKV2", "TOPK_V2", "TopK")) == 1


def test_integers_are_exact_over_their_whole_range(check):
    def fn(x, y):
        shifts = lax.shift_left, lax.shift_right_arithmetic, lax.shift_right_logical
        return {
            "arithmetic": (x * y, lax.div(x, y), lax.rem(x, y), -x, abs(x)),
            "bits": (x & y, x | y, x ^ y, [shift(x, y) for shift in shifts]),
            "moves": (lax.pad(x, y[-1] + 1, [(1, 2, 0)]), x[::3], x[::-1], jnp.sort(x)),
            "narrow": (x.astype(jnp.uint8) + y.astype(jnp.uint8), x.astype(jnp.int16)),
        }

    check(fn, *all_pairs(INTEGERS))


def test_casts_saturate(check):
    check(lambda x: [x.astype(t) for t in (jnp.int32, jnp.uint32, jnp.int8, bool)], FLOATS * 1e6)


def test_indices_out_of_range(check):
    def fn(x, index):
        at, update = x.at[index], index[:, None] * jnp.float32([1, -1])
        writes = at.set(update), at.add(update), at.max(update), at.mul(update, mode="clip")
        return x[index], jnp.take(x, index, 0), writes

    x = normal(6, 2)
    x[1] = NAN, INF
    check(fn, x, np.int32([1, 6, 99, -2, -7, 0]))


def test_booleans_move_and_loop(check):
    def fn(p, q):
        looped = lax.scan(lambda state, row: (state ^ row, state), q[0], p)
        moved = p[::-1], p[::2], p.T, jnp.pad(p, 1), jnp.split(p, 3, 1), jnp.full_like(p, q[0, 0])
        return looped, moved, jnp.where(p, q, q[:1]), p == q

    check(fn, normal(4, 3) > 0, normal(4, 3, seed=1) > 0)


def test_masks_are_broadcast_without_tiling(check):
    def fn(x):
        rows, columns = x[:, None], x[None]
        masked = jnp.where(rows > 0, columns, -INF), jnp.where(x.sum() > 0, x[0, 0], x)
        tiled = jnp.broadcast_to(rows, (len(FLOATS), *rows.shape))
        return masked, rows < columns, (rows > 0) & (columns < 1), 1 / tiled

    assert "BroadcastTo" not in check(fn, np.stack([FLOATS, FLOATS[::-1]]), rtol=1e-6, atol=0)


def test_ranks_above_the_limit(check):
    def fn(x, y):
        z = jnp.where(x > y, x * y, x - y)
        return z.transpose(6, 4, 2, 0, 5, 3, 1)[..., ::-1], z.sum((0, 2, 4, 6))

    check(fn, normal(2, 1, 3, 1, 2, 1, 2), normal(2, 2, 1, 2, 1, 3, 1))


def test_matmuls_of_vectors_and_of_views_of_one_array(check):
    def fn(x, y):
        return x[0] @ y, y @ x[0], y @ x, y.ravel() @ x.ravel()

    check(fn, normal(3, 3), normal(3, 3, seed=1), dynamic=False)


def test_transposes_inside_and_outside_a_loop(check):
    def fn(x):
        def step(i, y):
            return lax.switch(i, [lambda: jnp.tanh(y + x @ x).T, lambda: x, lambda: y * 2])

        return lax.fori_loop(0, (x[0, 0] < 9) * 4, step, x.T), x.T

    check(fn, normal(3, 3), dynamic=False)


def test_transposes_around_views_with_dynamic_sizes(check):
    def fn(x):
        pairs = (x[:, None] * x).transpose(2, 0, 1)
        return (pairs.reshape(3, -1) * normal(3, 1)).reshape(pairs.shape).transpose(1, 0, 2)

    check(fn, normal(4, 3))


def test_resizing_with_a_dynamic_batch(check):
    check(lambda x: jax.image.resize(x, (x.shape[0], 7, 9, 2), "bilinear"), normal(2, 4, 4, 2))


def test_rows_of_a_large_array_are_taken_whole(check, to):
    table = normal(300, 4, 16)
    table[1, 2, :3] = NAN, INF, -0.0

    def fn(ids, images):
        def step(total, image):
            return total / 2 + image, None

        return (
            jnp.asarray(table)[ids],
            jnp.asarray(table).at[ids].get(mode="fill"),
            jax.image.resize(images, (len(table), 40, 24, 16), "nearest"),
            lax.scan(step, images[0], images)[0],
        )

    ids = np.int32([[1, 299], [-1, 300], [-400, 1]])
    counts = check(fn, ids, normal(len(table), 20, 12, 16), dynamic=False)
    assert ("GatherNd" in counts) == (to == "tfjs")


def test_a_tied_embedding_and_weights_on_the_left(check):
    table, weights = jnp.asarray(normal(500, 32)), normal(32, 32, seed=1) / 6

    def fn(ids):
        return jax.vmap(jax.vmap(lambda i: table @ jnp.tanh(weights @ table[i])))(ids)

    check(fn, np.int32([[0, 499, 7], [3, 3, 250]]))


@pytest.mark.parametrize("length", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_an_axis_that_may_turn_out_empty(check, length):
    def fn(x):
        rest, whole = x[1:], (9 * x[1:]).astype(np.int32)
        narrow = whole.astype(np.int8)
        return (
            (rest.sum(0), rest.prod(0), rest.mean(0), (rest[:, :1] * rest[:, 0]).sum()),
            (rest.max(0, initial=-5), rest.min(0, initial=5), (rest > 0).any(0), (rest > 0).all(0)),
            (whole.sum(0), whole.prod(0), lax.reduce_and(whole, (0,)), lax.reduce_xor(whole, (0,))),
            (narrow.max(0, initial=-5), narrow.min(0, initial=5)),
            jnp.concatenate([x.argmax(1), rest.argmax(1)]),
            jnp.concatenate([x.astype(np.int32), jnp.broadcast_to(jnp.arange(6), rest.shape)]),
        )

    check(fn, normal(length, 6))


def test_approximate_gelu(check):
    check(jax.nn.gelu, np.float32([*FLOATS, *np.linspace(-12, 12, 97), 1e20, -1e20]), atol=1e-6)


def test_exact_gelu(check):
    weights = normal(3, 5)
    check(lambda x: jax.nn.gelu(x @ weights, False), normal(2, 3), assume_finite=True)


def test_random_bits_and_samples_are_jax_s(check):
    def fn(data, logits):
        key = jax.random.wrap_key_data(data[0])

        def step(key, row):
            key, draw = jax.random.split(key)
            return key, jax.random.categorical(draw, row)

        tokens = lax.scan(step, key, logits)[1]
        return tokens, jax.random.bits(key, logits.shape), jax.random.uniform(key, logits.shape)

    check(fn, np.uint32([[3, 2**32 - 5]] * 6), normal(6, 11), rtol=0, atol=0)


def test_unsigned_words_are_exact_over_their_whole_range(check):
    def fn(x, y):
        arithmetic = x + y, x - y, x * y, lax.rem(x, y), x & y, x | y, x ^ y, ~x, x << y, x >> y
        orders = x < y, x <= y, x > y, x >= y, x == y, x != y, lax.max(x, y), lax.min(x, y)
        casts = [(x + y).astype(dtype) for dtype in (np.float32, np.int32, np.uint8, np.int16)]
        moves = jnp.sort(x + y), (x + y).at[y].get(mode="fill"), lax.cond(y[1] > 0, abs, abs, x * y)
        return arithmetic, orders, casts, moves

    edges = [0, 1, 3, 15, 16, 17, 31, 32, 2**16 - 1, 2**16, 2**24 + 1, 2**31, 2**32 - 1]
    words = np.uint32([*edges, *np.random.default_rng(0).integers(2**32, size=12)])
    check(fn, *all_pairs(words), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [np.float32, np.int32, bool])
def test_loop_state_that_changes_places(check, dtype):
    def fn(x):
        def step(state, _):
            a, b, c, d = state
            return (d, a, b * np.ones(3, dtype), c), a

        return lax.scan(step, (x, x[::-1], x[:, ::-1], jnp.zeros_like(x)), length=5)

    check(fn, np.maximum(9 * normal(4, 3), 0).astype(dtype))


def test_complex_state_in_a_loop(check):
    def fn(x):
        def step(state, row):
            state = lax.cond(row[0] > 0, lambda: state * (0.5 + 0.5j) + row, lambda: state.conj())
            return state, state

        final, states = lax.scan(step, jnp.zeros(x.shape[1], np.complex64), x)
        return final.imag, abs(states)

    check(fn, normal(5, 3))


def test_fourier_transforms(check):
    def fn(x):
        spectrum = jnp.fft.rfft(x)
        return {
            "magnitude": abs(spectrum),
            "filtered": jnp.fft.irfft(spectrum * spectrum.conj() / (2 + 1j)),
            "factorised": jnp.fft.fft(x, 1200).imag,
            "image": jnp.fft.irfft2(jnp.fft.rfft2(x.reshape(-1, 5, 6)), (5, 7)),
        }

    # Sums of up to 1,200 terms, in another order than JAX's.
    check(fn, normal(2, 30), atol=1e-4)


def classifier(params, x):
    return {"logits": jax.nn.relu(x @ params["hidden"]) @ params["head"]}


PARAMS = {"hidden": normal(64, 256) / 8, "head": normal(256, 16) / 16}
INPUTS = {"x": "float32[b,64]"}


@pytest.mark.parametrize(
    ("to", "quantize", "share_of_size", "largest_error"),
    [
        needing("tfjs", "float16", 0.6, 0.01),
        needing("tfjs", "uint8", 0.35, 0.2),
        needing("tflite", "float16", 0.6, 0.01),
        needing("tflite", "dynamic", 0.4, 0.2),
        # The made-up inputs can leave the range of the examples, and are then clipped.
        needing("tflite", "int8", 0.4, 0.25),
    ],
)
def test_quantisation_shrinks_and_reports_its_error(
    to, quantize, share_of_size, largest_error, tmp_path
):
    options = {"inputs": INPUTS, "examples": [{"x": normal(256, 64)}], "quantize": quantize}
    report = jax2tf.export(classifier, PARAMS, tmp_path / "model", to=to, **options)
    assert report.verified
    assert 1e-5 < report.max_error < largest_error
    assert report.size_bytes < share_of_size * sum(x.nbytes for x in PARAMS.values())


@pytest.mark.parametrize("to", [needing("tflite")])
def test_named_signatures_share_their_weights(to, tmp_path, litert):
    embed = jax2tf.Signature(lambda params, x: {"hidden": x @ params["hidden"]}, INPUTS)
    path, x = tmp_path / "model.tflite", normal(5, 64)
    jax2tf.export(classifier, PARAMS, path, inputs=INPUTS, to=to, signatures={"embed": embed})
    for name, fn in (("serving_default", classifier), ("embed", embed.fn)):
        ((output, want),) = fn(PARAMS, x).items()
        np.testing.assert_allclose(litert.run(path, name, {"x": x})[output], want, atol=1e-4)
    assert path.stat().st_size < 1.2 * sum(x.nbytes for x in PARAMS.values())


def test_a_refusal_names_the_source_line(to, tmp_path):
    def fn(_, x):
        return jnp.linalg.eigvals(x)

    line = fn.__code__.co_firstlineno + 1
    with pytest.raises(UnsupportedError, match=rf"test_small_runtimes.py:{line}\b.*SavedModel"):
        jax2tf.export(fn, None, tmp_path / "model", inputs={"x": "float32[3,3]"}, to=to)
    assert not list(tmp_path.iterdir())


def test_an_output_that_is_always_empty(to, tmp_path):
    def fn(_, x):
        return x[:0], x[:, :0] > 0, x + 1

    assert jax2tf.export(fn, None, tmp_path / "model", inputs=INPUTS, to=to).verified


def test_sine_and_cosine_never_exceed_one(to, tmp_path):
    def fn(_, x):
        return jnp.sqrt(1 - jnp.cos(x) ** 2) >= 0, jnp.arcsin(jnp.sin(x)) < 2, jnp.cos(x)

    near_peaks = np.linspace(-1e-3, 1e-3, 500) + np.pi / 2 * np.arange(4)[:, None]
    x = np.float32([*near_peaks.ravel(), np.nan, np.inf])
    assert jax2tf.export(fn, None, tmp_path / "model", inputs={"x": x}, to=to).verified


def test_tfjs_without_node_is_written_but_not_verified(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    report = jax2tf.export(classifier, PARAMS, tmp_path / "model", inputs=INPUTS, to="tfjs")
    assert not report.verified
    assert "not verified" in str(report) and "npm install" in str(report)
    assert "logits" in json.loads((report.path / "model.json").read_text())["signature"]["outputs"]


def test_tflite_without_litert_says_how_to_install_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ai_edge_litert", None)
    with pytest.raises(jax2tf.MissingDependencyError, match="pip install ai-edge-litert"):
        jax2tf.export(classifier, PARAMS, tmp_path / "model", inputs=INPUTS, to="tflite")
    assert not list(tmp_path.iterdir())


def test_a_negated_comparison_keeps_nan_even_where_values_are_assumed_finite(check):
    check(lambda x, y: (~(x > y), ~(x <= y)), *all_pairs(FLOATS), assume_finite=True)


def test_a_residual_sum_of_one_row(check):
    check(lambda x: jnp.tanh(x) + x @ normal(8, 8), normal(1, 8), dynamic=False)


@pytest.mark.parametrize(("dtype", "low"), [("uint8", 0), ("int16", -(2**15)), ("int4", -8)])
def test_narrow_integer_weights_are_stored_narrow(check, dtype, low, tmp_path):
    table = jnp.asarray(np.random.default_rng(0).integers(low, -low or 256, (512, 128)), dtype)

    def fn(n):
        def step(i, total):
            return total + jnp.where(i < n[1], table, table[0, 0]).astype(np.int32).sum(0)

        return lax.fori_loop(
            0, n[0], step, jnp.where(n[0] > 0, table, table[0, 0])[0].astype(np.int32)
        )

    check(fn, np.int32([3, 2]), dynamic=False)
    files = [path for path in tmp_path.rglob("*") if path.is_file() and path.suffix != ".json"]
    assert sum(path.stat().st_size for path in files) < 1.2 * table.size * table.dtype.itemsize


@pytest.mark.parametrize("to", [needing("tflite")])
def test_a_long_range_is_not_stored(check, tmp_path):
    check(lambda x: x + jnp.arange(2**16), np.int32([3]), dynamic=False)
    assert (tmp_path / "export").stat().st_size < 2**12
