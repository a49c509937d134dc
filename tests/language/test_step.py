"""What is found out about a step in JAX, and the steps and options that are refused."""

import decoders
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax2tf
from jax2tf.frontend import compat
from jax2tf.frontend.compat_float32 import in_float32, is_half
from jax2tf.language.agreement import checked_block
from jax2tf.language.cache_roles import find_roles
from jax2tf.language.reference import Reference
from jax2tf.language.step import Step

pytestmark = pytest.mark.needs("tflite")
slow = pytest.mark.slow
STEP, PARAMS, CACHE = decoders.plain(32)
PARAMS, CACHE = PARAMS | {"layers": PARAMS["layers"][:1]}, CACHE[:1]


def found(model, context=None):
    notes = []
    reference = Reference(step := Step(*model, notes.append))
    roles = find_roles(reference, context, notes.append)
    block = checked_block(reference, roles, 1e-3, notes.append)
    return step, roles, block, " ".join(notes)


@pytest.fixture
def refusal(tmp_path):
    def message(step=STEP, params=PARAMS, path="m.tflite", **options):
        said = []
        options = {"cache": CACHE, "tokenizer": decoders.byte_tokenizer(tmp_path)} | options
        with pytest.raises(jax2tf.InputError) as caught:
            jax2tf.export_language_model(
                step, params, tmp_path / path, progress=said.append, **options
            )
        assert "Converting decode" not in said and not (tmp_path / path).exists()
        return str(caught.value)

    return message


def with_mixer(mixer):
    return decoders.from_mixer(mixer, None).step


def without_causal_mask(old, positions, q, k, v):
    _, new = decoders.write_and_attend(old, positions, q, k, v)
    visible = jnp.broadcast_to(jnp.arange(32) <= positions[-1], (len(positions), 32))
    return decoders.attend(q, *new, visible), new


def with_dropout(old, positions, q, k, v):
    mixed, new = decoders.write_and_attend(old, positions, q, k, v)
    return mixed * jax.random.bernoulli(jax.random.key(0), 0.9, mixed.shape), new


def with_a_window_in_decode_only(old, positions, q, k, v):
    _, new = decoders.write_and_attend(old, positions, q, k, v)
    ago = positions[:, None] - jnp.arange(32)
    return decoders.attend(q, *new, (ago >= 0) & (ago < (20 if len(ago) == 1 else 32))), new


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (lambda p, c, t, at: STEP(p, c, t, 0 * at), "ignores its positions"),
        pytest.param(with_mixer(without_causal_mask), "causal mask", marks=slow),
        pytest.param(with_mixer(with_dropout), "dropout", marks=slow),
        pytest.param(with_mixer(with_a_window_in_decode_only), "agree at the start", marks=slow),
        (lambda p, c, t, at: (STEP(p, c, t, at)[0], c), "returns its cache as it was"),
        (lambda *xs: STEP(*xs)[0], "returns (logits[1,T,V], cache)"),
        (lambda *xs: STEP(*xs)[::-1], "logits are list"),
        (lambda *xs: (STEP(*xs)[0][0], STEP(*xs)[1]), "logits are float32[1,320]"),
        (lambda *xs: (STEP(*xs)[0], {"layers": STEP(*xs)[1]}), "nested otherwise"),
        (lambda *xs: (STEP(*xs)[0], jax.tree.map(lambda x: x[:, 1:], xs[1])), "keeps one shape"),
        (lambda *xs: (STEP(*xs)[0][..., :300], STEP(*xs)[1]), "tokenizer writes ids up to 319"),
        (lambda p, c, t, at: STEP(p, c, t, int(at[0, 0])), "fails under jax.jit"),
        (lambda params, tokens: tokens, "fails under jax.jit"),
    ],
)
def test_a_faulty_step_is_refused_with_its_cause(step, cause, refusal):
    assert cause in refusal(step)


@slow
def test_a_counter_that_ignores_the_number_of_tokens_is_refused(refusal):
    step, params, cache = decoders.counted()

    def faulty(params, old, *inputs):
        logits, new = step(params, old, *inputs)
        return logits, [y | {"index": x["index"] + 1} for x, y in zip(old, new)]

    assert "a counter grows by T" in refusal(faulty, params, cache=cache)


