"""The decompositions and rewrites that models seldom reach, each through a whole conversion."""

import dataclasses
import functools
import operator

import jax
import jax.numpy as jnp
import jax_primitives
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_trees_close, normal
from jax import lax
from jax.sharding import PartitionSpec as P
from primitive_cases import one_device

from jax2tf.backends.tensorflow.emit import emit
from jax2tf.backends.tensorflow.targets import TENSORFLOW, XLA
from jax2tf.backends.tfjs.target import TARGET as TFJS
from jax2tf.frontend.importer import import_jaxpr
from jax2tf.frontend.kernel import kernel
from jax2tf.passes.pipeline import lower

X, Y = normal(3, 4), normal(3, 4, seed=1)
Z, W = np.complex64(X + 1j * Y), np.complex64(np.where(X > 0, X, Y) - 1j * X)
WORDS = np.random.default_rng(0).integers(2**32, size=(8, 5), dtype=np.uint32)
INTEGERS = WORDS[:3, :4].astype(np.int32) // 2**24
COMPLEX = """
    acos acosh asin asinh atan atanh cos cosh exp exp2 expm1 log log1p log2 logistic rsqrt sign sin
    sinh sqrt tan tanh"""
PRIMITIVES = jax_primitives.by_name()
GAMMA_SLOPE = "random_gamma_grad" if "random_gamma_grad" in PRIMITIVES else "igamma_grad_a"


def each(names, *args):
    """Of the functions of `lax` that this JAX has."""
    functions = [getattr(lax, name) for name in names.split() if hasattr(lax, name)]
    return (lambda *xs: [function(*xs) for function in functions]), args


def bound(name, *args, **params):
    return lambda *xs: PRIMITIVES[name].bind(*xs, **params), args


def on_one_device(function, *args):
    return jax.shard_map(
        function, mesh=one_device(), in_specs=P("i"), out_specs=P("i"), check_vma=False
    ), args


def pooled_tangent(x, t):
    return jax.jvp(
        lambda x: lax.reduce_window(x, -np.inf, lax.max, (2, 2), (1, 1), "SAME"), (x,), (t,)
    )


def total_order(x, y):
    return [PRIMITIVES[name].bind(x, y) for name in ("eq_to", "le_to", "lt_to")]


def raw_bits(words):
    if "raw_bits" not in PRIMITIVES:
        return words
    return PRIMITIVES["raw_bits"].bind(jax.random.wrap_key_data(words), shape=(3,))


def approximately_top(x):
    return lax.approx_max_k(x, 2)


# By name: the target, the function and its arguments. TensorFlow runs each graph.
CASES = {
    "complex functions": (TENSORFLOW, *each(COMPLEX, Z)),
    "complex pairs of operands": (TENSORFLOW, *each("atan2 pow", Z, W)),
    "complex order": (TENSORFLOW, *each("max min", Z, W)),
    "complex extremes": (TENSORFLOW, lambda z: (z.max(0), z.min(1)), (Z,)),
    "complex in pairs": (
        TFJS,
        lambda x, y: (abs((z := lax.complex(x, y)) @ z.T), z == z.conj(), z != z * 1),
        (X, Y),
    ),
    "conjugate of a real": (TENSORFLOW, lax.conj, (X,)),
    "real functions": (
        TENSORFLOW,
        *each(
            "cbrt exp2 log2 exp2m1 log2p1 sinpi cospi tanpi asinpi acospi atanpi one_minus_square",
            abs(np.tanh(X)) / 3,
        ),
    ),
    "newer binary functions": (
        TENSORFLOW,
        lambda x, y: (x, each("atan2pi")[0](x, y), each("fma fmuladd")[0](x, y, x)),
        (X, Y),
    ),
    "polynomial": (TENSORFLOW, jnp.polyval, (X[0], Y)),
    "bit counts": (TENSORFLOW, *each("clz population_count", WORDS)),
    "high words": (TENSORFLOW, *each("mulhi", WORDS, WORDS[::-1])),
    "precision": (TENSORFLOW, lambda x: lax.reduce_precision(x, 4, 3), (X,)),
    "running": (TENSORFLOW, *each("cummin cumlogsumexp", X)),
    "integers on TF.js": (
        TFJS,
        lambda n: (lax.cumprod(n), n @ n.T, lax.square(n), n[::2]),
        (INTEGERS,),
    ),
    "no kernels": (
        dataclasses.replace(
            TENSORFLOW,
            kernels={
                op: kinds
                for op, kinds in TENSORFLOW.kernels.items()
                if op not in ("cumsum", "gelu")
            },
        ),
        lambda x: (lax.cumsum(x), jax.nn.gelu(x), jax.nn.gelu(x, False)),
        (X,),
    ),
    "an update that the kernel turns down": (
        dataclasses.replace(
            TENSORFLOW,
            kernels={**TENSORFLOW.kernels, "update_slice": XLA.kernels["update_slice"]},
            limits={**TENSORFLOW.limits, "update_slice": lambda node, target: False},
        ),
        lambda x, y, i: lax.dynamic_update_slice(x, y[:2, :2], (i, i + 1)),
        (X, Y, np.int32(1)),
    ),
    "neighbouring floats": (TENSORFLOW, lambda x, y: (lax.nextafter(x, y) - x) * 2**24, (X, Y)),
    "bits of floats without a kernel": (
        TFJS,
        lambda x, n: (x.view(np.int32), (n + 2**30).view(np.float32)),
        (X, INTEGERS),
    ),
    "split with an empty part": (TENSORFLOW, lambda x: lax.split(x, (0, 3)), (X,)),
    "windows": (
        TENSORFLOW,
        lambda x: [
            lax.reduce_window(x, start, f, (2, 2), (1, 2), "SAME")
            for start, f in ((np.inf, lax.min), (1.0, lax.mul))
        ],
        (X,),
    ),
    "tangent of pooling": (TENSORFLOW, pooled_tangent, (X, Y)),
    "scatter of differences": (
        TENSORFLOW,
        lambda x, n: x.at[n].subtract(1.5),
        (X, np.int32([0, 2, 0])),
    ),
    "extremes of booleans": (TENSORFLOW, *each("max min", X > 0, Y > 0)),
    "uninitialised arrays": (TENSORFLOW, lambda x: lax.empty(x.shape, x.dtype).at[:].set(x), (X,)),
    "poisson": (TENSORFLOW, lambda a: jax.random.poisson(jax.random.key(0), a), (abs(X[0]) * 9,)),
    "slope of gamma": (TENSORFLOW, *bound(GAMMA_SLOPE, abs(X), abs(Y))),
    "raw bits": (TENSORFLOW, raw_bits, (WORDS[0, :2],)),
    "pivoted reflections": (
        TENSORFLOW,
        *bound("geqp3", X, np.zeros(4, np.int32), use_magma=False),
    ),
    "pivoted QR": (TENSORFLOW, functools.partial(lax.linalg.qr, pivoting=True), (X,)),
    "gamma": (TENSORFLOW, lambda a: jax.random.gamma(jax.random.key(0), a), (abs(X[0]) + 1,)),
    "total order by bits": (TENSORFLOW, total_order, (X, np.where(X > 0, X, Y))),
    "total order by values": (TFJS, total_order, (X, np.where(X > 0, X, Y))),
    "approximate top by bits": (TENSORFLOW, approximately_top, (X,)),
    "approximate top by values": (TFJS, approximately_top, (X,)),
    "top by two keys": (TFJS, lambda n: lax.top_k(n * 0.5, 2), (INTEGERS,)),
    "approximate top by one key": (
        dataclasses.replace(TFJS, assume_finite=True),
        approximately_top,
        (X,),
    ),
    "threefry4x32": (TENSORFLOW, *bound("threefry4x32", *WORDS)),
    "philox2x32": (TENSORFLOW, *bound("philox2x32", *WORDS[:3])),
    "philox4x32": (TENSORFLOW, *bound("philox4x32", *WORDS[:6])),
    "size of a dimension": (TENSORFLOW, *bound("dimension_size", X, dimension=1)),
    "tie": (TENSORFLOW, *bound("tie", X, Y)),
    "tokens": (
        TENSORFLOW,
        lambda x: (lax.after_all(lax.create_token()), lax.dce_sink(x), x)[2],
        (X,),
    ),
    "collectives": (
        TENSORFLOW,
        *on_one_device(
            lambda x: (
                lax.pmin(x, "i"),
                lax.all_to_all(x, "i", 0, 1, tiled=True),
                lax.psum_scatter(x, "i", tiled=True),
            ),
            X,
        ),
    ),
}


