"""Layer norm, RMS norm and attention as ops: the ops left, the numbers, and near misses."""

import dataclasses
from collections import Counter

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from flax import nnx
from helpers import assert_trees_close, normal
from jax import lax

from jax2tf import dims, dtypes
from jax2tf.backends.tensorflow.emit import emit
from jax2tf.backends.tensorflow.targets import TENSORFLOW
from jax2tf.frontend.importer import import_jaxpr
from jax2tf.ir.graph import Origin, Range
from jax2tf.ir.ranges import range_of
from jax2tf.ir.target import kernels
from jax2tf.passes.pipeline import lower

COMPOSITES = ("layer_norm", "rms_norm", "attention")
SIZES = {"b": 2, "t": 3, "s": 5}
SCALE, BIAS = 1 + normal(8, seed=1) / 4, normal(8, seed=2)
SCOPE = jax.export.SymbolicScope()


def having(*ops):
    listed = kernels(*((op, dtypes.FLOATS) for op in ops))
    return dataclasses.replace(TENSORFLOW, kernels={**TENSORFLOW.kernels, **listed})


def fused(fn, *shapes, ops=COMPOSITES, dtype=np.float32):
    shapes = [jax.export.symbolic_shape(shape, scope=SCOPE) for shape in shapes]
    jaxpr = jax.make_jaxpr(fn)(*(jax.ShapeDtypeStruct(shape, dtype) for shape in shapes))
    return lower(import_jaxpr(jaxpr), having(*ops), frozen=True)


def counted(graph):
    return Counter(node.op for node in graph.walk() if node.op not in ("reshape", "transpose"))


def ops_left(fn, *shapes, **options):
    """Compares with JAX, by way of the decompositions, also with a NaN and with an infinity."""
    graph = fused(fn, *shapes, **options)
    plain = lower(graph, TENSORFLOW, optimise=False)
    assert not plain.holds(*COMPOSITES)
    args = [
        normal(*(dims.evaluate(n, SIZES) for n in x.shape), seed=seed)
        for seed, x in enumerate(graph.inputs)
    ]
    run = tf.function(lambda *xs: emit(plain, xs, TENSORFLOW, SIZES), autograph=False)
    oracle = jax.jit(lambda *xs: fn(*xs))
    for first in (1.0, np.nan, np.inf):
        args[0].flat[0] = first
        assert_trees_close(run(*map(tf.constant, args)), jax.tree.leaves(oracle(*args)), 2e-5)
    return counted(graph)


def perturbed(params):
    return jax.tree.map(lambda w: w + normal(*w.shape) / 4, params)


def linen(layer):
    def apply(x):
        like = jax.eval_shape(layer.init, jax.random.key(0), np.zeros((1, 1, 8), "f"))
        return layer.apply(perturbed(jax.tree.map(lambda w: np.zeros(w.shape, "f"), like)), x)

    return apply


def from_nnx(make):
    def apply(x):
        structure, like = nnx.split(nnx.eval_shape(lambda: make(nnx.Rngs(0))))
        return nnx.merge(structure, jax.tree.map(lambda w: normal(*w.shape) / 2, like))(x)

    return apply


def haiku(make):
    def apply(x):
        model = hk.transform(lambda x: make()(x))
        like = jax.eval_shape(model.init, jax.random.key(0), np.zeros((1, 1, 8), "f"))
        return model.apply(jax.tree.map(lambda w: normal(*w.shape) / 2, like), None, x)

    return apply


def equinox(make):
    def apply(x):
        like, rest = eqx.partition(eqx.filter_eval_shape(make), lambda w: hasattr(w, "shape"))
        layer = eqx.combine(jax.tree.map(lambda w: normal(*w.shape) / 2, like), rest)
        return jax.vmap(jax.vmap(layer))(x)

    return apply


def mean(x, axis=-1):
    return x.mean(axis, keepdims=True)


def gpt2_norm(x):
    return SCALE * (x - mean(x)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-5) + BIAS


def llama_norm(x):
    wide = x.astype(np.float32)
    return SCALE * (wide * lax.rsqrt(mean(wide**2) + 1e-5)).astype(x.dtype)


