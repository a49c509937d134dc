"""Converting a function and holding it against JAX."""

from collections import Counter

import jax
import numpy as np
import pytest
import tensorflow as tf

import jax2tf
from jax2tf.backends import FORMATS
from jax2tf.backends.common.interface import Settings
from jax2tf.backends.tensorflow.emit import emit
from jax2tf.backends.tensorflow.targets import TENSORFLOW
from jax2tf.frontend.entry import DEFAULT_SIGNATURE, Entry
from jax2tf.frontend.importer import import_jaxpr
from jax2tf.frontend.parameters import Parameters
from jax2tf.passes.pipeline import lower

MODES = {
    "plain": {"enable_xla": False},
    "xla": {},
    "native": {"native_serialization": True},
}


def converted(fn, args, mode="plain", shapes=None, constraints=(), **options):
    """A concrete function, with None for each dimension that `shapes` leaves free."""
    function = jax2tf.convert(
        fn, polymorphic_shapes=shapes, polymorphic_constraints=constraints, **MODES[mode], **options
    )

    def spec(x, text):
        dims = jax.export.symbolic_shape(text or "...", like=np.shape(x))
        return tf.TensorSpec([n if isinstance(n, int) else None for n in dims], np.asarray(x).dtype)

    specs = [
        jax.tree.map(lambda x, text=text: spec(x, text), arg)
        for arg, text in zip(args, shapes or [None] * len(args), strict=True)
    ]
    traced = tf.function(lambda *xs: function(*xs), autograph=False, jit_compile=mode != "plain")
    return traced.get_concrete_function(*specs)


def op_counts(concrete_function):
    graph = concrete_function.graph.as_graph_def()
    nodes = [*graph.node, *(node for f in graph.library.function for node in f.node_def)]
    return Counter(node.op for node in nodes)


def assert_trees_close(got, want, tolerance=1e-5):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want)):
        a, b = np.asarray(a), np.asarray(b)
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        if b.dtype.kind in "biu":
            np.testing.assert_array_equal(a, b)
        else:
            wide = np.complex128 if b.dtype.kind == "c" else np.float64
            np.testing.assert_allclose(a.astype(wide), b.astype(wide), tolerance, tolerance)


def assert_matches_jax(
    fn, *calls, mode="plain", shapes=None, constraints=(), tolerance=1e-5, jit=True
):
    """Convert once, compare on each tuple of arguments in `calls`, and return the op counts."""
    function = converted(fn, calls[0], mode, shapes, constraints)
    for args in calls:
        got = function(*jax.tree.map(lambda x: tf.constant(np.asarray(x)), args))
        assert_trees_close(got, (jax.jit(fn) if jit else fn)(*args), tolerance)
    counts = op_counts(function)
    if mode == "plain":
        assert not [op for op in counts if op.startswith("Xla") or "PyFunc" in op]
    return counts


def lowered(fn, *args, target=TENSORFLOW, finish=lambda graph: graph):
    """The lowered graph, once its numbers have been held against JAX's."""
    graph = finish(lower(import_jaxpr(jax.make_jaxpr(fn)(*args)), target, frozen=True))
    got = tf.function(lambda *xs: emit(graph, xs, target, {}), autograph=False)(
        *map(tf.constant, args)
    )
    assert_trees_close(got, jax.tree.leaves(jax.jit(fn)(*args)), 2e-5)
    return graph


def ops(fn, *args, **options):
    counts = Counter(node.op for node in lowered(fn, *args, **options).walk())
    del counts["reshape"]
    return counts


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def needing(to, *values):
    return pytest.param(to, *values, marks=pytest.mark.needs(to))


def slow_on_onnx(*values):
    """For a test of other formats, where tests/backends/onnx has one of its kind by default."""
    return pytest.param("onnx", *values, marks=[pytest.mark.needs("onnx"), pytest.mark.slow])


def each_format():
    """Only TFLite, the quickest to verify, is tried with every version of JAX."""
    return [
        pytest.param("savedmodel", marks=pytest.mark.any_jax),
        needing("tflite"),
        pytest.param("tfjs", marks=[pytest.mark.needs("tfjs"), pytest.mark.any_jax]),
        pytest.param("onnx", marks=[pytest.mark.needs("onnx"), pytest.mark.any_jax]),
    ]


def written(fn, inputs, path, to, *, params=None, constraints=(), **settings):
    """Writes `fn(params, *inputs)` as export does, without running it: backend, entry and ops."""
    signature = jax2tf.Signature(fn, inputs, constraints=constraints)
    entry = Entry(DEFAULT_SIGNATURE, signature, Parameters(params))
    form = FORMATS[to]
    own = {x.name: settings.pop(x.name) for x in form.options.declared() if x.name in settings}
    backend = form.load(Settings(**settings), form.options(**own))
    return backend, entry, backend.write([entry], (), path).op_counts