def run(target, graph, *args):
    graph = lower(graph, target)
    function = tf.function(lambda *xs: emit(graph, xs, target, {}), autograph=False)
    return function.get_concrete_function(*(tensors := list(map(tf.constant, args))))(*tensors)


@pytest.mark.parametrize("name", CASES)
def test_it_gives_jaxs_answer(name):
    target, function, args = CASES[name]
    got = run(target, import_jaxpr(jax.make_jaxpr(function)(*args)), *args)
    # A decomposition's steps each round in float32.
    assert_trees_close(got, jax.tree.leaves(jax.jit(function)(*args)), 1e-4)


@pytest.mark.parametrize("op", ["lt", "le", "gt", "ge"])
def test_complex_numbers_are_ordered_as_in_numpy(op):
    """Only the older JAX has these primitives for complex numbers."""
    jaxpr = jax.make_jaxpr(lambda z, w: kernel(op, z, w, shape=z.shape, dtype=bool))(Z, W)
    assert_trees_close(run(TENSORFLOW, import_jaxpr(jaxpr), Z, W), [getattr(operator, op)(Z, W)])


ALONE = {"axis_name": "i"}
SUMS = {"axes": ("i",)}
# These need several devices, or a mesh of a kind that JAX is still changing, to be traced.
LEFT_AS_IT_IS = {
    **dict.fromkeys(
        ("all_gather_invariant", "all_gather_reduced", "unreduced_reduce_scatter"), ALONE
    ),
    **dict.fromkeys(("pmax_scatter", "pmin_scatter"), ALONE),
    **dict.fromkeys(("unreduced_psum", "unreduced_pmax", "unreduced_pmin", "pxor"), SUMS),
    "sharding_constraint": {"sharding": None},
}


@pytest.mark.parametrize("op", LEFT_AS_IT_IS)
@pytest.mark.any_jax
def test_on_one_device_it_changes_nothing(op):
    jaxpr = jax.make_jaxpr(lambda x: kernel(op, x, shape=x.shape, **LEFT_AS_IT_IS[op]))(INTEGERS)
    for target in (TENSORFLOW, XLA):
        assert_trees_close(run(target, import_jaxpr(jaxpr), INTEGERS), [INTEGERS])


def test_an_assertion_on_shapes_is_left_to_the_checks_of_the_inputs():
    def checked(x):
        PRIMITIVES["shape_assertion"].bind(True, error_message="never")
        return x

    assert lower(import_jaxpr(jax.make_jaxpr(checked)(X)), TENSORFLOW).nodes == []
