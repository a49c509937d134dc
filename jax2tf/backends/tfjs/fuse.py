"""Fusing a bias and an activation into the convolution or matmul before them."""

import math
from collections import defaultdict

import numpy as np
import tensorflow as tf

from jax2tf.backends.tfjs.graph import AttrValue, TfjsGraph, TfjsNode, TfjsValue

_FUSED = {
    "Conv2D": "_FusedConv2D",
    "DepthwiseConv2dNative": "FusedDepthwiseConv2dNative",
    "MatMul": "_FusedMatMul",
}
_ACTIVATIONS = {"Relu", "Relu6", "Elu", "Sigmoid"}


def fuse_bias_and_activation(body: TfjsGraph) -> None:
    """In place: Relu(BiasAdd(MatMul(x, w), b)) -> _FusedMatMul(x, w, b). Convolutions too."""
    nodes = body.nodes()
    # None stands for the body's caller.
    users: dict[TfjsNode, list[TfjsNode | None]] = defaultdict(list)
    for node in nodes:
        for value in node.inputs:
            users[value.node].append(node)
    for value in body.results:
        users[value.node].append(None)
    only_user = {node: found[0] for node, found in users.items() if len(found) == 1}

    absorbed: dict[TfjsNode, TfjsValue] = {}
    for node in nodes:
        if _can_fuse(node):
            absorbed |= _absorb(node, only_user)

    def resolve(value: TfjsValue) -> TfjsValue:
        while value.node in absorbed:
            value = absorbed[value.node]
        return value

    for node in nodes:
        node.inputs = [resolve(value) for value in node.inputs]
    body.results = [resolve(value) for value in body.results]


def _can_fuse(node: TfjsNode) -> bool:
    if node.op not in _FUSED or node.attrs["T"].type != tf.float32.as_datatype_enum:
        return False
    if node.op == "MatMul":
        # With a transposed operand, wasm adds the wrong bias and clamps partial sums.
        return not (node.attrs["transpose_a"].b or node.attrs["transpose_b"].b)
    return bool(node.attrs["data_format"].s == b"NHWC")


def _absorb(
    node: TfjsNode, only_user: dict[TfjsNode, TfjsNode | None]
) -> dict[TfjsNode, TfjsValue]:
    """Fuse into `node` what follows it. Returns the operand that replaces each fused node."""

    def follow(last: TfjsNode) -> tuple[TfjsNode, TfjsNode | None]:
        # A dense layer on a sequence has a reshape between the matmul and the bias.
        while (user := only_user.get(last)) and user.op == "Reshape":
            last = user
        return last, user

    absorbed = {}
    last, user = follow(node)
    bias = _find_bias(node, last, user) if user else None
    if user and bias:
        absorbed[user] = TfjsValue(last)
        last, user = follow(user)
    steps = [b"BiasAdd" if bias else b"NoOp"]
    if user and user.op in _ACTIVATIONS:
        absorbed[user] = TfjsValue(last)
        steps.append(user.op.encode())
    if absorbed:
        node.op = _FUSED[node.op]
        node.inputs += [bias] if bias else []
        node.attrs["num_args"] = AttrValue(i=len(node.inputs) - 2)
        node.attrs["fused_ops"] = AttrValue(list=AttrValue.ListValue(s=steps))
    return absorbed


def _find_bias(node: TfjsNode, last: TfjsNode, user: TfjsNode) -> TfjsValue | None:
    """The vector that `user` adds to the channels of `node`, which reach it through `last`."""
    others = [value for value in user.inputs if value.node is not last]
    if user.op not in ("BiasAdd", "Add", "AddV2") or len(others) != 1:
        return None
    bias, array = others[0], others[0].node.constant
    per_channel = array is not None and array.shape[-1:] == (array.size,) == (_channels(node),)
    if user.op == "BiasAdd":
        channels_last = user.attrs["data_format"].s == b"NHWC" and user.inputs[0].node is last
        return bias if channels_last and (last is node or per_channel) else None
    rank = 2 if node.op == "MatMul" else 4
    if array is None or not per_channel or last is not node or array.ndim > rank:
        return None
    return bias if array.ndim == 1 else TfjsValue(TfjsNode("Const", constant=np.ravel(array)))


def _channels(node: TfjsNode) -> int | None:
    kernel = node.inputs[1].node.constant
    if kernel is None:
        return None
    return math.prod(kernel.shape[-2 if node.op == "DepthwiseConv2dNative" else -1 :])
