"""The forms for TF.js's wasm kernels. test_small_runtimes.py runs them on TF.js itself."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import lowered, normal, ops

import jax2tf
from jax2tf.backends.tfjs.target import TARGET as TFJS

pytestmark = pytest.mark.any_jax

TABLE, IDS = jnp.asarray(normal(500, 32)), np.int32([0, 499, 7])


def transposes_an_operand(graph):
    return any(any(node.params.values()) for node in graph.walk() if node.op == "matmul")


@pytest.mark.parametrize("formula", ["ik,jk->ij", "ki,kj->ij", "ki,jk->ij", "ik,jk->ji"])
@pytest.mark.parametrize("sizes", [(3, 50, 7), (50, 3, 7), (3, 4, 50), (50, 40, 2)])
def test_a_single_matmul_has_untransposed_operands(formula, sizes):
    size = dict(zip("ijk", sizes))
    x, y = (normal(*map(size.get, side)) for side in formula[:5].split(","))
    graph = lowered(lambda x, y: jnp.einsum(formula, x, y), x, y, target=TFJS)
    assert not transposes_an_operand(graph)


def test_a_batched_matmul_keeps_its_flags():
    x = normal(4, 5, 6)
    assert transposes_an_operand(lowered(lambda x: x @ jnp.sin(x).mT, x, target=TFJS))


def test_a_tied_embedding_is_neither_copied_nor_transposed():
    graph = lowered(lambda ids: TABLE[ids] @ TABLE.T, IDS, target=TFJS)
    assert not transposes_an_operand(graph)
    values = {*graph.operands(), *(value for node in graph.nodes for value in node.outputs)}
    assert [value.shape for value in values if np.prod(value.shape) == TABLE.size] == [TABLE.shape]


def test_rows_of_floats_are_taken_whole():
    assert ops(lambda ids: TABLE[ids], IDS, target=TFJS)["take_rows"] == 1
    assert "take_rows" not in ops(lambda ids: TABLE[ids], IDS)
    for table in (TABLE[:4, :4], TABLE.astype(np.int32), TABLE.ravel()):
        assert "take_rows" not in ops(lambda ids, t=table: t[ids], IDS, target=TFJS)


def test_a_later_axis_is_moved_first_only_if_much_of_the_array_is_read():
    x, many = normal(64, 20, 16), np.arange(40, dtype=np.int32) // 2
    assert ops(lambda x, at: x[:, at], x, many, target=TFJS)["take_rows"] == 1
    assert "take_rows" not in ops(lambda x, at: x[:, at], x, many[:3], target=TFJS)


@pytest.mark.parametrize("shape", [(8, 3, 200), (24, 200), (4800,)])
def test_many_equal_parts_are_taken_as_rows(shape):
    def parts(at):
        return ops(lambda x: [-y for y in jnp.split(x, at)], normal(*shape), target=TFJS)

    assert parts(8)["take_rows"] == 8
    assert parts(4)["split"] == parts([1, 2, 3, 4, 5])["split"] == 1


def test_approximate_gelu_uses_the_sigmoid():
    x = 3 * normal(5, 40)
    assert ops(jax.nn.gelu, x, target=TFJS) == {"mul": 4, "add": 1, "logistic": 1}
    assert ops(lambda x: jax.nn.gelu(x, approximate=False), x, target=TFJS) == {"gelu": 1}


@pytest.mark.needs("tfjs")
def test_attention_goes_head_by_head(tmp_path):
    def fn(_, q):
        return jax.nn.dot_product_attention(q, q * 2, -q)

    report = jax2tf.export(fn, None, tmp_path, inputs={"q": "f32[b,64,3,32]"}, to="tfjs")
    assert report.verified and report.op_counts["BatchMatMulV2"] == 6
