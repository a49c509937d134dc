"""Layers become ONNX's own operators, channels-first, and give JAX's answer on ONNX Runtime."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
from helpers import assert_trees_close, normal, written
from jax import lax

import jax2tf

pytestmark = [pytest.mark.any_jax, pytest.mark.needs("onnx")]

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
IMAGE = normal(2, 8, 10, 4)


@pytest.fixture
def exported(tmp_path):
    """Exports `fn(x)`, holds it against JAX on each input, and returns its operators' counts."""

    def check(fn, *inputs, shape=None, tolerance=2e-5, assume_finite=False, **options):
        shape = shape or ",".join(map(str, inputs[0].shape))
        specs, path = {"x": f"{inputs[0].dtype}[{shape}]"}, tmp_path / "m.onnx"
        path.unlink(missing_ok=True)
        *_, counts = written(
            lambda _, x: fn(x), specs, path, "onnx", assume_finite=assume_finite, **options
        )
        onnx.checker.check_model(path, full_check=True)
        session = onnxruntime.InferenceSession(path)
        for x in inputs:
            want = jax.tree.leaves(jax.jit(fn)(x))
            assert_trees_close(session.run(None, {"x": x}), want, tolerance)
        return {op: count for op, count in counts.items() if op not in ("Reshape", "Shape")}

    return check


def with_specials(x):
    """Copies of `x` with one NaN or infinity each."""
    copies = np.stack([x] * 3)
    copies.reshape(3, -1)[:, x.size // 3] = np.nan, np.inf, -np.inf
    return list(copies)


def conv(x, features=4, size=3, stride=1, padding="SAME", groups=1, seed=0, **dilations):
    rank = x.ndim - 2
    space = "DHW"[-rank:]
    weights = normal(*[size] * rank, x.shape[-1] // groups, features, seed=seed) / size**rank
    y = lax.conv_general_dilated(
        x,
        weights.astype(x.dtype),
        (stride,) * rank,
        padding if isinstance(padding, str) else [padding] * rank,
        dimension_numbers=(f"N{space}C", f"{space}IO", f"N{space}C"),
        feature_group_count=groups,
        **{name: (factor,) * rank for name, factor in dilations.items()},
    )
    return y + normal(features, seed=seed + 1)


def layer(module, x):
    """A Flax module as a function, with no weight left at 0 or 1."""
    shapes = jax.eval_shape(module.init, jax.random.key(0), x)
    leaves, tree = jax.tree.flatten(shapes)
    weights = [0.3 * normal(*leaf.shape, seed=seed) for seed, leaf in enumerate(leaves)]
    return functools.partial(module.apply, tree.unflatten(weights))


@pytest.mark.parametrize(
    ("rank", "settings"),
    [
        (1, {"stride": 2, "groups": 2}),
        (2, {"groups": 4, "features": 8, "padding": (2, 1), "rhs_dilation": 2, "stride": 2}),
        (3, {"padding": (1, 0)}),
        (3, {"groups": 2, "rhs_dilation": 2}),
        (2, {"lhs_dilation": 2, "size": 4, "padding": (2, 2)}),
        (3, {"lhs_dilation": 2, "groups": 2, "features": 6, "padding": (1, 3)}),
        slow(1, {"lhs_dilation": 3, "padding": (2, 2)}),
        slow(1, {"lhs_dilation": 3, "groups": 4, "rhs_dilation": 2, "padding": (0, 6)}),
        slow(1, {"groups": 4, "padding": (4, 0), "rhs_dilation": 2}),
        slow(2, {"padding": (1, 1), "stride": 2}),
        slow(2, {"padding": "VALID", "groups": 2}),
        slow(2, {"size": 2, "stride": 5}),
        slow(2, {"lhs_dilation": 2, "padding": (-1, 1), "rhs_dilation": 2}),
        slow(3, {"stride": 2}),
        slow(3, {"groups": 4, "padding": (4, 5)}),
    ],
    ids=str,
)
def test_a_convolution_with_its_bias_is_one_operator(exported, rank, settings):
    x = normal(2, *(5, 6, 10)[-rank:], 4)
    counts = exported(functools.partial(conv, **settings), x)
    assert counts == {"ConvTranspose" if "lhs_dilation" in settings else "Conv": 1, "Transpose": 2}


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: conv(x, stride=2),
        lambda x: conv(x, stride=2, rhs_dilation=2),
        lambda x: nn.avg_pool(x, (2, 2), (5, 5), "SAME", count_include_pad=False),
        lambda x: nn.avg_pool(x, (3, 3), (2, 2), "VALID"),
        slow(lambda x: conv(x, size=2, stride=5)),
        slow(lambda x: conv(x, size=1, stride=4)),
        slow(lambda x: conv(x, padding="VALID", groups=4)),
        slow(lambda x: conv(x, lhs_dilation=2, padding=(1, 2))),
        slow(lambda x: conv(x, lhs_dilation=2, padding=(1, 2), groups=2)),
        slow(lambda x: nn.max_pool(x, (2, 2), (5, 5), "SAME")),
        slow(lambda x: nn.max_pool(x, (3, 3), (2, 2), "SAME")),
        slow(lambda x: nn.avg_pool(x, (3, 3), (2, 2), "SAME")),
        slow(lambda x: nn.avg_pool(x, (3, 3), (2, 2), "SAME", count_include_pad=False)),
    ],
)
def test_windows_over_images_of_any_size(exported, fn):
    images = [normal(1, h, w, 32) for h, w in ((10, 7), (5, 16), (1, 4))]
    exported(fn, *images, shape="b,h,w,32")


