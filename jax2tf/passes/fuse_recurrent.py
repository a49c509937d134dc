"""Fusing a scan of an LSTM or a GRU cell into one op, for a target that has the kernel.

Libraries join and split their gates' weights in many ways. So only a cell's nonlinear part is
matched as a pattern, and each gate's argument is read as `x @ w + h @ r + bias`, however written.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jax2tf import dims, dtypes
from jax2tf.ir.builder import Builder, Rewrites, types_of
from jax2tf.ir.graph import Node, Range, Value
from jax2tf.ir.pattern import Pattern, match
from jax2tf.ir.ranges import range_of
from jax2tf.ir.target import Target
from jax2tf.passes.fold import joined_origin
from jax2tf.passes.guard import is_bounded_on_moderate_inputs

_KEPT = ("mul", ("logistic", "forget"), "c")
_NEW_C = ("add", _KEPT, ("mul", ("logistic", "input"), ("tanh", "candidate")))
_NEW_H = ("mul", ("logistic", "output"), ("tanh", "new_c"))
_UPDATE = ("logistic", "update")
_CANDIDATE = ("tanh", ("add", "from_x", ("mul", ("logistic", "reset"), "from_h")))
_GRU_STEPS: list[Pattern] = [
    ("add", ("mul", ("sub", 1.0, _UPDATE), _CANDIDATE), ("mul", _UPDATE, "h")),
    ("add", _CANDIDATE, ("mul", _UPDATE, ("sub", "h", _CANDIDATE))),
]


def fusing_cells(target: Target) -> Rewrites:
    """The rewrites for the cells that the target has."""
    rewrites = Rewrites()
    for op, fusion in (("lstm", fuse_lstm), ("gru", fuse_gru)):
        if target.supports(op, dtypes.FLOAT32):
            rewrites.on("scan")(functools.partial(fusion, target))
    return rewrites


class _Projection(NamedTuple):
    """The sum of `operand @ matrix` over `terms`, plus `bias`. `weights` are the constants read."""

    terms: Mapping[Value, np.ndarray]
    bias: np.ndarray
    weights: tuple[Value, ...]

    def columns(self, start: int, count: int) -> _Projection:
        terms = {x: matrix[:, start : start + count] for x, matrix in self.terms.items()}
        return _Projection(terms, self.bias[start : start + count], self.weights)


def _as_rows(value: Value) -> Value:
    """The value before any reshapes that keep its last axis."""
    while (view := value.made_by("reshape")) and view.inputs[0].shape[-1:] == value.shape[-1:]:
        value = view.inputs[0]
    return value


def _affine(value: Value, stacks: Mapping[Value, Value]) -> _Projection | None:
    """Read a value as an affine function. `stacks` has the scan's operand for each row of it."""
    value = _as_rows(value)
    if value in stacks:  # A projection that was hoisted out of the scan.
        return _affine(stacks[value], {})
    if value.const is not None:
        is_vector = math.prod(value.shape[:-1]) == 1
        return _Projection({}, value.const.ravel(), (value,)) if is_vector else None
    if not (node := value.made_by("add", "bias_add", "split", "slice", "matmul")):
        return None
    if node.op == "matmul":
        return _projection(node, stacks)
    parts = [_affine(x, stacks) for x in node.inputs]
    if not (first := parts[0]) or not (last := parts[-1]):
        return None
    if node.op in ("add", "bias_add"):
        if first.terms.keys() & last.terms.keys():
            return None
        terms = {**first.terms, **last.terms}
        return _Projection(terms, first.bias + last.bias, first.weights + last.weights)
    if node.inputs[0].shape[:-1] != value.shape[:-1] or max(node.params.get("strides", [1])) > 1:
        return None
    if node.op == "split":
        start = sum(node.params["sizes"][: node.outputs.index(value)])
    else:
        start = node.params["start_indices"][-1]
    width = value.shape[-1]
    return first.columns(start, width) if dims.is_static(start, width) else None