LAYER_NORMS = {
    "linen": linen(nn.LayerNorm()),
    "linen, two passes": linen(nn.LayerNorm(use_fast_variance=False)),
    "nnx": from_nnx(lambda rngs: nnx.LayerNorm(8, rngs=rngs)),
    "haiku": haiku(lambda: hk.LayerNorm(-1, True, True)),
    "haiku, fast": haiku(lambda: hk.LayerNorm(-1, True, True, use_fast_variance=True)),
    "equinox": equinox(lambda: eqx.nn.LayerNorm(8)),
    "standardize": jax.nn.standardize,
    "gpt-2": gpt2_norm,
}
RMS_NORMS = {
    "linen": linen(nn.RMSNorm()),
    "nnx": from_nnx(lambda rngs: nnx.RMSNorm(8, rngs=rngs)),
    "haiku": haiku(lambda: hk.RMSNorm(-1)),
    "equinox": equinox(lambda: eqx.nn.RMSNorm(8, use_bias=False)),
    "llama": llama_norm,
    "gemma": lambda x: x * jnp.reciprocal(jnp.sqrt(mean(jnp.square(x)) + 1e-6)) * (1 + SCALE),
    "power": lambda x: x * (mean(x * x) + 1e-6) ** -0.5,
}
SHAPES = ["b, t, 8", pytest.param("1, 1, 8", marks=pytest.mark.slow)]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", LAYER_NORMS)
def test_a_layer_norm_is_one_op(name, shape):
    assert ops_left(LAYER_NORMS[name], shape) == {"layer_norm": 1}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", RMS_NORMS)
def test_an_rms_norm_is_one_op(name, shape):
    assert ops_left(RMS_NORMS[name], shape) == {"rms_norm": 1}


@pytest.mark.any_jax
def test_norms_of_one_row_of_two_axes_and_of_high_rank():
    assert ops_left(LAYER_NORMS["linen"], "1, 1, 8") == {"layer_norm": 1}
    assert ops_left(lambda x: jax.nn.standardize(x, (1, 2)), "b, 3, 8") == {"layer_norm": 1}
    (norm,) = (n for n in fused(llama_norm, "2, 2, 2, 2, 2, 8").nodes if n.op == "rms_norm")
    assert norm.output.shape == (32, 8)


@pytest.mark.any_jax
def test_only_a_vector_along_the_features_joins_a_norm_and_only_in_order():
    norm = jax.nn.standardize
    assert ops_left(lambda x: norm(x) * SCALE[:, None], "8, 8") == {"layer_norm": 1, "mul": 1}
    assert ops_left(lambda x: (norm(x) + BIAS) * SCALE, "8, 8") == {"layer_norm": 1, "mul": 1}
    assert counted(fused(lambda x: (y := norm(x), y * SCALE), "8, 8"))["layer_norm"] == 1


NO_NORMS = {
    "down the columns": lambda x: x * lax.rsqrt(mean(x * x, 0) + 1e-5),
    "other rows' statistics": lambda x: x * lax.rsqrt((x * x).mean(1) + 1e-5),
    "another array's": lambda x: x * lax.rsqrt(mean(jnp.sin(x) ** 2) + 1e-5),
    "a sum": lambda x: x * lax.rsqrt((x * x).sum(1, keepdims=True) + 1e-5),
    "clamped": lambda x: x * lax.rsqrt(jnp.maximum(mean(x * x), 0.5)),
    "fourth powers": lambda x: x * lax.rsqrt(mean(x**4) + 1e-5),
    "epsilon outside": lambda x: x / (jnp.sqrt(mean(x * x)) + 0.1),
    "unbiased": lambda x: (x - mean(x)) * lax.rsqrt(x.var(1, ddof=1, keepdims=True) + 1e-5),
    "no variance": lambda x: (x - mean(x)) * lax.rsqrt(mean(x * x) - mean(x) + 1),
    "not centred": lambda x: x * lax.rsqrt(mean(x * x) - mean(x) ** 2 + 1e-5),
}


@pytest.mark.any_jax
@pytest.mark.parametrize("name", NO_NORMS)
def test_what_is_almost_a_norm_is_left_alone(name):
    assert not fused(NO_NORMS[name], "8, 8").holds(*COMPOSITES)


@pytest.mark.any_jax
def test_a_centred_rms_norm_is_a_layer_norm_only_with_its_own_mean_and_the_kernel():
    assert ops_left(lambda x: llama_norm(x - mean(x, 0)), "8, 8")["rms_norm"] == 1
    assert ops_left(gpt2_norm, "8, 8", ops=["rms_norm"])["rms_norm"] == 1


def llama_attention(q, k, v):
    q, k, v = (x.swapaxes(1, 2) for x in (q, jnp.repeat(k, 2, 2), jnp.repeat(v, 2, 2)))
    seen = jnp.arange(q.shape[2])[:, None] >= jnp.arange(k.shape[2])
    return jax.nn.softmax(jnp.where(seen, q @ k.mT / np.sqrt(6), -np.inf)) @ v