@pytest.mark.parametrize("channels", [3, slow(32)])
def test_pooling_takes_in_its_padding(exported, channels):
    def pools(x):
        x = nn.max_pool(conv(x, channels), (3, 3), (2, 2), ((1, 1), (1, 1)))
        x = nn.avg_pool(x, (3, 3), padding="SAME")
        return nn.avg_pool(x, (2, 3), padding="SAME", count_include_pad=False).max((1, 2))

    counts = exported(pools, IMAGE, assume_finite=True)
    assert (counts["MaxPool"], counts["AveragePool"], counts["GlobalMaxPool"]) == (1, 2, 1)
    assert counts["Transpose"] == 1
    assert "Pad" not in counts
    assert "GlobalMaxPool" not in exported(pools, IMAGE, *with_specials(IMAGE))


def excited(x):
    squeezed = nn.relu(conv(x.mean((1, 2), keepdims=True), 2, size=1))
    return x * nn.sigmoid(conv(squeezed, 4, size=1))


def group_norm(x):
    return layer(nn.GroupNorm(2), x)(x)


BETWEEN_LAYERS = {
    "residual": lambda x: nn.relu(x + conv(x, seed=3)),
    "concatenate": lambda x: jnp.concatenate([x, conv(x, 2), normal(*x.shape[:3], 1)], -1),
    "pad": lambda x: jnp.pad(x, ((0, 0), (1, 2), (2, 0), (0, 1)), mode="reflect"),
    "excite": excited,
    "dense excite": lambda x: x * nn.sigmoid(x.mean((1, 2)) @ normal(4, 4))[:, None, None],
    "nearest": lambda x: jax.image.resize(x, (2, 16, 15, 4), "nearest"),
    "bilinear": lambda x: jax.image.resize(x, (2, 16, 15, 4), "bilinear"),
    "repeat": lambda x: x.repeat(2, 1).repeat(3, 2),
    "gate": lambda x: nn.glu(x[:, 1:, ::2]),
    "group norm": group_norm,
    "attend to pixels": lambda x: x * nn.sigmoid(conv(x.max(-1, keepdims=True), 1)),
}


@pytest.mark.parametrize("name", BETWEEN_LAYERS)
def test_no_transpose_between_layers(exported, name):
    counts = exported(lambda x: conv(BETWEEN_LAYERS[name](conv(x))).mean((1, 2)), IMAGE)
    assert counts["Transpose"] == 1


@pytest.mark.parametrize("shape", [(8, 10), slow((12,)), slow((4, 6, 4))], ids=str)
def test_a_classifier_has_one_transpose(exported, shape):
    window = (2,) * len(shape)

    def classify(x):
        x = nn.avg_pool(nn.relu6(conv(x)), window, window)
        x = nn.relu(conv(x, 3))
        return nn.softmax(x.reshape(x.shape[0], -1) @ normal(x[0].size, 5) + normal(5))

    spec = ",".join(map(str, ("b", *shape, 4)))
    counts = exported(classify, normal(2, *shape, 4), normal(1, *shape, 4), shape=spec)
    layers = {"Conv": 2, "Clip": 1, "AveragePool": 1, "Relu": 1, "Gemm": 1, "Softmax": 1}
    assert counts == {"Transpose": 1, **layers}


