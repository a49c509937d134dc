"""LiteRT's kernels that work in place never overwrite a tensor that is read later."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from litert_files import export

pytestmark = [pytest.mark.needs("tflite"), pytest.mark.any_jax]

EDGES, LEVELS = np.float32([10, 20, 30, 40]), np.float32([0, 1, 4, 5])


def assert_right_with_and_without_xnnpack(fn, report, x):
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    for resolver in (OpResolverType.AUTO, OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES):
        interpreter = Interpreter(str(report.path), experimental_op_resolver_type=resolver)
        got = interpreter.get_signature_runner()(x=x)
        for name, want in jax.jit(fn)(None, x).items():
            np.testing.assert_allclose(got[name], want, 1e-5, 1e-6, err_msg=name)


def test_functions_that_search_a_sorted_array(tmp_path):
    def fn(_, x):
        return {
            "searchsorted": jnp.searchsorted(EDGES, x),
            "interp": jnp.interp(x, EDGES, LEVELS),
            "digitize": jnp.digitize(x, EDGES),
            "histogram": jnp.histogram(x, EDGES)[0],
            "choice": jax.random.choice(jax.random.key(0), 4, (9,), p=LEVELS + abs(x[0])),
        }

    report = export(fn, None, tmp_path, {"x": "float32[b]"})
    assert_right_with_and_without_xnnpack(fn, report, np.float32([13, 17, 22, 26, 45, 5]))


@pytest.mark.parametrize(("dtype", "size"), [("float32", "b"), ("int32", "6")])
def test_each_kernel_that_overwrites_a_view(tmp_path, dtype, size):
    kernels = {
        "add": lambda y: y + 1,
        "sub": lambda y: 1 - y,
        "mul": lambda y: y * 3,
        "update": lambda y: lax.dynamic_update_slice(y, jnp.full((1, 1), 7, dtype), (0, 0)),
    }
    if dtype == "float32":
        kernels |= {"div": lambda y: 3 / y, "softmax": jax.nn.softmax}

    def fn(_, x):
        def read_again(number, kernel):
            shared = jnp.cumsum(jnp.maximum(x, -50 - number), 0) + 100
            changed = kernel(shared.reshape(-1, 2))
            return jnp.maximum(jnp.cumsum(changed, 1).reshape(x.shape), -shared) - shared

        return {name: read_again(n, kernels[name]) for n, name in enumerate(kernels)}

    report = export(fn, None, tmp_path, {"x": f"{dtype}[{size},4]"})
    assert_right_with_and_without_xnnpack(fn, report, np.arange(24, dtype=dtype).reshape(6, 4))


def test_no_copy_where_the_planner_sees_the_other_reader(tmp_path):
    def fn(_, x):
        shared = jnp.tanh(x)
        return {"y": jnp.cumsum(shared.reshape(-1, 2) + 1, 1).reshape(x.shape) * shared}

    report = export(fn, None, tmp_path, {"x": "float32[6,4]"})
    assert not {"TRANSPOSE", "CONCATENATION"} & set(report.op_counts)
    assert_right_with_and_without_xnnpack(fn, report, np.arange(24, dtype="f").reshape(6, 4) / 9)
