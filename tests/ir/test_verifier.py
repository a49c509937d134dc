"""The verifier rejects each kind of malformed graph, and runs after every pass."""

import dataclasses

import jax
import numpy as np
import pytest
from helpers import normal

from jax2tf.backends.onnx import layer_kernels
from jax2tf.backends.onnx.options import DEFAULT_OPSET
from jax2tf.backends.onnx.rules import RULES as ONNX_RULES
from jax2tf.backends.onnx.target import target_for
from jax2tf.backends.tensorflow.targets import COMPILED, TENSORFLOW, XLA
from jax2tf.backends.tfjs.target import TARGET as TFJS
from jax2tf.backends.tflite.rules import RULES as LITERT_RULES
from jax2tf.backends.tflite.target import TARGET as TFLITE
from jax2tf.frontend.importer import import_jaxpr
from jax2tf.ir import ops
from jax2tf.ir.builder import Rewrites
from jax2tf.ir.graph import Graph, Node, Value
from jax2tf.ir.verifier import InvalidGraphError, verify
from jax2tf.passes.pipeline import lower

pytestmark = pytest.mark.any_jax

RULES = {target: target.rules for target in (TENSORFLOW, COMPILED, XLA, TFJS)}
RULES[TFLITE] = LITERT_RULES
RULES[layer_kernels.added_to(target_for(DEFAULT_OPSET))] = ONNX_RULES
FLAGS = {"transpose_a": False, "transpose_b": False}


def value(*shape, dtype=np.float32):
    return Value(shape, np.dtype(dtype))


def graph_of(op, inputs, result, **params):
    return Graph(inputs, [Node(op, inputs, params, [result])], [result])


def test_a_good_graph_passes_and_is_legal_only_if_the_target_says():
    graph = graph_of("matmul", [value(2, 3), value(3, 4)], value(2, 4), **FLAGS)
    verify(graph, "nothing", lambda node: True)
    with pytest.raises(InvalidGraphError, match="cannot run it"):
        verify(graph, "nothing", lambda node: False)


@pytest.mark.parametrize(
    ("graph", "fault"),
    [
        (graph_of("matmul", [value(2, 3), value(2, 4)], value(2, 4), **FLAGS), "shapes"),
        (graph_of("matmul", [value(2, 3)], value(2, 3), **FLAGS), "operands"),
        (graph_of("matmul", [value(2, 3), value(3, 4)], value(2, 4)), "parameters"),
        (graph_of("add", [value(2), value(2, dtype=np.int32)], value(2)), "operands"),
        (graph_of("add", [value(2, 3), value(3)], value(2, 3)), "shapes"),
        (graph_of("add", [value(1), value(1)], value(2)), "shapes"),
        (graph_of("lt", [value(2), value(2)], value(2)), "results"),
        (graph_of("take", [value(5), value(2)], value(2), axis=0), "operands"),
        (graph_of("transpose", [value(2, 3)], value(3, 2), permutation=(1.0, 0.0)), "permutation"),
        (graph_of("reshape", [value(2, 3)], value(5)), "shapes"),
        (graph_of("if", [value(dtype=bool)], value()), "regions"),
        (dataclasses.replace(graph_of("neg", [value()], value()), inputs=[]), "not defined before"),
        (Graph([], [], [value()]), "output is not defined"),
    ],
)
def test_a_fault_is_found(graph, fault):
    with pytest.raises(InvalidGraphError, match=fault):
        verify(graph, "nothing")


def test_a_faulty_pass_is_named():
    faulty = Rewrites()
    faulty.on("sin")(lambda b, node: b.op("bias_add", *node.inputs))
    graph = import_jaxpr(jax.make_jaxpr(jax.lax.sin)(normal(2)))
    with pytest.raises(InvalidGraphError, match="after legalise: bias_add"):
        lower(graph, dataclasses.replace(TENSORFLOW, rewrites=faulty))


@pytest.mark.parametrize("target", RULES, ids=lambda target: target.name)
def test_every_kernel_of_a_target_is_declared_and_has_a_rule(target):
    assert set(target.limits) <= set(ops.KERNELS)
    assert set(target.kernels) <= set(RULES[target].ops) <= set(ops.KERNELS)
    with pytest.raises(KeyError, match="not in the op set"):
        target.has("MatMul")


def test_every_declared_kernel_is_in_some_target():
    listed = {op for target in RULES for op in target.kernels}
    assert listed == set(ops.KERNELS)