@pytest.mark.parametrize("rank", [2, slow(1), slow(3)])
def test_a_channels_first_model_has_no_transpose(exported, rank):
    ones, window = (1,) * rank, (1, 1, *[2] * rank)

    def per_channel(seed):
        return normal(4, *ones, seed=seed)

    def model(x):
        y = nn.relu(lax.conv(x, normal(4, 4, *[3] * rank) / 9, ones, "SAME") + per_channel(0))
        y = lax.reduce_window(x + y, 0.0, lax.add, window, window, "VALID") / 2**rank
        y = jax.image.resize(y, (2, 4, *[5] * rank), "cubic" if rank == 2 else "nearest")
        y = (y - per_channel(1)) * per_channel(2) + per_channel(3)
        return lax.conv(nn.relu(y), normal(2, 4, *ones), ones, "VALID")

    counts = exported(model, normal(2, 4, *[6] * rank))
    assert "Transpose" not in counts
    assert counts.get("BatchNormalization") == 1 or rank != 2


def test_batch_norm_is_folded_where_it_can_be(exported):
    def norm(x):
        return (x - normal(4, seed=1)) * normal(4, seed=2) + normal(4, seed=3)

    counts = exported(lambda x: norm(nn.relu(norm(conv(x)))), IMAGE, *with_specials(IMAGE))
    assert counts == {"Transpose": 2, "Conv": 1, "Relu": 1, "BatchNormalization": 1}
    assert "Transpose" not in exported(norm, IMAGE)


def test_a_layer_keeps_its_result_without_the_bias_for_other_uses(exported):
    def both(x):
        y = x @ normal(4, 4)
        return y + normal(4), y, normal(3, 4) @ x.T

    assert exported(both, normal(5, 4)) == {"MatMul": 1, "Add": 1, "Gemm": 1}


class Block(nn.Module):
    masked: bool = False

    @nn.compact
    def __call__(self, x):
        # The first query may attend to nothing.
        mask = jnp.tri(x.shape[1], k=-1, dtype=bool) if self.masked else None
        x = nn.LayerNorm()(x + nn.MultiHeadDotProductAttention(2)(x, mask=mask))
        y = nn.gelu(nn.Dense(16)(nn.RMSNorm()(x)), approximate=False)
        return nn.gelu(nn.Dense(8)(y))


@pytest.mark.parametrize("opset", [13, 23, *map(slow, (14, 17, 18, 19, 20, 22, 24, 26, 28))])
def test_a_transformer_has_the_operators_of_its_opset(exported, opset):
    x = normal(2, 5, 8)
    counts = exported(
        layer(Block(), x), x, *with_specials(x), x[:1, :1], shape="b,t,8", opset=opset
    )
    since = {"LayerNormalization": 17, "Gelu": 20, "RMSNormalization": 23, "Attention": 23}
    assert since.keys() & counts.keys() == {op for op in since if since[op] <= opset}
    assert counts["Gemm"] == 4


def test_masked_attention_is_plain_operators(exported):
    x = normal(2, 5, 8)
    counts = exported(layer(Block(masked=True), x), x, *with_specials(x))
    assert "Attention" not in counts
    assert (counts["Softmax"], counts["Where"], counts["MatMul"]) == (1, 1, 2)


def test_grouped_query_attention(exported):
    def attend(x):
        return jax.nn.dot_product_attention(x, x[:, 1:, :2], 2 * x[:, 1:, 2:])

    assert exported(attend, normal(2, 5, 4, 8))["Attention"] == 1


def test_float64_layers_stay_in_float64(exported):
    def model(x):
        x = nn.max_pool(nn.gelu(conv(x, groups=2), approximate=False), (2, 2))
        x = nn.avg_pool(conv(nn.relu(x), lhs_dilation=2, padding=(1, 1)), (2, 2), padding="SAME")
        return nn.softmax(jax.nn.standardize(x, epsilon=0.1))

    with jax.enable_x64():
        exported(model, IMAGE.astype(np.float64) / 3, tolerance=1e-12)


