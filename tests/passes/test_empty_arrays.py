"""Every size that a spec allows runs, also one that leaves an array empty."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
import tensorflow as tf
from helpers import assert_trees_close, needing, normal, slow_on_onnx, written
from jax import lax
from litert_files import export
from runtimes import run_onnx

from jax2tf.frontend import compat

WEIGHT, KERNEL, DEPTHWISE = normal(4, 4), normal(3, 3, 4, 4), normal(3, 3, 1, 4)


def conv(kernel, stride=1, padding="VALID", **options):
    numbers = ("NHWC", "HWIO", "NHWC")
    return lambda x: lax.conv_general_dilated(
        x, kernel, (stride, stride), padding, dimension_numbers=numbers, **options
    )


CASES = {
    "dense": lambda x: nn.relu(x @ WEIGHT + WEIGHT[0]),
    "sum of nothing": lambda x: jnp.einsum("bhwc,bhwd->cd", x, x),
    "attention": lambda x: nn.softmax(jnp.einsum("bhwc,bgwc->bwhg", x, x)),
    "valid": conv(KERNEL, 2),
    "same": conv(KERNEL, 2, "SAME"),
    "padded": conv(KERNEL, 1, ((1, 1), (2, 2))),
    "depthwise": conv(DEPTHWISE, 2, feature_group_count=4, rhs_dilation=(2, 2)),
    "transposed": lambda x: lax.conv_transpose(x, KERNEL, (2, 2), "SAME"),
    "transposed, valid": lambda x: lax.conv_transpose(x, KERNEL, (2, 2), "VALID"),
    "volume": lambda x: lax.conv_general_dilated(
        x[None], KERNEL[None], (1, 1, 1), "VALID", dimension_numbers=("NDHWC", "DHWIO", "NDHWC")
    ),
    "max pool": lambda x: nn.max_pool(x, (3, 3), (2, 2)),
    "average pool": lambda x: nn.avg_pool(x, (2, 2), (2, 2)),
    "scan": lambda x: lax.scan(lambda c, row: (c + row @ WEIGHT, c), jnp.ones(x.shape[1:]), x)[1],
    "branch": lambda x: lax.cond(x.sum() > 0, lambda: x @ WEIGHT, lambda: x),
    "moves": lambda x: jnp.pad(lax.rev(x, (0, 1)), 1).transpose(2, 0, 3, 1).cumsum(1),
    "scatter": lambda x: jnp.zeros((5, 4)).at[x[..., 0].astype(int)].max(x),
    "strided integers": lambda x: x.astype(int)[:, :, ::2],
    "update": lambda x: lax.dynamic_update_slice_in_dim(x, x[..., :1] + 1, x.size % 3, 3),
}


@pytest.fixture
def answers(request, tmp_path):
    """From a function and a spec, to a function that gives each runtime's answer."""

    def answers(fn, spec, to, **settings):
        path = tmp_path / "model"
        _, entry, _ = written(lambda _, x: fn(x), {"x": spec}, path, to, **settings)
        if to == "tflite":
            litert = request.getfixturevalue("litert")
            return lambda x: [litert.run(path, entry.name, {"x": x})["output"]]
        if to == "onnx":
            return lambda x: [run_onnx(path, {"x": x})["output"]]
        if to == "tfjs":
            node = request.getfixturevalue("node")
            return lambda x: [node.run(path, {"x": x}, each)["output"] for each in node.backends]
        signature = tf.saved_model.load(str(path)).signatures[entry.name]
        return lambda x: [signature(x=x)["output"]]

    return answers


@pytest.mark.any_jax
@pytest.mark.parametrize("axis", [pytest.param(0, marks=pytest.mark.slow), 1])
@pytest.mark.parametrize(
    ("to", "name"),
    [needing(to, name) for to in ("tflite", "tfjs") for name in CASES]
    + [needing("onnx", name) if name == "transposed" else slow_on_onnx(name) for name in CASES],
)
def test_it_gives_jaxs_answer(to, name, axis, answers):
    def fn(x):
        # Padded, since LiteRT's Python binding cannot hand over every empty array.
        return jnp.pad(CASES[name](lax.slice_in_dim(x, 1, None, axis=axis)), (0, 1))

    spec, shapes = "f32[b,h,w,4]", [(3, 7, 6), (1, 1, 6), (2, 3, 1)]
    # With more dynamic dimensions, JAX itself cannot place a scatter.
    if name in ("scatter", "padded"):
        spec, shapes = (
            ("f32[b,5,6,4]", "f32[2,h,6,4]")[axis],
            [(2, 5, 6), ((1, 5, 6), (2, 1, 6))[axis]],
        )
    run = answers(fn, spec, to)
    for x in (normal(*shape, 4) for shape in shapes):
        for got in run(x):
            assert_trees_close(got, jax.jit(fn)(x), 1e-4)


