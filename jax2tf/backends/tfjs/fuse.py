"""Folds a bias and an activation into the convolution or matrix product before them."""

from collections import defaultdict

import numpy as np
import tensorflow as tf

from jax2tf.backends.tfjs.graph import AttrValue, Body, Node, Value

_FUSED = {
    "Conv2D": "_FusedConv2D",
    "DepthwiseConv2dNative": "FusedDepthwiseConv2dNative",
    "MatMul": "_FusedMatMul",
}
_ACTIVATIONS = {"Relu", "Relu6", "Elu", "Sigmoid"}


def fuse(body: Body) -> None:
    """Rewrites `body` in place."""
    nodes = body.nodes()
    # None stands for the body's caller.
    users: dict[Node, list[Node | None]] = defaultdict(list)
    for node in nodes:
        for value in node.inputs:
            users[value.node].append(node)
    for value in body.results:
        users[value.node].append(None)
    only_user = {node: found[0] for node, found in users.items() if len(found) == 1}

    absorbed: dict[Node, Value] = {}
    for node in nodes:
        if _can_fuse(node):
            absorbed |= _absorb(node, only_user)

    def resolve(value: Value) -> Value:
        while value.node in absorbed:
            value = absorbed[value.node]
        return value

    for node in nodes:
        node.inputs = [resolve(value) for value in node.inputs]
    body.results = [resolve(value) for value in body.results]


def _can_fuse(node: Node) -> bool:
    if node.op not in _FUSED or node.attrs["T"].type != tf.float32.as_datatype_enum:
        return False
    if node.op == "MatMul":
        # With a transposed operand, wasm adds the wrong bias and clamps partial sums.
        return not (node.attrs["transpose_a"].b or node.attrs["transpose_b"].b)
    return bool(node.attrs["data_format"].s == b"NHWC")


def _absorb(node: Node, only_user: dict[Node, Node | None]) -> dict[Node, Value]:
    """Fuses into `node` what follows it; maps each node so made needless to its operand."""

    def follow(last: Node) -> tuple[Node, Node | None]:
        # A dense layer on a sequence has a reshape between the product and the bias.
        while (user := only_user.get(last)) and user.op == "Reshape":
            last = user
        return last, user

    absorbed = {}
    last, user = follow(node)
    bias = _bias(node, last, user) if user else None
    if user and bias:
        absorbed[user] = Value(last)
        last, user = follow(user)
    steps = [b"BiasAdd" if bias else b"NoOp"]
    if user and user.op in _ACTIVATIONS:
        absorbed[user] = Value(last)
        steps.append(user.op.encode())
    if absorbed:
        node.op = _FUSED[node.op]
        node.inputs += [bias] if bias else []
        node.attrs["num_args"] = AttrValue(i=len(node.inputs) - 2)
        node.attrs["fused_ops"] = AttrValue(list=AttrValue.ListValue(s=steps))
    return absorbed


def _bias(node: Node, last: Node, user: Node) -> Value | None:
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
    return bias if array.ndim == 1 else Value(Node("Const", constant=np.ravel(array)))


def _channels(node: Node) -> int | None:
    kernel = node.inputs[1].node.constant
    if kernel is None:
        return None
    return kernel.shape[-1] * (kernel.shape[-2] if node.op == "DepthwiseConv2dNative" else 1)
