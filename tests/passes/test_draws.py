"""Random draws that share a run of the generator: JAX's bits, from fewer ops."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import lowered, needing, ops
from jax import lax, random

import jax2tf

SEED = np.int32(3)
SHIFTS_IN_A_RUN = 20


def runs(graph):
    return sum(node.op == "left_shift" for node in graph.nodes) // SHIFTS_IN_A_RUN


def loop_body(fn, *args):
    (loop,) = (node for node in lowered(fn, *args).nodes if node.op == "while")
    return loop.regions[1]


def three_draws(seed, largest=(2, 3)):
    a, b, c = random.split(random.key(seed), 3)
    return random.bits(a), random.bits(b, (5,)), random.bits(c, largest)


@pytest.mark.parametrize("partitionable", [True, False])
def test_draws_from_one_split_are_one_run(partitionable):
    with jax.threefry_partitionable(partitionable):
        assert ops(three_draws, SEED)["left_shift"] == 2 * SHIFTS_IN_A_RUN


def test_a_large_draw_runs_alone():
    assert runs(lowered(lambda seed: three_draws(seed, (2000,)), SEED)) == 3


def walk(seed, steps, depth=1):
    def step(i, state):
        key, total = state
        key, own = random.split(key)
        for _ in range(depth - 1):
            own = random.fold_in(own, i)
        return key, total * 3 + random.bits(own, (2,))

    key, total = lax.fori_loop(0, steps, step, (random.key(seed), jnp.zeros(2, jnp.uint32)))
    return random.key_data(key), total


@pytest.mark.parametrize("steps", [0, pytest.param(1, marks=pytest.mark.slow), 7])
@pytest.mark.parametrize("depth", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_loop_splits_its_key_one_step_ahead(steps, depth):
    assert runs(loop_body(lambda *args: walk(*args, depth), SEED, np.int32(steps))) == 1


def test_a_key_that_depends_on_the_last_draw_stays_in_its_step():
    def fn(seed, steps):
        def step(_, key):
            return random.fold_in(key, random.bits(key))

        return random.key_data(lax.fori_loop(0, steps, step, random.key(seed)))

    assert runs(loop_body(fn, SEED, np.int32(4))) == 2


def test_prints_keep_their_order():
    def fn(seed):
        a, b, _ = three_draws(seed)
        jax.debug.print("first {}", a + b[0], ordered=True)
        jax.debug.print("second {}", seed, ordered=True)
        return a, b

    prints = [node for node in lowered(fn, SEED).nodes if node.op == "debug_print"]
    assert [node.params["fmt"] for node in prints] == ["first {}", "second {}"]


@pytest.mark.any_jax
@pytest.mark.parametrize(
    "to",
    [
        needing("tflite"),
        pytest.param("savedmodel", marks=pytest.mark.slow),
        pytest.param("tfjs", marks=[pytest.mark.slow, pytest.mark.needs("tfjs")]),
    ],
)
def test_samplers_that_reject_beside_a_dynamic_dimension(to, tmp_path):
    def fn(_, x, seed):
        a, b, c = random.split(random.key(seed % 100), 3)
        counts = random.poisson(a, 3.0, (2,)) + (walk(seed % 100, seed % 5)[1] % 7).astype(int)
        return x + random.uniform(b, x.shape) + random.uniform(c), counts

    inputs = {"x": "f32[b]", "seed": "i32[]"}
    assert jax2tf.export(fn, None, tmp_path / "m", inputs=inputs, to=to).verified