def small_windows(x):
    features = nn.relu(conv(normal(5, 5, 4, 4))(x) + WEIGHT[0])
    results = [
        *(CASES[name](x) for name in ("depthwise", "volume", "max pool", "average pool")),
        conv(normal(5, 5, 4, 4), 2, ((1, 1), (0, 1)))(x),
        nn.relu(conv(KERNEL[:, :, :2], feature_group_count=2)(x) + WEIGHT[0]),
        conv(KERNEL, 1, ((2, 2), (2, 2)))(features) + 1,
        conv(KERNEL, 2, "SAME")(conv(KERNEL[:1, :1])(features)),
        lax.reduce_window(x, 0.0, lax.add, (1, 20, 1, 1), (1, 3, 1, 1), "VALID"),
    ]
    return jnp.stack([jnp.sin(y).sum() for y in results])


def empty_rows(x):
    rest = x[0, 1:, 0]
    results = [
        jnp.sort(rest, 0),
        jnp.ones((5, 4)).at[rest[:, 0].astype(int)].mul(rest),
        rest.at[:, jnp.array([0, 2])].set(3.0),
        rest.at[:, jnp.array([0, 2])].add(3.0),
        (y := rest[..., None] * WEIGHT[0]).transpose(0, 2, 1) * WEIGHT[1],
        y.cumsum(1) + y.argmax(1, keepdims=True) + (y > 0).any(1, keepdims=True),
    ]
    return jnp.stack([jnp.sin(y).sum() for y in results])


@pytest.mark.any_jax
@pytest.mark.parametrize("fn", [small_windows, empty_rows])
@pytest.mark.parametrize(
    ("to", "settings"),
    [
        ("savedmodel", {}),
        pytest.param("tfjs", {}, marks=[pytest.mark.slow, pytest.mark.needs("tfjs")]),
        pytest.param("savedmodel", {"jit_compile": True}, marks=pytest.mark.slow),
        pytest.param("savedmodel", {"trainable": True}, marks=pytest.mark.slow),
        pytest.param("tflite", {}, marks=[pytest.mark.slow, pytest.mark.needs("tflite")]),
    ],
)
def test_an_input_too_small_for_a_window_or_a_row(fn, to, settings, answers):
    run = answers(fn, "f32[1,h,w,4]", to, **settings)
    for x in (normal(1, 1, 4, 4), normal(1, 6, 7, 4)):
        for got in run(x):
            assert_trees_close(got, jax.jit(fn)(x), 1e-3)  # Sums of sines of large numbers.


@pytest.mark.any_jax
@pytest.mark.parametrize(
    ("padding", "constraints", "pads"),
    [("SAME", [], 0), (((1, 1), (1, 1)), [], 0), ("VALID", ["h >= 3"], 0), ("VALID", [], 1)],
)
def test_tfjs_pads_only_where_a_window_may_not_fit(padding, constraints, pads, tmp_path):
    def fn(_, x):
        return nn.relu(conv(KERNEL, 2, padding)(x) + WEIGHT[0])

    ops = written(fn, {"x": "f32[b,h,8,4]"}, tmp_path, "tfjs", constraints=constraints)[2]
    assert ops.get("Pad", 0) == pads and "_FusedConv2D" in ops and "Relu" not in ops


SHIFTED = {
    "lookup": lambda x: jnp.asarray(WEIGHT)[(x[..., 0] > 0).astype(int)],
    "top": lambda x: lax.top_k(x, 2)[0],
    "sort": lambda x: jnp.sort(x),
    "noise": lambda x: x + jax.random.normal(jax.random.key(0), x.shape),
}


@pytest.mark.parametrize(
    "to",
    [
        needing("tflite"),
        pytest.param("savedmodel", marks=pytest.mark.slow),
        pytest.param("tfjs", marks=[pytest.mark.slow, pytest.mark.needs("tfjs")]),
    ],
)
@pytest.mark.parametrize("name", SHIFTED)
def test_shifted_tokens_with_a_dynamic_batch_and_length(name, to, answers):
    """JAX cannot tell that `b * (t - 1)` is not negative."""

    def fn(x):
        return jnp.pad(SHIFTED[name](x[:, :-1]), (0, 1))

    run = answers(fn, "f32[b,t,4]", to)
    for x in (normal(2, 5, 4), normal(1, 2, 4), normal(3, 1, 4)):
        for got in run(x):
            assert_trees_close(got, jax.jit(fn)(x), 1e-4)


def test_what_a_conversion_assumes_does_not_become_a_constraint():
    b, t = jax.export.symbolic_shape("b, t", constraints=["t <= 9"])
    before = compat.constraints_of(b)
    with compat.assuming_non_negative([b * (t - 1)]):
        assert 4 * b * (t - 1) >= 0
    assert compat.constraints_of(b) == before


@pytest.mark.any_jax
@pytest.mark.needs("tflite")
def test_a_constraint_spares_the_guard(tmp_path):
    options = {"inputs": {"x": "f32[b,h,w,4]"}, "overwrite": True}
    assert "PAD" in export(lambda _, x: conv(KERNEL)(x), None, tmp_path, **options).op_counts
    report = export(
        lambda _, x: conv(KERNEL)(x), None, tmp_path, constraints=["h >= 3", "w >= 3"], **options
    )
    checks = {"SHAPE", "STRIDED_SLICE", "GREATER_EQUAL", "LOGICAL_NOT", "CAST", "GATHER_ND"}
    assert {op: n for op, n in report.op_counts.items() if op not in checks} == {"CONV_2D": 1}
