"""A range holds whatever JAX computes, and is tight enough for the fast kernels."""

import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import normal
from jax import lax

from jax2tf.frontend.importer import import_jaxpr
from jax2tf.ir.builder import Rewrites, rewrite
from jax2tf.ir.graph import Range
from jax2tf.ir.ranges import range_of
from jax2tf.passes.fuse_layers import FUSE_LAYERS
from jax2tf.passes.simplify import CLEANUP

pytestmark = pytest.mark.any_jax

INF = np.inf
EDGES = np.float32([-INF, -3e38, -1e20, -90, -2, -0.5, 0, 1e-30, 0.5, 3, 90, 1e20, 3e38, INF])
SPANS = [(0, 13), (1, 12), (6, 13), (0, 6), (4, 9), (6, 9), (7, 10), (2, 5), (3, 11)]
UNARY = """neg abs square exp exp2 expm1 log log1p sqrt rsqrt tanh atan floor ceil sign round
    logistic erf erfc sin cos"""
FUNCTIONS = {
    **{name: lambda x, y, name=name: getattr(lax, name)(x) for name in UNARY.split()},
    **{
        name: getattr(lax, name)
        for name in ("add", "sub", "mul", "div", "max", "min", "pow", "rem")
    },
    "cube": lambda x, y: x**3,
    "clamp": lambda x, y: lax.clamp(-1.0, x, y),
    "select": lambda x, y: jnp.where(x > 0, x, y),
    "half": lambda x, y: x.astype("float16"),
    "integer": lambda x, y: x.astype("int8") * 2,
    "sums": lambda x, y: x.sum(1) + y.cumsum(0)[-1, 0],
    "below the largest": lambda x, y: x - x.max(1, keepdims=True),
    "below another's largest": lambda x, y: x - x.max(1),
    "softmax": lambda x, y: jax.nn.softmax(x),
    "gelu": lambda x, y: jax.nn.gelu(x, False),
    "silu": lambda x, y: jax.nn.silu(x),
    "matmul": lambda x, y: x @ y,
    "padded pool": lambda x, y: nn.max_pool(x[..., None], (2,), padding=((2, 2),)),
    "filled lookup": lambda x, y: jnp.take(x, np.int32([0, 99]), 1),
    "branch": lambda x, y: lax.cond(x[0, 0] > 0, lambda: x, lambda: -y),
    "norm": lambda x, y: x * lax.rsqrt((x * x).mean(1, keepdims=True) + 1e-6),
}


def found_range(fn, *ranges, shape=(14, 14)):
    jaxpr = jax.make_jaxpr(fn)(*[np.zeros(shape, "f")] * len(ranges))
    graph = rewrite(import_jaxpr(jaxpr), Rewrites(CLEANUP, FUSE_LAYERS))
    for x, known in zip(graph.inputs, ranges):
        x.range = known
    return range_of(graph.outputs[0])


@pytest.mark.parametrize("name", FUNCTIONS)
def test_jaxs_answers_lie_within_the_range(name):
    fn = FUNCTIONS[name]
    run = jax.jit(lambda x, y: fn(x, y))
    pairs = zip(SPANS, SPANS) if name in UNARY.split() else itertools.product(SPANS, SPANS[::2])
    for spans in pairs:
        sides = [np.clip(EDGES, *EDGES[list(span)]) for span in spans]
        known = found_range(fn, *(Range(float(x[0]), float(x[-1])) for x in sides))
        got = np.asarray(run(*np.meshgrid(*sides)), np.float64)
        numbers, slack = got[~np.isnan(got)], 1e-5 * np.abs(np.nan_to_num(got[~np.isnan(got)]))
        assert known.nan or numbers.size == got.size, (spans, known)
        assert (numbers + slack >= known.low).all() and (numbers - slack <= known.high).all(), spans


@pytest.mark.parametrize(
    "layer", [nn.LayerNorm(), nn.RMSNorm(), nn.LayerNorm(use_fast_variance=False)]
)
def test_a_norm_is_bounded_whatever_its_input(layer):
    params = layer.init(jax.random.key(0), normal(3, 16))
    known = found_range(lambda x: layer.apply(params, x), Range(-INF, INF), shape=(3, 16))
    assert known.nan and known.magnitude == 8


def test_dividing_by_another_arrays_norm_is_not_bounded():
    def fn(x, y):
        return x * lax.rsqrt((y * y).mean(1, keepdims=True) + 1e-6)

    assert not found_range(fn, Range(-INF, INF), Range(-1, 1)).is_bounded


def test_dividing_by_the_norms_of_other_rows_is_not_bounded():
    def fn(x):
        return x * lax.rsqrt((x * x).mean(1) + 1e-6)

    assert not found_range(fn, Range(-INF, INF)).is_bounded
