"""Weights that are packed in JAX stay packed in the file, and ordinary folds still happen."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from helpers import lowered, needing, normal, ops, written
from jax import lax

import jax2tf

pytestmark = pytest.mark.any_jax

N = 512
FORMATS = ["savedmodel", needing("tflite"), needing("tfjs")]
_rng = np.random.default_rng(0)


def integers(dtype, *shape, below=None):
    limits = jnp.iinfo(dtype)
    bounds = (0, below) if below else (limits.min, int(limits.max) + 1)
    return _rng.integers(*bounds, shape).astype(dtype)


def floats(*shape):
    return _rng.normal(size=shape).astype(np.float32)


def nibbles(w):
    return jnp.stack([w & 15, w >> 4], -1).reshape(N, N)


def nibbles_of_words(w, scales):
    unpacked = (w[:, None] >> 4 * jnp.arange(8)[:, None]) & 15
    return ((unpacked - 8).reshape(4, -1, N) * scales).reshape(N, N)


def trits(w):
    return jnp.stack([w.astype("int32") // 3**i % 3 - 1.0 for i in range(4)], -1).reshape(N, N)


def grown_by_quarters(w):
    while (width := w.shape[1]) < N:
        w = jnp.concatenate([w, w[:, : min(N - width, width // 4)] * 0.5], 1)
    return w


# By kind: a function that gives an N by N matrix, and its operands.
PACKED = {
    "bits": (lambda w: 2.0 * jnp.unpackbits(w, axis=1) - 1, integers("uint8", N, N // 8)),
    "bit planes": (
        lambda w: jnp.concatenate([jnp.where((w >> i) & 1, 1.0, -1.0) for i in range(8)], 1),
        integers("uint8", N, N // 8),
    ),
    "bits of words": (
        lambda w: ((w[..., None] >> jnp.arange(32, dtype="uint32")) & 1).reshape(N, N) - 0.5,
        integers("uint32", N, N // 32),
    ),
    "nibbles": (lambda w, s: (nibbles(w) - 8.0) * s, integers("uint8", N, N // 2), floats(N)),
    "signed nibbles": (
        lambda w: jnp.concatenate([(w >> 4) * 0.1, ((w << 4) >> 4) * 0.1], 1),
        integers("int8", N, N // 2),
    ),
    "nibbles of words": (nibbles_of_words, integers("int32", N // 8, N), floats(4, 1, N)),
    "trits": (trits, integers("uint8", N, N // 4, below=81)),
    "int8": (lambda w, s: w * s, integers("int8", N, N), floats(N)),
    "int8 by input": (lambda w, s: w * s, integers("int8", N, N), floats(N, 1)),
    "flat int8": (lambda w: (w * 0.01).reshape(N, N), integers("int8", N * N)),
    "zero point": (
        lambda w, s: (w.astype("int32") - 100) * s,
        integers("uint8", N, N),
        floats(N),
    ),
    "int4": (lambda w, s: w.astype("float32") * s, integers(jnp.int4, N, N), floats(N)),
    "int16": (lambda w: w * 1e-4, integers("int16", N, N)),
    "bytes of words": (
        lambda w: lax.bitcast_convert_type(w, jnp.int8).reshape(N, N) * 0.01,
        integers("int32", N, N // 4),
    ),
    "signs": (lambda w: jnp.where(w, 1.0, -1.0), floats(N, N) > 0),
    "codebook": (lambda w, table: table[w], integers("uint8", N, N), floats(256)),
    "codebook of nibbles": (
        lambda w, table: table[nibbles(w)],
        integers("uint8", N, N // 2),
        floats(16),
    ),
    "codebook of vectors": (
        lambda w, table: table[w].reshape(N, N),
        integers("uint8", N, N // 8),
        floats(256, 8),
    ),
    "low rank": (jnp.matmul, floats(N, 16), floats(16, N)),
    "kronecker": (jnp.kron, floats(8, 8), floats(64, 64)),
    "tile": (lambda w: jnp.tile(w, (1, N // 16)), floats(N, 16)),
    "repeat": (lambda w: jnp.repeat(w, N // 16, 1), floats(N, 16)),
    "pad": (lambda w: jnp.pad(w, ((0, 0), (0, N - 16))), floats(N, 16)),
    "small copies": (
        lambda w: jnp.concatenate([w * (i + 1) for i in range(N // 16)] * 8, 1),
        floats(N, 2),
    ),
    "chain": (grown_by_quarters, floats(N, 16)),
    "one-hot": (lambda w: jax.nn.one_hot(w, N), integers("int32", N, below=N)),
    "sparse": (
        lambda places, values: jnp.zeros(N * N).at[places].set(values).reshape(N, N),
        _rng.permutation(N * N)[:4096].astype("int32"),
        floats(4096),
    ),
    "circulant": (lambda w: w[(jnp.arange(N)[:, None] - jnp.arange(N)) % N], floats(N)),
}


def size_of(path):
    return sum(file.stat().st_size for file in [path, *path.rglob("*")] if file.is_file())


@pytest.mark.parametrize("to", FORMATS)
def test_all_kinds_together_stay_packed(to, tmp_path, request):
    def fn(params, x):
        return [x @ unpack(*weights) for (unpack, *_), weights in zip(PACKED.values(), params)]

    params, x, path = [weights for _, *weights in PACKED.values()], normal(2, N), tmp_path / "m"
    _, entry, _ = written(fn, {"x": x}, path, to, params=params)
    # The graph's own bytes. Any one matrix, unpacked, would add 500,000 or more.
    assert size_of(path) < sum(w.nbytes for w in jax.tree.leaves(params)) + 400_000

    if to == "savedmodel":
        outputs = tf.saved_model.load(path).signatures[entry.name](x=tf.constant(x))
    elif to == "tflite":
        outputs = request.getfixturevalue("litert").run(path, entry.name, {"x": x})
    else:
        outputs = request.getfixturevalue("node").run(path, {"x": x}, "wasm")
    for kind, name, want in zip(PACKED, entry.outputs, jax.jit(fn)(params, x), strict=True):
        # Sums of 512 terms, in another order.
        np.testing.assert_allclose(outputs[name], want, atol=1e-5 * abs(want).max(), err_msg=kind)


@pytest.mark.slow
@pytest.mark.parametrize("to", FORMATS)
@pytest.mark.parametrize("kind", PACKED)
def test_each_kind_stays_packed(kind, to, tmp_path):
    unpack, *weights = PACKED[kind]
    options = {"inputs": {"x": "float32[b,512]"}, "to": to}
    report = jax2tf.export(lambda w, x: x @ unpack(*w), weights, tmp_path / "m", **options)
    graph_bytes = 50_000 if to == "savedmodel" else 32_000
    assert report.size_bytes < sum(w.nbytes for w in weights) + graph_bytes


@pytest.mark.needs("tflite")
def test_unpacking_that_the_target_cannot_run_is_folded(tmp_path):
    def fn(w, x):
        # LiteRT has no float4, and the cast makes the weight four times as large.
        return x @ w.astype(jnp.float32)

    weights = floats(64, 64).astype(jnp.float4_e2m1fn)
    report = jax2tf.export(fn, weights, tmp_path / "m", inputs={"x": normal(2, 64)}, to="tflite")
    assert report.op_counts == {"FULLY_CONNECTED": 1}


def test_a_pruning_mask_folds_into_its_weight():
    weights, mask = floats(256, 256), floats(256, 256) > 0

    def pruned(x):
        return x @ (weights * (1 - lax.convert_element_type(jnp.asarray(mask), "float32")))

    counts = ops(pruned, normal(2, 256))
    assert counts == {"matmul": 1}


def test_small_masks_position_tables_and_narrow_biases_are_folded():
    causal, bias = np.tri(128, dtype=bool), floats(4096).astype(jnp.bfloat16)

    def fn(scores, rows, wide):
        table = jnp.sin(jnp.outer(np.arange(32.0), 0.5 ** np.arange(32.0)))
        return scores + jnp.where(causal, 0, -1e9), rows + table, wide + jnp.float32(bias)

    graph = lowered(fn, normal(128, 128), normal(32, 32), normal(2, 4096))
    assert [node.op for node in graph.nodes] == ["add", "add", "bias_add"]
