"""The shared emitter serves a format that has nothing to do with LiteRT: NumPy instructions."""

import functools
import io

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax2tf
from jax2tf import dtypes
from jax2tf.backends.common.emitter import Emitter
from jax2tf.backends.common.interface import Ports
from jax2tf.backends.common.naming import TensorNames
from jax2tf.backends.common.subgraph import all_subgraphs, constant
from jax2tf.backends.common.weights import WeightStore
from jax2tf.frontend.entry import Entry
from jax2tf.frontend.parameters import Parameters
from jax2tf.ir.table import Table
from jax2tf.ir.target import Target, kernels
from jax2tf.passes.pipeline import lower

pytestmark = pytest.mark.any_jax

# ---- The format: NumPy calls on named arrays, and one block of weights ----

DIRECT = "add:add sub:subtract mul:multiply floor_div:floor_divide tanh:tanh lt:less eq:equal"
DIRECT += " ge:greater_equal le:less_equal not:logical_not"
RULES = Table()
for op, function in (pair.split(":") for pair in DIRECT.split()):
    RULES.add(op)(functools.partial(lambda name, ctx, *xs: ctx.op(name, *xs), function))
RULES.add("cast")(lambda ctx, x: ctx.cast(x, ctx.result.dtype))
RULES.add("reshape")(lambda ctx, x: ctx.op("reshape", x, ctx.vector(ctx.result.shape)))
RULES.add("concatenate")(lambda ctx, *xs, dimension: ctx.op("join", *xs, axis=dimension))
RULES.add("matmul")(lambda ctx, a, b, **flags: ctx.op("matmul", a, b, **flags))
RULES.add("dim_as_value")(lambda ctx, dim: ctx.op("item", ctx.vector([dim]), to=ctx.result.dtype))
DTYPES = frozenset({dtypes.FLOAT32, dtypes.INT32, dtypes.BOOL})


@RULES.add("while")
def while_(ctx, *state):
    (test, body), captured = ctx.regions("test", "body")
    return ctx.add("while", [*state, *captured], ctx.result_tensors(), test=test, body=body)


class NumpyEmitter(Emitter):
    size_dtype = dtypes.INT64

    def measure(self, x, axis):
        return self.step("size", x, shape=(1,), dtype=self.size_dtype, axis=axis)

    def cast(self, x, dtype):
        return self.step("asarray", x, shape=x.shape, dtype=dtype, to=dtype)

    def copy(self, x):
        return self.step("copy", x, shape=x.shape)

    def fail_if(self, failed, message):
        self.add("fail_if", [failed], [], message=message)
        self.subgraph.operators[-1].is_check = True


def save(entry_point):
    """The name of each tensor, where each constant lies, and the weights' bytes."""
    namer, store, file, names, stored = TensorNames(), WeightStore(64), io.BytesIO(), {}, {}
    for subgraph in all_subgraphs([entry_point]):
        for x in [*subgraph.inputs, *subgraph.operands(), *subgraph.producers()]:
            names[x] = names.get(x) or namer.new(x, len(names))
            stored |= {} if x.data is None else {x: store.add(x)}
    store.lay_out()
    store.write(file)
    return names, {x: each.offset for x, each in stored.items()}, file.getvalue()


def fail_if(failed, message):
    if failed:
        raise ValueError(message)


FUNCTIONS = vars(np) | {
    "size": lambda x, axis: np.int64([x.shape[axis]]),
    "join": lambda *xs, axis: np.concatenate(xs, axis),
    "asarray": lambda x, to: np.asarray(x, to),
    "item": lambda x, to: x[0].astype(to),
    "fail_if": fail_if,
    "matmul": lambda a, b, transpose_a, transpose_b: (
        (a.T if transpose_a else a) @ (b.T if transpose_b else b)
    ),
}


