"""Whole models with a free batch, on every runtime, against JAX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_matches_jax, normal
from jax.experimental.ode import odeint
from models import MODELS

import jax2tf


@functools.cache
def built(name):
    return MODELS[name]()


@pytest.mark.parametrize("to", ["savedmodel", "tfjs", "tflite"])
@pytest.mark.parametrize("name", MODELS)
def test_model_gives_jaxs_answer(name, to, tmp_path):
    fn, params, inputs = built(name)
    # An export runs on its own runtime at two batch sizes, and raises if it differs from JAX.
    report = jax2tf.export(fn, params, tmp_path / "model", inputs=inputs, to=to, tolerance=1e-4)
    assert report.verified, report.verification
    assert not [op for op in report.op_counts if op.startswith("Xla")]


def test_odeint():
    def solve(start):
        return odeint(
            lambda y, t: jnp.sin(t) - y**3, start, jnp.linspace(0, 2, 4), rtol=1e-6, atol=1e-6
        )

    # The step sizes adapt to rounding, so the answers agree to the solver's accuracy.
    assert_matches_jax(
        jax.vmap(solve), (normal(2, 3),), (normal(5, 3),), shapes=["b, 3"], tolerance=1e-4
    )


def test_optax_training_step():
    fn, variables, _ = built("linen_cnn")
    optimiser = optax.chain(
        optax.clip_by_global_norm(1.0), optax.sgd(0.1, momentum=0.9), optax.ema(0.5)
    )

    def step(params, state, images, labels):
        def loss(params):
            logits = fn({**variables, "params": params}, images)
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        value, gradients = jax.value_and_grad(loss)(params)
        updates, state = optimiser.update(gradients, state)
        return value, optax.apply_updates(params, updates), state

    params = variables["params"]
    calls = [
        (params, optimiser.init(params), normal(b, 12, 12, 3), np.arange(b, dtype=np.int32))
        for b in (2, 5)
    ]
    assert_matches_jax(step, *calls, shapes=[None, None, "b, ...", "b"])


@pytest.mark.slow
@pytest.mark.parametrize("to", ["savedmodel", "tfjs", "tflite"])
@pytest.mark.parametrize("sample", [False, True])
def test_distilgpt2_generates_jaxs_tokens(sample, to, tmp_path):
    transformers = pytest.importorskip("transformers")
    model = transformers.FlaxGPT2LMHeadModel.from_pretrained("distilbert/distilgpt2")
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    module, length = model.module, 12

    def generate(params, prompt, key):
        batch, given = prompt.shape
        mask = jnp.ones((batch, length), jnp.int32)
        blank = jax.eval_shape(
            lambda x: module.init(jax.random.key(0), x, x, x, init_cache=True)["cache"], mask
        )

        def advance(cache, tokens, start, key):
            places = jnp.broadcast_to(start + jnp.arange(tokens.shape[1]), tokens.shape)
            output, state = module.apply(
                {"params": params, "cache": cache}, tokens, mask, places, mutable=["cache"]
            )
            logits = output.logits[:, -1]
            return state["cache"], jax.random.categorical(key, logits) if sample else logits.argmax(
                -1
            )

        def step(state, place):
            cache, token = state
            state = advance(cache, token[:, None], place, jax.random.fold_in(key, place))
            return state, state[1]

        state = advance(jax.tree.map(jnp.zeros_like, blank), prompt, 0, key)
        rest = jax.lax.scan(step, state, jnp.arange(given, length - 1))[1]
        return jnp.concatenate([prompt, state[1][:, None], rest.T], 1)

    prompts = np.array(
        tokenizer(["The capital of France is", "Once upon a time there"])["input_ids"]
    )
    report = jax2tf.export(
        generate,
        model.params,
        tmp_path / "model",
        inputs={"prompt": "i32[b,5]", "key": "u32[2]"},
        to=to,
        examples=[{"prompt": prompts, "key": np.array([0, 42], np.uint32)}],
    )
    assert report.verified and report.max_error == 0
    # The output layer reuses the embedding, which must not be stored twice.
    assert report.size_bytes < 1.05 * sum(x.nbytes for x in jax.tree.leaves(model.params))


@pytest.mark.slow
@pytest.mark.parametrize("to", ["tfjs", "tflite"])
def test_pretrained_models_on_small_runtimes(to, tmp_path):
    transformers = pytest.importorskip("transformers")
    resnet = transformers.FlaxResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    bert = transformers.FlaxBertModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    for name, fn, params, inputs in [
        (
            "resnet",
            lambda p, x: resnet(x, params=p).logits,
            resnet.params,
            {"x": "f32[b,3,224,224]"},
        ),
        (
            "minilm",
            lambda p, ids, mask: bert(ids, mask, params=p).last_hidden_state,
            bert.params,
            {"ids": "i32[b,t]", "mask": "i32[b,t]"},
        ),
    ]:
        constraints = ["t <= 512"] if name == "minilm" else []
        report = jax2tf.export(
            fn, params, tmp_path / name, inputs=inputs, to=to, constraints=constraints
        )
        assert report.verified, report.verification