@slow
def test_a_table_of_positions_shorter_than_the_cache_is_refused(refusal):
    step, params, cache = decoders.in_nnx(64)
    params["place"]["embedding"] = nnx.Param(params["place"]["embedding"][:48])
    assert "give its length as `context`" in refusal(step, params, cache=cache)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"cache": {"k": "float32[4]"}}, "cache/k is a str"),
        ({"context": 4}, "16 or more"),
        ({"prefill_lengths": [1]}, "numbers above 1"),
        ({"examples": [{"tokens": [1]}]}, "are texts"),
        ({"to": "tfjs", "path": "m"}, "cannot hold a language model"),
        ({"path": "m", "quantize": "int4"}, "cannot quantize"),
        ({"quantize": jax2tf.Recipe("int8", integer_io=True)}, "drop integer_io"),
        ({"quantize": jax2tf.Recipe("int4", weights={"nose": "float32"})}, "matches no weight"),
        pytest.param({"context": 64}, "room for 32 tokens", marks=slow),
        pytest.param({"prefill_lengths": [32]}, "half the context", marks=slow),
    ],
)
def test_a_bad_option_is_refused(options, cause, refusal):
    assert cause in refusal(**options)


def test_counters_leave_the_cache_and_flags_stay():
    step, roles, block, notes = found(decoders.counted(48))
    assert {step.names[i].split("/")[-1] for i in roles.counters} == {"index"}
    assert (roles.context, roles.bears_padding, block, notes) == (48, True, 12, "")


@slow
def test_an_index_that_wraps_around_is_no_counter():
    def step(params, cache, *inputs):
        logits, new = STEP(params, cache["layers"], *inputs)
        return logits, {"layers": new, "slot": (cache["slot"] + logits.shape[1]) % 24}

    _, roles, _, _ = found((step, PARAMS, {"layers": CACHE, "slot": 0}))
    assert not roles.counters and not roles.bears_padding


@slow
def test_rows_that_are_added_to_do_not_bear_padding():
    def mixer(old, positions, q, k, v):
        new = decoders.KeysAndValues(*(x.at[:, positions].add(y) for x, y in zip(old, (k, v))))
        return decoders.attend(q, *new, jnp.arange(32) <= positions[:, None]), new

    _, roles, _, _ = found((with_mixer(mixer), PARAMS, CACHE))
    assert roles.context == 32 and not roles.plain


@slow
@pytest.mark.parametrize(
    ("model", "context", "block", "note"),
    [
        (decoders.sliding(), 2048, 16, "taken to be 2,048"),
        (decoders.sliding(8), 2048, 8, "taken to be 2,048"),
        (decoders.sliding(128, write_first=True), 128, 16, "taken to be 128"),
        (decoders.sliding(40, write_first=True), 2048, 1, "one token at a time"),
        (decoders.recurrent(), 2048, 16, "`context` sets another length"),
    ],
)
def test_a_cache_without_an_end(model, context, block, note):
    _, roles, found_block, notes = found(model)
    assert (roles.context, found_block) == (context, block) and note in notes


def test_sixteen_bit_floats_become_float32_at_any_depth():
    def function(x, bits, dtype):
        x = jax.jit(lambda x: jax.nn.relu(x.astype(dtype)) * 1.25 + np.arange(4).astype(dtype))(x)
        x, _ = jax.lax.scan(lambda x, _: (x @ jnp.outer(x, x) / 64, None), x, length=2)
        unpacked = jax.lax.bitcast_convert_type(bits, jnp.bfloat16).astype(dtype)
        return jax.lax.cond(x[0] > 0, jnp.tanh, jnp.sin, x / 256) + unpacked

    x, bits = np.float32([0.1234, 1.2345, -1, 0.4321]), np.uint16([0x3F80, 0x4000, 0, 0xBF80])
    jaxpr = in_float32(jax.make_jaxpr(lambda *xs: function(*xs, jnp.bfloat16))(x, bits))
    (got,) = compat.evaluate(jaxpr, x, bits)
    np.testing.assert_allclose(got, function(x, bits, np.float32), rtol=1e-6)
    narrow = {e.primitive.name for e in compat.equations(jaxpr) if is_half(e.outvars[0].aval)}
    assert narrow == {"bitcast_convert_type"}