def _projection(matmul: Node, stacks: Mapping[Value, Value]) -> _Projection | None:
    """`x @ w` or `concatenate(x, h) @ w`, with a constant `w`."""
    x, weights = _as_rows(matmul.inputs[0]), matmul.inputs[1]
    if weights.const is None or weights.ndim != 2 or matmul.params["transpose_a"]:
        return None
    matrix = weights.const.T if matmul.params["transpose_b"] else weights.const
    join = x.made_by("concatenate")
    parts = list(map(_as_rows, join.inputs)) if stacks and join else [x]
    if sum(part.shape[-1] for part in parts) != len(matrix) or len(set(parts)) < len(parts):
        return None
    # What the loop reads from outside is the same at each step, and no sequence.
    if stacks and any(part.depth < matmul.output.depth for part in parts):
        return None
    blocks = np.split(matrix, np.cumsum([part.shape[-1] for part in parts[:-1]], dtype=int))
    terms = {_as_rows(stacks.get(part, part)): block for part, block in zip(parts, blocks)}
    return _Projection(terms, np.zeros(matrix.shape[1], matrix.dtype), (weights,))


def _gates(
    scan: Node, h: Value, arguments: Sequence[Value]
) -> tuple[Value, list[_Projection]] | None:
    """The one sequence that the gates read beside `h`, and their arguments as affine functions."""
    (body,), carried = scan.regions, scan.params["num_carry"]
    stacks = dict(zip(body.inputs[carried:], scan.inputs[carried:]))
    gates = [gate for x in arguments if (gate := _affine(x, stacks))]
    sequences = {x for gate in gates for x in gate.terms} - {h}
    if not stacks or len(gates) < len(arguments) or len(sequences) != 1:
        return None
    (x,), rows = sequences, scan.params["length"] * math.prod(h.shape[:-1])
    if x.depth == h.depth or math.prod(x.shape[:-1]) != rows or dims.may_be_empty(x.shape):
        return None
    is_full = (matrix.shape[1] == h.shape[-1] for gate in gates for matrix in gate.terms.values())
    return (x, gates) if all(is_full) and x.dtype == dtypes.FLOAT32 else None


def _joined(gates: Sequence[_Projection], operand: Value | None = None) -> Value:
    """The gates' matrices for an operand, or else their biases, side by side as one constant."""
    data = np.concatenate([gate.terms[operand] if operand else gate.bias for gate in gates], -1)
    read = (x for gate in gates for x in gate.weights)
    sources = [x for x in read if operand and operand.shape[-1] in x.shape and x.ndim == 2]
    origin = joined_origin(list(dict.fromkeys(sources))) if sources else None
    return Value(data.shape, data.dtype, const=data, origin=origin)


def _nan_per_step(b: Builder, x: Value, weights: Value, states: Sequence[Value]) -> Value:
    """As [steps, batch]: NaN where the step's gates are NaN whatever came before, and else 0.

    That takes a NaN, two infinities, or one that meets a weight of 0. One alone only saturates.
    """
    assert weights.const is not None
    caps = np.where(weights.const.all(1), np.finfo(x.dtype).max, np.inf)[None, None]
    # Scaled down, so that no sum of finite values overflows.
    sizes = b.op("mul", b.op("abs", x), b.constant(2.0**-20, x.dtype))
    total = b.reduce("reduce_sum", b.op("min", sizes, b.constant(caps, x.dtype)), [2])
    for state in (each for each in states if not range_of(each).is_finite):
        own = b.reduce("reduce_sum", b.op("sub", state, state), [1])
        total = b.op("add", total, b.reshape(own, (1, *own.shape)))
    return b.op("sub", total, total)