def test_integer_matmuls_wrap_around(exported):
    x = np.int32([[2**30, 2**24 + 1, -7]])
    assert exported(lambda x: x @ np.int32([[5, 1], [3, 1], [1, 2]]), x) == {"MatMul": 1}


EXTREMES = np.float32([[np.nan, 1, 2], [np.inf, 0, -1e-20], [-np.inf, 3e38, -3], [-90, 3, 7]])


@pytest.mark.parametrize(
    ("fn", "operators"),
    [
        (nn.relu, "Relu"),
        (nn.relu6, "Clip"),
        (lambda x: jnp.clip(x, -1, 2.5), "Clip"),
        (lambda x: nn.leaky_relu(x, 0.2), "LeakyRelu"),
        (nn.hard_swish, "HardSigmoid Mul"),
        (lambda x: nn.elu(x + normal(3)), "Add Elu"),
        (nn.softplus, "Softplus"),
        (nn.softmax, "Softmax"),
        (nn.log_softmax, "LogSoftmax"),
        (nn.gelu, "Gelu"),
    ],
)
def test_activations_keep_nan_and_infinity(exported, fn, operators):
    assert set(exported(fn, EXTREMES, 4 * normal(4, 3))) == set(operators.split())


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: jnp.minimum(jnp.maximum(x, 2), 1),
        lambda x: jnp.where(x >= 0, x, x * x[::-1]),
        lambda x: nn.log_softmax(x, axis=0),
        lambda x: (y := x - x.max(1)) - jnp.log(jnp.exp(y).sum(1, keepdims=True)),
    ],
)
def test_near_misses_of_activations(exported, fn):
    assert not {"Clip", "LeakyRelu", "LogSoftmax"} & exported(fn, normal(3, 3)).keys()


def scanned(cell, state, reverse=False):
    """A function of a batch of sequences, which gives each step's `h` and the last state."""

    def step(state, x):
        return (state := cell(state, x)), jax.tree.leaves(state)[0]

    def run(x):
        return lax.scan(step, state(x), x.swapaxes(0, 1), reverse=reverse)

    return run


def joined_lstm(state, x, squash=jnp.tanh):
    """One matrix for the input and the state, and a bias on the forget gate, as Haiku has."""
    h, c = state
    gates = jnp.concatenate([x, h], -1) @ normal(7, 16) + normal(16)
    i, g, f, o = (gates[..., start : start + 4] for start in range(0, 16, 4))
    c = nn.sigmoid(f + 1) * c + nn.sigmoid(i) * jnp.tanh(g)
    return nn.sigmoid(o) * squash(c), c


def from_input(x):
    return x[:, 0] @ normal(3, 4), x[:, 1] @ normal(3, 4, seed=1)


def in_equinox(kind, state):
    cell = kind(3, 4, key=jax.random.key(0))
    return scanned(jax.vmap(lambda state, x: cell(x, state)), state)


SEQUENCE = normal(2, 5, 3)
RECURRENT = {
    "flax LSTM": lambda: layer(nn.RNN(nn.OptimizedLSTMCell(4)), SEQUENCE),
    "flax GRU": lambda: layer(nn.RNN(nn.GRUCell(4), return_carry=True), SEQUENCE),
    "reversed LSTM": lambda: scanned(joined_lstm, from_input, reverse=True),
    "equinox LSTM": lambda: in_equinox(eqx.nn.LSTMCell, from_input),
    "equinox GRU": lambda: in_equinox(eqx.nn.GRUCell, lambda x: from_input(x)[0]),
    "unbatched LSTM": lambda: lambda x: layer(nn.RNN(nn.LSTMCell(4)), SEQUENCE[0])(x[0]),
}


@pytest.mark.parametrize("name", [*list(RECURRENT)[:3], *map(slow, list(RECURRENT)[3:])])
def test_a_recurrent_layer_is_one_operator(exported, name):
    inputs = SEQUENCE, *with_specials(SEQUENCE), normal(1, 2, 3)
    counts = exported(RECURRENT[name](), *inputs, shape="b,t+1,3", assume_finite=True)
    assert counts[name.split()[1]] == 1
    assert not {"Loop", "Scan", "Tanh"} & counts.keys()


