"""Exported models on a page in real Chromium, on each backend of TF.js."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import normal, written
from models import MODELS
from pretrained_models import PRETRAINED
from tfjs_page import on_page

import jax2tf
from jax2tf.exporting.verify.cases import make_cases
from jax2tf.exporting.verify.compare import compare_outputs
from jax2tf.exporting.verify.samples import plan_inputs

pytestmark = [pytest.mark.needs("browser"), pytest.mark.any_jax]


class Reader(nn.Module):
    """Convolutions, a loop over the columns of the image, and attention."""

    @nn.compact
    def __call__(self, image):
        x = nn.max_pool(nn.relu(nn.Conv(4, (3, 3))(image)), (2, 2), (2, 2))
        x = nn.gelu(nn.Conv(8, (3, 3), feature_group_count=2)(x)).mean(1)
        x = nn.RNN(nn.GRUCell(8))(x + jnp.sin(x))
        x = nn.LayerNorm()(x + nn.MultiHeadDotProductAttention(2)(x))
        scores = nn.softmax(nn.Dense(5)(x[:, -1]))
        best = jax.lax.top_k(scores, 2)[1]
        return {"scores": scores, "best": best, "code": (best * (best - 900) & -2) // 7}


def sampler(_, seed, logits):
    def step(key, row):
        key, draw = jax.random.split(key)
        return key, jax.random.categorical(draw, row)

    key, tokens = jax.lax.scan(step, jax.random.key(seed), logits)
    return {
        "tokens": tokens,
        "noise": jax.random.normal(key, logits.shape),
        "dice": jax.random.randint(key, logits.shape, -3, 1000),
        "shuffled": jax.random.permutation(key, 20),
    }


def reader_case():
    image = normal(3, 8, 8, 1)
    params = jax.jit(Reader().init)(jax.random.key(0), image)
    return Reader().apply, params, {"image": "float32[b,8,8,1]"}, {"image": image}


def sampler_case():
    specs = {"seed": "int32[]", "logits": "float32[b,20]"}
    return sampler, None, specs, {"seed": np.int32(7), "logits": normal(9, 20)}


# test_webgl.py draws random numbers on WebGL in the default run.
@pytest.mark.parametrize("case", [reader_case, pytest.param(sampler_case, marks=pytest.mark.slow)])
def test_the_page_gives_jax_s_answer_and_nothing_is_warned_of(case, tmp_path):
    fn, params, specs, feeds = case()
    assert not jax2tf.export(fn, params, tmp_path / "m", inputs=specs, to="tfjs").warnings
    want, backends = jax.jit(fn)(params, *feeds.values()), ["cpu", "wasm", "webgl"]
    outcomes = on_page(tmp_path, [("m", backend, feeds) for backend in backends])
    for backend, (got, error, _) in zip(backends, outcomes, strict=True):
        assert got.keys() == want.keys(), error
        for name in want:
            np.testing.assert_allclose(got[name], want[name], 1e-3, 1e-4, err_msg=backend + name)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["wasm", "webgl"])
@pytest.mark.parametrize("name", [*MODELS, *PRETRAINED])
def test_whole_models(name, backend, tmp_path):
    fn, params, options = (MODELS | PRETRAINED)[name]()
    options = options if name in PRETRAINED else {"inputs": options}
    path, constraints = tmp_path / "model", options.get("constraints", ())
    tfjs, entry, _ = written(
        fn, options["inputs"], path, "tfjs", params=params, constraints=constraints
    )
    sample = make_cases([entry], plan_inputs([entry], tfjs), tfjs).samples[0]
    feeds = tfjs.as_stored(entry, sample.feeds)
    ((outputs, failure, _),) = on_page(path.parent, [(path.name, backend, feeds)])
    assert failure is None
    for output, error in compare_outputs(outputs, sample.expected).items():
        assert error.relative < 1e-3, output


def test_what_webgl_cannot_run_is_warned_of(tmp_path):
    for name, dtype in [("hash", "int32"), ("word", "uint32")]:
        report = jax2tf.export(
            lambda _, x: x * 1103515245,
            None,
            tmp_path / name,
            inputs={"x": f"{dtype}[b]"},
            to="tfjs",
        )
        assert any("WebGL" in warning for warning in report.warnings)