def grouped_attention(q, k, v):
    scores = jnp.einsum("btkgd,bskd->bkgts", q.reshape(*q.shape[:2], 2, 2, 6), k) * 0.4
    scores = jnp.where(k[:, :, 0, 0][:, None, None, None] > 0, -1e9, scores)
    return jnp.einsum("bkgts,bskd->btkgd", jax.nn.softmax(scores), v)


def gpt2_attention(q, k, v):
    scores = jnp.einsum("bthd,bshd->bhts", q[:, :, :2], k) / jnp.sqrt(6.0)
    hidden = 1 - jnp.tri(*scores.shape[2:])
    return jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(scores - 1e10 * hidden), v)


def with_mask_and_bias(attend):
    def apply(q, k, v):
        q = q[:, :, :2] if attend is not jax.nn.dot_product_attention else q
        pairs = q[:, None, :, 1, :1] + k[:, None, None, :, 0, 0]
        bias = pairs * np.arange(q.shape[2], dtype="f")[:, None, None]
        # Some rows are masked throughout.
        return attend(q, k, v, bias=bias, mask=pairs > 0.5)

    return apply


ATTENTIONS = {
    "jax.nn": lambda q, k, v: jax.nn.dot_product_attention(q[:, :, :2], k, v),
    "jax.nn, causal": lambda *qkv: jax.nn.dot_product_attention(*qkv, is_causal=True),
    "jax.nn, masked": with_mask_and_bias(jax.nn.dot_product_attention),
    "linen": with_mask_and_bias(nn.dot_product_attention),
    "nnx": with_mask_and_bias(nnx.dot_product_attention),
    "llama": llama_attention,
    "grouped": grouped_attention,
    "gpt-2": gpt2_attention,
    "one head": lambda q, k, v: jax.nn.softmax(q[:, :, 0] @ k[:, :, 0].mT) @ v[:, :, 0, :4],
    "one key head": lambda q, k, v: jax.nn.dot_product_attention(q, k[:, :, :1], v[:, :, :1]),
}


@pytest.mark.parametrize(
    "leading", [("b, t", "b, s"), pytest.param(("1, 1", "1, 5"), marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_is_one_op(name, leading):
    keys = f"{leading[1]}, 2, 6"
    counts = ops_left(ATTENTIONS[name], f"{leading[0]}, 4, 6", keys, keys)
    assert (counts["attention"], counts["softmax"], counts["matmul"]) == (1, 0, 0)


@pytest.mark.any_jax
@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= 3)) for seed in range(40)]
)
def test_attention_in_any_order_of_axes(seed):
    rng = np.random.default_rng(seed)
    sizes = {axis: int(rng.integers(1, 4)) for axis in "abhgte"} | {"s": 4, "d": 2}
    q, k, v, out, rows = (
        "".join(rng.permutation(list(axes)))
        for axes in ("abhgtd", "abhsd", "abhse", "abhgte", "abhgt")
    )
    bias, mask = (normal(*(rng.choice([1, sizes[i]]) for i in rows), 4, seed=n) for n in (1, 2))

    def attend(*qkv):
        scores = jnp.einsum(f"{q},{k}->{rows}s", *qkv[:2]) + bias
        weights = jax.nn.softmax(jnp.where(mask > -0.5, scores, -1e9))
        return jnp.einsum(f"{rows}s,{v}->{out}", weights, qkv[2])

    shapes = (",".join(str(sizes[axis]) for axis in axes) for axes in (q, k, v))
    assert ops_left(attend, *shapes)["attention"] == 1


def haiku_attention():
    layer = hk.MultiHeadAttention(2, 4, w_init=hk.initializers.Constant(0))
    return lambda x: layer(x, x, x, nn.make_causal_mask(x[..., 0], dtype=bool))


def equinox_attention(x):
    with jax.ensure_compile_time_eval():
        layer = eqx.nn.MultiheadAttention(2, 8, key=jax.random.key(0))
    return jax.vmap(lambda x: layer(x, x, x, jnp.tri(x.shape[0], dtype=bool)))(x)


@pytest.mark.parametrize(
    "layer",
    [
        linen(nn.MultiHeadDotProductAttention(2)),
        from_nnx(lambda rngs: nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs)),
        haiku(haiku_attention),
        equinox_attention,
    ],
    ids=["linen", "nnx", "haiku", "equinox"],
)
def test_an_attention_layer_keeps_only_its_projections(layer):
    counts = ops_left(layer, "b, t, 8")
    assert (counts["attention"], counts["softmax"], counts["matmul"]) == (1, 0, 2)


