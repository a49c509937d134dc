import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from helpers import MODES, assert_matches_jax, assert_trees_close, converted, op_counts
from jax import lax
from jax.experimental import pallas
from jax.extend.core import Primitive
from jax.interpreters import mlir
from primitive_cases import CASES, X

import jax2tf
from jax2tf.ir.extensions import USERS_DECOMPOSITIONS, USERS_RULES

# Native mode runs JAX's own lowering, which we replace only in cases like these.
NATIVE = ("linear_algebra", "sparse_matrices", "collectives_on_one_device", "reductions")


def marks(name, mode):
    if mode == "native" and name not in NATIVE:
        return [pytest.mark.slow]
    return [pytest.mark.any_jax] if mode == "xla" else []


@pytest.mark.parametrize(
    ("name", "mode"), [pytest.param(n, mode, marks=marks(n, mode)) for n in CASES for mode in MODES]
)
def test_case(name, mode):
    function, args = CASES[name]
    ops = assert_matches_jax(function, args, mode=mode, tolerance=1e-4)
    assert ("XlaCallModule" in ops) == (
        mode == "native" or (name, mode) == ("unstable_sort", "xla")
    )


def pallas_kernel(x):
    def double(source, result):
        result[...] = source[...] * 2

    shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return pallas.pallas_call(double, out_shape=shape, interpret=True)(x)


def exported_call(x):
    return jax.export.export(jax.jit(jnp.sin))(jax.ShapeDtypeStruct(x.shape, x.dtype)).call(x)


@pytest.mark.parametrize("opaque", [pallas_kernel, exported_call])
def test_equation_with_no_rule_alone_becomes_stablehlo(opaque):
    def function(x):
        return jnp.tanh(opaque(x))

    ops = assert_matches_jax(function, (X,), mode="xla")
    assert (ops["XlaCallModule"], ops["Tanh"]) == (1, 1)
    assert_matches_jax(function, (X,), mode="native")
    with pytest.raises(jax2tf.UnsupportedError, match="enable_xla=True"):
        converted(function, (X,), "plain")


def test_debug_print(capfd):
    def noisy(x):
        lax.fori_loop(0, 2, lambda i, _: jax.debug.print("step {} of {n}", i, n=x), None)
        return x + 1

    for mode in ("plain", "xla"):
        assert jax2tf.convert(noisy, **MODES[mode])(7) == 8
        assert "step 0 of 7\nstep 1 of 7\n" in capfd.readouterr().out
    for mode in ("xla", "native"):
        with pytest.warns(UserWarning, match="left out"):
            assert_matches_jax(noisy, (np.int32(7),), mode=mode)


def test_stateful_uniform_stays_in_range_and_is_not_merged():
    def draw(low):
        return [lax.rng_uniform(low, low + 1, (50,)) for _ in range(2)]

    first, second = np.array(jax2tf.convert(draw, enable_xla=False)(np.float32(3)))
    assert ((first >= 3) & (first <= 4)).all()
    assert (first != second).any()


@pytest.fixture
def softsign_p():
    primitive = Primitive("test_softsign")
    primitive.def_abstract_eval(lambda x, *, scale: x)
    yield primitive
    USERS_RULES._handlers.pop(primitive.name, None)
    USERS_DECOMPOSITIONS._handlers.pop(primitive.name, None)


def run_softsign(primitive, mode="plain"):
    function = converted(lambda x: primitive.bind(x, scale=3.0), (X,), mode)
    assert_trees_close(function(tf.constant(X)), 3 * X / (1 + abs(X)))
    return op_counts(function)


def test_users_rule(softsign_p):
    @jax2tf.rule(softsign_p.name)
    def softsign(ctx, x, *, scale):
        return scale * tf.nn.softsign(x)

    assert run_softsign(softsign_p)["Softsign"] == 1


@pytest.mark.parametrize("mode", MODES)
def test_users_decomposition(softsign_p, mode):
    jax2tf.decomposition(softsign_p.name)(lambda x, *, scale: scale * x / (1 + abs(x)))
    run_softsign(softsign_p, mode)


def test_users_lowering_in_jax_needs_no_registration(softsign_p):
    lowering = mlir.lower_fun(lambda x, *, scale: scale * x / (1 + abs(x)), multiple_results=False)
    mlir.register_lowering(softsign_p, lowering)
    run_softsign(softsign_p)


def test_parameter_unknown_to_a_rule_is_not_ignored(softsign_p):
    jax2tf.rule(softsign_p.name)(lambda ctx, x: tf.nn.softsign(x))
    with pytest.raises(jax2tf.UnsupportedError, match="scale"):
        run_softsign(softsign_p)