def _replace_scan(
    b: Builder, scan: Node, target: Target, op: str, operands: list[Value], places: list[int]
) -> list[Value] | None:
    """The op in place of the scan. `places` are those of `h`, and of `c` if there is one.

    Its kernels lose NaN, so that is put back: in all of a row, from the first step that has one.
    """
    (x, *weights), states = operands, [scan.inputs[place] for place in places]
    is_exact = range_of(x).is_bounded and all(range_of(each).is_finite for each in states)
    may_guard = target.assume_finite and is_bounded_on_moderate_inputs(x, b.nodes)
    if not is_exact and not may_guard:
        return None
    *leading, width = states[0].shape
    steps, batch, reverse = scan.params["length"], math.prod(leading), scan.params["reverse"]
    x = b.reshape(x, (steps, batch, x.shape[-1]))
    states = [b.reshape(each, (batch, width)) for each in states]
    results = [((steps, batch, width), x.dtype), *types_of(states)]
    stacked, *final = b.add(op, [x, *weights, *states], results, {"reverse": reverse})
    if not is_exact or range_of(x).nan:
        nan = _nan_per_step(b, x, weights[0], states)
        so_far = b.op("cumsum", nan, axis=0, reverse=reverse)
        stacked = b.op("sub", stacked, b.reshape(so_far, (steps, batch, 1)))
        at_all = b.reshape(b.reduce("reduce_sum", nan, [0]), (batch, 1))
        final = [b.op("sub", each, at_all) for each in final]
    # A GRU mixes its first state into the later ones.
    bound = max(1, range_of(states[0]).magnitude if op == "gru" else 0)
    stacked.range = Range(-bound, bound, nan=not is_exact or range_of(x).nan)
    by_place = dict(zip(places, final))
    return [b.reshape(by_place.get(i, stacked), y.shape) for i, y in enumerate(scan.outputs)]


def _stacks_only(scan: Node, new_h: Value) -> bool:
    """Whether all that the scan does, beside updating its state, is to stack each new `h`."""
    stacked = scan.regions[0].outputs[scan.params["num_carry"] :]
    return not scan.effect and bool(new_h.shape) and all(_as_rows(y) is new_h for y in stacked)


def fuse_lstm(target: Target, b: Builder, scan: Node) -> list[Value] | None:
    """scan(LSTM cell, h, c, xs) -> lstm(xs, w, r, bias, h, c)."""
    (body,) = scan.regions
    for state in ([0, 1], [1, 0]) if scan.params["num_carry"] == 2 else ():
        (h, new_h), (c, new_c) = ((body.inputs[i], body.outputs[i]) for i in state)
        found = match(_NEW_C, new_c, {"c": c, "new_c": new_c})
        found = found and match(_NEW_H, new_h, found)
        if not found or h.shape != c.shape or not _stacks_only(scan, new_h):
            continue
        names = "input", "output", "forget", "candidate"
        if read := _gates(scan, h, [found[name] for name in names]):
            x, gates = read
            if all(len(gate.terms) == 2 for gate in gates):
                weights = [_joined(gates, operand) for operand in (x, h, None)]
                return _replace_scan(b, scan, target, "lstm", [x, *weights], state)
    return None


def fuse_gru(target: Target, b: Builder, scan: Node) -> list[Value] | None:
    """scan(GRU cell, h, xs) -> gru(xs, w, r, bias, the bias under the reset gate, h)."""
    (body,) = scan.regions
    if scan.params["num_carry"] != 1 or not _stacks_only(scan, body.outputs[0]):
        return None
    h, names = body.inputs[0], ("update", "reset", "from_x", "from_h")
    found = next(filter(None, (match(step, body.outputs[0], {"h": h}) for step in _GRU_STEPS)), {})
    if not found or not (read := _gates(scan, h, [found[name] for name in names])):
        return None
    x, (*gates, from_x, from_h) = read
    if [set(gate.terms) for gate in (*gates, from_x, from_h)] != [{x, h}, {x, h}, {x}, {h}]:
        return None
    w, r = _joined([*gates, from_x], x), _joined([*gates, from_h], h)
    biases = _joined([*gates, from_x]), _joined([from_h])
    return _replace_scan(b, scan, target, "gru", [x, w, r, *biases], [0])