NO_ATTENTION = {
    "summed over the queries": lambda q, k, v: jax.nn.softmax(q @ k.mT).mT @ v,
    "softmax over the queries": lambda q, k, v: jax.nn.softmax(q @ k.mT, 1) @ v,
    "capped": lambda q, k, v: jax.nn.softmax(jnp.tanh(q @ k.mT)) @ v,
    "masked afterwards": lambda q, k, v: (jax.nn.softmax(q @ k.mT) * np.tri(4, dtype="f")) @ v,
    "weights returned": lambda q, k, v: (w := jax.nn.softmax(q @ k.mT), w @ v),
    "two dense layers": lambda q, k, v: jax.nn.softmax(q @ normal(4, 4)) @ normal(4, 4, seed=1),
    "broadcast by its bias": lambda q, k, v: jax.nn.softmax(q[0] @ k[0].T + v) @ v,
    "a varying filler": lambda q, k, v: jax.nn.softmax(jnp.where(v > 0, q @ k.mT, v)) @ v,
    "values of other examples": lambda q, k, v: jax.nn.softmax(q @ k.mT) @ v[0],
}


@pytest.mark.any_jax
@pytest.mark.parametrize("name", NO_ATTENTION)
def test_what_is_almost_attention_is_left_alone(name):
    assert not fused(NO_ATTENTION[name], *["4, 4, 4"] * 3).holds(*COMPOSITES)


def block(x):
    h = llama_norm(gpt2_norm(x))
    return jax.nn.softmax(h @ jnp.tanh(h).mT) @ h


@pytest.mark.any_jax
def test_a_target_without_the_kernels_keeps_the_models_own_spelling():
    assert not fused(block, "b, t, 8", ops=()).holds(*COMPOSITES)


@pytest.mark.any_jax
@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_half_floats_are_fused_only_where_the_model_computes_in_float32(dtype):
    def attend(x):
        return jax.nn.softmax((h := x * lax.rsqrt(mean(x * x) + 1e-3)) @ h.T) @ h

    assert not fused(attend, "4, 8", dtype=dtype).holds(*COMPOSITES)
    assert fused(llama_norm, "4, 8", dtype=dtype).holds("rms_norm")


@pytest.mark.any_jax
@pytest.mark.parametrize(("given", "nan"), [(Range(-9, 9), False), (Range(-1e30, 1e30), True)])
def test_the_ops_have_ranges_of_their_own(given, nan):
    graph = fused(block, "2, 3, 8")
    for value in graph.operands():
        value.range = given if value in graph.inputs else None
    known = range_of(graph.outputs[0])
    assert all(map(graph.holds, COMPOSITES)) and known.nan == nan
    assert abs(block(normal(2, 3, 8))).max() < known.magnitude < 100


@pytest.mark.any_jax
def test_a_norms_weights_keep_their_names():
    graph = import_jaxpr(jax.make_jaxpr(gpt2_norm)(normal(2, 8)))
    for value in graph.operands():
        for name, array in {"scale": SCALE, "bias": BIAS}.items():
            if value.const is not None and np.array_equal(value.const.ravel(), array):
                value.origin = Origin((name,), value.dtype)
    (norm,) = lower(graph, having("layer_norm"), frozen=True).nodes
    assert [x.origin.names for x in norm.inputs[1:]] == [("scale",), ("bias",)]


@pytest.mark.any_jax
@pytest.mark.parametrize(
    ("op", "fn"),
    [
        ("clip", lambda x: jnp.clip(x, -1, 0.5)),
        ("leaky_relu", nn.leaky_relu),
        ("hard_sigmoid", nn.hard_sigmoid),
        ("softplus", nn.softplus),
        ("log_softmax", nn.log_softmax),
        ("resample", lambda x: jax.image.resize(x, (2, 5, 7, 3), "bilinear")),
    ],
)
def test_an_activation_or_a_resize_is_fused_only_for_a_target_that_lists_it(op, fn):
    assert set(ops_left(fn, "2,3,4,3", ops=(op, "clip"))) == {op}
    assert not fused(fn, "2,3,4,3").holds(op)


@pytest.mark.any_jax
def test_elu_is_fused_only_behind_a_bias():
    assert ops_left(lambda x: nn.elu(x + BIAS), "b,8", ops=["elu"]) == {"bias_add": 1, "elu": 1}
    assert not fused(lambda x: nn.elu(x + 1e-6 * BIAS), "b,8", ops=["elu"]).holds("elu")
