"""Rewriting always ends."""

import jax
import jax.numpy as jnp
import pytest
from helpers import normal

from jax2tf.frontend.importer import import_jaxpr
from jax2tf.ir.builder import EndlessRewriteWarning, Rewrites, rewrite
from jax2tf.ir.verifier import verify

pytestmark = pytest.mark.any_jax


def swap(b, node):
    return b.op("add", *node.inputs[::-1])


def grow(b, node):
    return b.op("add", *(b.op("neg", b.op("neg", x)) for x in node.inputs))


def add_as_sub(b, node):
    return b.op("sub", node.inputs[0], b.op("neg", node.inputs[1]))


def sub_as_add(b, node):
    return b.op("add", node.inputs[0], b.op("neg", node.inputs[1]))


@pytest.mark.parametrize(
    ("endless", "left"),
    [
        ({"add": swap}, ["add"]),
        ({"add": grow}, ["add"]),
        ({"add": add_as_sub, "sub": sub_as_add}, ["add"]),
    ],
)
def test_an_endless_rewrite_is_named_and_left_out(endless, left):
    rewrites = Rewrites()
    rewrites.on("sin")(lambda b, node: b.op("cos", *node.inputs))
    for op, function in endless.items():
        rewrites.on(op)(function)
    graph = import_jaxpr(jax.make_jaxpr(lambda x, y: jnp.sin(x + y))(normal(2), normal(2)))
    name = endless["add"].__name__
    with pytest.warns(
        EndlessRewriteWarning, match=rf"'{name}' does not end on add at .*builder.py"
    ):
        graph = rewrite(graph, rewrites)
    verify(graph, "the test")
    assert [node.op for node in graph.nodes] == [*left, "cos"]