@pytest.mark.parametrize(
    "fn",
    [
        scanned(functools.partial(joined_lstm, squash=jnp.sin), from_input),
        slow(scanned(lambda state, x: joined_lstm(state, x + state[1][:, :3]), from_input)),
        slow(scanned(lambda state, x: joined_lstm(state[::-1], x), from_input)),
        lambda x: scanned(lambda state, _: joined_lstm(state, x[:, 0]), from_input)(x),
        # It stacks `c`.
        scanned(lambda state, x: joined_lstm(state[::-1], x)[::-1], from_input),
    ],
)
def test_other_cells_stay_loops(exported, fn):
    assert "LSTM" not in exported(fn, SEQUENCE, assume_finite=True)


@pytest.mark.parametrize("name", ["flax LSTM", "flax GRU"])
def test_a_recurrent_layer_is_nan_from_where_jax_has_it(exported, name):
    x = SEQUENCE.copy()
    x[0, 2], x[1, 1] = (np.inf, -np.inf, np.inf), 1e30
    fn = RECURRENT[name]()
    exported(lambda x: jax.tree.leaves(fn(x))[-1][:, ::3], x, assume_finite=True)


def test_a_recurrent_kernel_is_not_given_infinities_that_the_model_makes(exported):
    lstm = RECURRENT["flax LSTM"]()
    silent = np.zeros_like(SEQUENCE)
    assert "LSTM" not in exported(lambda x: lstm(jnp.log(x * x)), silent, assume_finite=True)
    assert "LSTM" not in exported(lstm, np.full_like(SEQUENCE, np.inf))


def test_stacked_recurrent_layers_are_exact_on_bounded_inputs(exported):
    first, second = RECURRENT["flax LSTM"](), layer(nn.RNN(nn.GRUCell(2)), normal(2, 5, 4))
    counts = exported(lambda x: second(first(jnp.tanh(x))), SEQUENCE, *with_specials(SEQUENCE))
    assert (counts["LSTM"], counts["GRU"]) == (1, 1)


def test_a_quantised_recurrent_layer_keeps_its_matmuls(tmp_path):
    x = normal(2, 5, 64)
    lstm = layer(nn.RNN(nn.OptimizedLSTMCell(64)), x)
    path, inputs = tmp_path / "m.onnx", {"x": x}
    report = jax2tf.export(lambda _, x: lstm(x), None, path, inputs=inputs, quantize="float16")
    assert "LSTM" not in report.op_counts


def random_step(rng, x):
    """One op of those that may lie between layers, on random axes."""
    axis, order = int(rng.integers(1, 4)), (0, *(1 + rng.permutation(3)))
    batch, height, width, channels = x.shape
    steps = [
        lambda: x.transpose(order),
        lambda: x.reshape(batch, height * width, 1, channels),
        lambda: x.reshape(batch, 1, height, width * channels),
        lambda: x.reshape(batch, channels, width, height),
        lambda: x - x.mean(axis, keepdims=True),
        lambda: x.sum(axis, keepdims=True),
        lambda: x + jnp.expand_dims(x.argmax(axis), axis),
        lambda: x * normal(*(n if rng.random() < 0.5 else 1 for n in x.shape[1:])),
        lambda: jnp.concatenate([jnp.flip(x, axis), jnp.cumsum(x, axis)], axis),
        lambda: jnp.take(x, np.array([0, -1, 0]), axis),
        lambda: x.repeat(2, axis),
        lambda: jnp.pad(x, [(0, 0), *rng.integers(0, 2, (3, 2)).tolist()]),
        lambda: nn.max_pool(x, tuple(rng.integers(1, 3, 2).tolist()), padding="SAME"),
        lambda: nn.softmax(x, axis),
        lambda: conv(x, int(rng.integers(1, 4))),
    ]
    return steps[rng.integers(len(steps))]()


@pytest.mark.parametrize("seed", [0, *map(slow, range(1, 40))])
def test_random_ops_between_layers(exported, seed):
    def model(x):
        rng, values = np.random.default_rng(seed), [conv(x, 2)]
        for _ in range(6):
            values.append(random_step(rng, values[-1]))
        return conv(values[-1]), values[3]

    exported(model, normal(2, 3, 4, 2), shape="b,3,4,2" if seed % 2 else None, tolerance=1e-4)