def execute(subgraph, arguments, names, outer):
    known = outer | {names[x]: y for x, y in zip(subgraph.inputs, arguments)}
    for operator in subgraph.operators:
        results, attributes = [known[names[x]] for x in operator.inputs], operator.attributes
        if operator.opcode == "while":
            while execute(attributes["test"], results, names, known)[0]:
                results[: len(operator.outputs)] = execute(
                    attributes["body"], results, names, known
                )
        else:
            results = [FUNCTIONS[operator.opcode](*results, **attributes)]
        known |= {names[y]: result for y, result in zip(operator.outputs, results)}
    return [known[names[y]] for y in subgraph.outputs]


# ---- A model in it ----

WEIGHT = np.random.default_rng(0).normal(size=(32, 32)).astype(np.float32) / 6


def model(weights, x, offset):
    """It takes as many steps as it has rows, and reads outer values and sizes in its loop."""
    with jax.named_scope("encoder"):
        start = jnp.tanh(x.reshape(-1, 32) @ weights[0])

    def step(_, y):
        return jnp.tanh(y @ weights[1] + start) * (y.shape[0] + 1.0) + offset

    return lax.fori_loop(0, x.shape[0], step, start).reshape(x.shape[0], -1)


@pytest.fixture(params=[False, True], ids=["captures as inputs", "captures by name"])
def saved(request, monkeypatch):
    monkeypatch.setattr(NumpyEmitter, "regions_see_outer_tensors", request.param)
    table = kernels((" ".join(RULES.ops), DTYPES))
    target = Target(name="NumPy", kernels=table, dtypes=DTYPES, carriers={}, max_rank=8)
    signature = jax2tf.Signature(model, {"x": "f32[b,32*t]", "offset": "f32[1,32]"})
    entry = Entry("main", signature, Parameters([WEIGHT, WEIGHT.copy()]))
    graph, ports = (
        lower(entry.frozen_graph(), target, frozen=True),
        Ports(entry.inputs, entry.outputs),
    )
    entry_point = NumpyEmitter("main", target, RULES).entry_point(graph, ports)
    names, offsets, data = save(entry_point)
    constants = {
        names[x]: np.frombuffer(data, x.dtype, x.data.size, offset).reshape(x.shape)
        for x, offset in offsets.items()
    }
    return lambda *xs: execute(entry_point.subgraph, xs, names, constants), names, offsets, data


def test_a_loop_over_dynamic_dimensions_gives_jaxs_answer(saved):
    run, offset = saved[0], WEIGHT[:1]
    for x in (WEIGHT[:1], WEIGHT[:6].reshape(2, 96) / 9):
        want = jax.jit(model)([WEIGHT, WEIGHT], x, offset)
        np.testing.assert_allclose(run(x, offset)[0], want, 1e-4, 1e-4, strict=True)
    with pytest.raises(ValueError, match=r"dimension 1 of x is declared as 32\*t"):
        run(np.ones((2, 48), np.float32), offset)


def test_weights_are_shared_and_aligned_and_names_follow_scopes(saved):
    _, names, offsets, data = saved
    assert len([x for x in offsets if x.shape == WEIGHT.shape]) == 2
    assert WEIGHT.nbytes < len(data) < 1.25 * WEIGHT.nbytes
    assert {offset % 64 for offset in offsets.values()} == {0}
    assert len(set(names.values())) == len(names) and {"x", "output"} <= set(names.values())
    assert any(name.startswith("encoder/matmul/") for name in names.values())


def test_an_empty_array_and_an_odd_number_of_int4_values_are_stored():
    store, file, nibbles = WeightStore(4), io.BytesIO(), constant([1, -2, 7], np.int8)
    nibbles.dtype = np.dtype(jnp.int4)
    packed, _ = store.add(nibbles), store.add(constant([], np.float32))
    store.lay_out()
    store.write(file)
    assert (packed.size, file.getvalue()[0], file.getvalue()[1] & 15) == (2, 0xE1, 7)
