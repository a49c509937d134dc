"""Attention over a cache, in the field's spellings: what is left per token, and the numbers."""

import functools
import json
import math

import decoders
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
from jax2tf.frontend.importer import import_jaxpr
from jax2tf.language import stacks
from jax2tf.passes.stacked_caches import stacked_axes
from jax2tf.quantise.evaluate import Evaluator

pytestmark = pytest.mark.needs("onnx")

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
S, KV, GROUPS, D = 160, 2, 3, 4
H, LOWEST = KV * GROUPS, float(np.finfo(np.float32).min)


def places(start, count):
    return start + jnp.arange(count)


def visible(start, count):
    return jnp.arange(S) <= places(start, count)[:, None]


def by_slice(cache, new, start):
    return lax.dynamic_update_slice(cache, new, (0, start, 0, 0))


def causal(scores, start, fill=-1e30):
    return jnp.where(visible(start, scores.shape[-2]), scores, fill)


def repeated(q, k, v, start, masked=causal):
    """Queries are [1, T, H, D], and keys and values [1, S, KV, D]."""
    k, v = (jnp.repeat(x, GROUPS, 2) for x in (k, v))
    scores = masked(jnp.einsum("bthd,bshd->bhts", q, k) / 2, start)
    return jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(scores), v)


def decoder(attend=repeated, write=by_slice):
    def step(q, new, k, v, start):
        k, v = write(k, new, start), write(v, -new, start)
        return attend(q, k, v, start), k, v

    return step


def masked_by(masked):
    return decoder(functools.partial(repeated, masked=masked))


def hugging_face(q, k, v, start):
    table = nn.make_causal_mask(jnp.ones((1, 2 * S), bool), dtype=bool)
    mask = lax.dynamic_slice(table, (0, 0, start, 0), (1, 1, q.shape[1], S))
    written_so_far = jnp.broadcast_to(jnp.arange(S) < start + q.shape[1], mask.shape)
    mask = nn.combine_masks(mask, written_so_far)
    bias = lax.select(mask > 0, jnp.zeros(mask.shape), jnp.full(mask.shape, LOWEST))
    k, v = (jnp.repeat(x, GROUPS, 2) for x in (k, v))
    return jnp.einsum("...hqk,...khd->...qhd", nn.dot_product_attention_weights(q, k, bias), v)


def gemma(q, k, v, start):
    count = q.shape[1]
    scores = jnp.einsum("btkgd,bskd->btkgs", q.reshape(1, count, KV, GROUPS, D) / 2, k)
    scores = jnp.tanh(scores.reshape(1, count, H, S) / 3) * 3
    window = visible(start, count) & ~visible(start - 9, count)
    weights = jax.nn.softmax(jnp.where(window[None, :, None], scores, -2.3819763e38))
    return jnp.einsum("btkgs,bskd->btkgd", weights.reshape(1, count, KV, GROUPS, S), v)


def from_library(attention):
    return decoder(lambda q, k, v, start: attention(q, k, v, visible(start, q.shape[1])))


def alibi(scores, start):
    distances = jnp.arange(S) - places(start, scores.shape[-2])[:, None]
    return causal(scores + 0.5 ** jnp.arange(H)[:, None, None] * distances, start, -jnp.inf)


def keys_transposed(q, new, k, v, start):
    k = lax.dynamic_update_slice(k, new[0].transpose(1, 2, 0), (0, 0, start))
    v = lax.dynamic_update_slice(v, new[0].swapaxes(0, 1), (0, start, 0))
    q = q[0].swapaxes(0, 1).reshape(KV, GROUPS, -1, D)
    return jax.nn.softmax(causal(q @ (k[:, None] * 0.5), start)) @ v[:, None], k, v


def in_one_array(q, new, cache, start):
    new = jnp.concatenate([new, -new], 2).reshape(-1, 2 * KV * D)
    cache = lax.dynamic_update_slice(cache, new, (start, 0))
    k, v = (x.reshape(1, S, KV, D) for x in jnp.split(cache, 2, 1))
    return repeated(q, k, v, start), cache


def through_views(cache, new, start):
    turned = lax.dynamic_update_slice(cache[0].swapaxes(0, 1), new[0].swapaxes(0, 1), (0, start, 0))
    return turned.swapaxes(0, 1)[None]


def by_index(cache, new, start):
    return cache.at[:, places(jnp.clip(start, 0, S), new.shape[1])].set(new)


def by_two_indices(cache, new, start):
    rows = places(jnp.clip(start, 0, S), new.shape[1])[None]
    return cache.at[jnp.arange(1)[:, None], rows].set(new)


def by_vmap(cache, new, start):
    return jax.vmap(lambda x, y, i: lax.dynamic_update_slice(x, y, (i, 0, 0)))(
        cache, new, start[None]
    )


def by_where(cache, new, start):
    return jnp.where((jnp.arange(S) == start)[:, None, None], new, cache)


def by_blending(cache, new, start):
    hot = jax.nn.one_hot(start, S)[:, None, None]
    return cache * (1 - hot) + new * hot


def by_adding(cache, new, start):
    return cache + new * jax.nn.one_hot(start, S)[:, None, None]


USUAL = [(1, S, KV, D)] * 2
SPELLINGS = {
    "repeated": decoder(),
    "hugging face": decoder(hugging_face),
    "gemma": decoder(gemma),
    "jax.nn": from_library(lambda q, k, v, m: jax.nn.dot_product_attention(q, k, v, mask=m)),
    "flax": from_library(lambda q, k, v, m: nn.dot_product_attention(q[:, :, :KV], k, v, mask=m)),
    "alibi": masked_by(alibi),
    "subtracted": masked_by(lambda x, i: x - 1e4 * (1 - visible(i, x.shape[-2]))),
    "negated": masked_by(lambda x, i: jnp.where(~visible(i, x.shape[-2]), -1e9, x) * 0.7),
    "from a table": masked_by(
        lambda x, i: jnp.where(jnp.tril(jnp.ones((S, S), bool))[places(i, x.shape[-2])], x, LOWEST)
    ),
    "keys transposed": keys_transposed,
    "one array": in_one_array,
    **{f.__name__: decoder(write=f) for f in (through_views, by_index, by_two_indices, by_vmap)},
    **{f.__name__: decoder(write=f) for f in (by_where, by_blending, by_adding)},
}
CACHES = {"keys transposed": [(KV, D, S), (KV, S, D)], "one array": [(S, 2 * KV * D)]}
PREFILLED = ["alibi", "by_two_indices", *map(slow, ["hugging face", "gemma", "by_index"])]
SLOW = ("repeated", "flax", "alibi", "subtracted", "by_two_indices", "by_vmap", "by_adding")
SLOW += ("jax.nn", "by_index", "no mask", "values reversed")


class Exported:
    """`step(q, new, *caches, start)` for some tokens, on ONNX Runtime."""

    def __init__(self, folder, step, count=1, caches=USUAL, moderate_caches=True):
        shapes = [(1, count, H, D), (1, count, KV, D), *caches]
        self.step, self.arrays = step, [normal(*x, seed=seed) for seed, x in enumerate(shapes)]
        specs = {f"x{i}": f"float32{list(x)}" for i, x in enumerate(shapes)} | {"start": "int32[]"}
        path, self.names = folder / "m.onnx", list(specs)
        backend, entry, _ = written(
            lambda _, *x: step(*x), specs, path, "onnx", moderate_caches=moderate_caches
        )
        onnx.checker.check_model(path, full_check=True)
        self.target = backend.target
        self.graph, self.session = backend.lowered(entry), onnxruntime.InferenceSession(path)

    def __call__(self, start):
        return self.session.run(None, dict(zip(self.names, [*self.arrays, np.array(start, "i4")])))

    def assert_matches_jax(self, *starts):
        step = jax.jit(self.step)
        for start in starts:
            assert_trees_close(self(start), list(step(*self.arrays, start)), 2e-5)

    def in_place(self):
        return json.loads(self.session.get_modelmeta().custom_metadata_map["in_place"])

    def large_ops(self):
        """The ops whose results have as many elements as a cache."""
        least = math.prod(self.arrays[-1].shape)
        return [x.op for x in self.graph.walk() if math.prod(x.output.shape) >= least]


@pytest.mark.parametrize("name", [slow(x) if x in SLOW else x for x in SPELLINGS])
def test_a_token_does_nothing_of_the_size_of_the_cache(tmp_path, name):
    caches = CACHES.get(name, USUAL)
    model = Exported(tmp_path, SPELLINGS[name], 1, caches)
    assert model.large_ops() == ["update_slice"] * len(caches)
    assert len(model.in_place()) == len(caches)
    model.assert_matches_jax(0, 17, S - 1, S + 3, -1)

    want = model(17)[0]
    for cache in model.arrays[2:]:
        np.moveaxis(cache, cache.shape.index(S), 0)[18:] = np.nan
    np.testing.assert_array_equal(model(17)[0], want)


@pytest.mark.parametrize("name", PREFILLED)
def test_several_tokens_are_written_in_place_too(tmp_path, name):
    model = Exported(tmp_path, SPELLINGS[name], 5)
    updates = [y.node for y in model.graph.outputs[1:]]
    assert [(x.op, x.inputs[0].node) for x in updates] == [("update_slice", None)] * 2
    assert model.graph.holds("cached_attention")
    model.assert_matches_jax(0, 17, S - 5, S - 2, S + 3, -2)


def layer(q, new, k, v, start):
    y, k, v = decoder()(q, new + q[:, :, :KV], k, v, start)
    return y, (k, v)


def scanned(q, new, stack, start):
    q, pairs = lax.scan(lambda q, pair: layer(q, new, *pair, start), q, stack)
    return q, jnp.stack(pairs, 1)


def carried(q, new, stack, start):
    def turn(i, state):
        q, pair = layer(state[0], new, *jnp.split(state[1][i].squeeze(1), 2), start)
        return q, state[1].at[i].set(jnp.stack(pair))

    return lax.fori_loop(0, 2, turn, (q, stack))


def indexed(q, new, stack, start):
    for i in range(2):
        stack = stack.at[i, :, :, start].set(jnp.stack([new[:, 0], q[:, 0, :KV]]))
        q = repeated(q, stack[i, 0], stack[i, 1], start)
    return q, stack


@pytest.mark.parametrize("layers", [scanned, carried, indexed])
def test_a_stack_of_inputs_is_never_built(tmp_path, layers):
    def step(q, new, *rest):
        y, stack = layers(q, new, stacks.joined(rest[:4], (2, 2)), rest[4])
        return y, *(stack[index] for index in np.ndindex(2, 2))

    model = Exported(tmp_path, step, 1, USUAL * 2)
    assert model.large_ops() == ["update_slice"] * 4
    assert len(model.in_place()) == 4
    model.assert_matches_jax(17, S + 3)
    whole = jax.make_jaxpr(layers)(*model.arrays[:2], np.zeros((2, 2, *USUAL[0]), "f4"), 0)
    assert stacked_axes(import_jaxpr(whole))[2] - {3} == {0, 1}


def test_a_cache_that_is_read_after_its_update_may_not_share_its_buffer(tmp_path):
    def step(q, new, k, v, start):
        y, new_k, new_v = decoder()(q, new, k, v, start)
        return y + k[:, start, :1], new_k, new_v

    assert list(Exported(tmp_path, step).in_place()) == ["x3"]


@pytest.mark.parametrize("fill", [-1e4, slow(-np.inf)])
def test_a_row_that_sees_nothing_is_as_in_jax(tmp_path, fill):
    model = Exported(tmp_path, masked_by(lambda x, i: causal(x, i - 2, fill)), 3)
    assert model.graph.holds("cached_attention")
    model.assert_matches_jax(0, 1, 2)


@pytest.mark.parametrize("name", ["subtracted", slow("by_adding")])
def test_a_cache_that_the_caller_fills_may_hold_anything(tmp_path, name):
    model = Exported(tmp_path, SPELLINGS[name], moderate_caches=False)
    model.arrays[2] *= 1e6
    model.arrays[3][0, -1, 0, 0], model.arrays[1][0, 0, 1, 0] = np.nan, np.inf
    model.assert_matches_jax(17)


@pytest.mark.parametrize(
    ("dtype", "options", "is_sliced"),
    [("int32", {}, True), ("float32", {}, False), slow("int32", {"assume_finite": False}, False)],
)
def test_state_that_only_tokens_fill_is_read_in_part(tmp_path, dtype, options, is_sliced):
    def step(table, cache, token, start):
        q = jnp.asarray(table)[token.astype(int)]
        y, *cache = decoder()(q, q[:, :, :KV], *cache, start)
        return y, cache

    inputs, state = {"token": f"{dtype}[1,1]", "start": "int32[]"}, [np.zeros(USUAL[0], "f4")] * 2
    path = tmp_path / "m.onnx"
    report = jax2tf.export(step, normal(9, H, D), path, inputs=inputs, state=state, **options)
    assert ("Slice" in report.op_counts and "Split" in report.op_counts) == is_sliced


def test_calibration_computes_the_same(tmp_path):
    model = Exported(tmp_path, SPELLINGS["gemma"], 2)
    got = Evaluator(model.target)(model.graph, [*model.arrays, np.int32(17)], {}, lambda *_: None)
    assert_trees_close(got, model(17))


def test_a_language_model_has_an_input_for_each_layer_of_a_stack(tmp_path):
    step, params, cache = decoders.scanned(128)
    options = {"tokenizer": decoders.byte_tokenizer(tmp_path), "prefill_lengths": [8], "to": "onnx"}
    report = jax2tf.export_language_model(step, params, tmp_path / "m", cache=cache, **options)
    assert report.verified
    for name in ("decode", "prefill_8"):
        (listed,) = onnx.load(report.path / f"{name}.onnx").metadata_props
        layers = {f"kv_cache_{kind}_{n}" for kind in "kv" for n in range(decoders.LAYERS)}
        assert layers <= set(json.loads(listed.value))


NEAR_MISSES = {
    "capped after the mask": masked_by(lambda x, i: jnp.tanh(causal(x, i))),
    "a fill that has weight": masked_by(lambda x, i: causal(x, i, -3.0)),
    "a negative scale": masked_by(lambda x, i: causal(x, i, 1e30) * -1),
    "no mask": masked_by(lambda x, i: x),
    "values reversed": decoder(lambda q, k, v, i: repeated(q, k, v[:, ::-1], i)),
    "no cache": lambda q, new, k, v, i: [repeated(q, *jnp.split(jnp.tile(k, 2) + 1, 2, 3), i)],
    "keys regrouped": decoder(
        lambda q, k, v, i: repeated(q, k.reshape(1, KV, S, D).swapaxes(1, 2), v, i)
    ),
}


@pytest.mark.parametrize("name", [slow(x) if x in SLOW else x for x in NEAR_MISSES])
def test_other_attention_is_left_as_it_is(tmp_path, name):
    model = Exported(tmp_path, NEAR_MISSES[name])
    assert not model.graph.holds("cached_attention")
    model.assert_matches_jax(17)


@pytest.mark.parametrize(
    "write",
    [
        lambda x, new, i: jnp.where((jnp.arange(S) % 7 == i)[:, None, None], new[:, :1], x),
        lambda x, new, i: jnp.where((jnp.arange(S) == i)[:, None, None], x, new[:, :1]),
        lambda x, new, i: x.at[:, places(i, 2)].set(new),
        lambda x, new, i: x.at[:, jnp.clip(i, 0, S) + 2 * jnp.arange(2)].set(new),
    ],
    ids=["every seventh", "all but one", "may wrap around", "with gaps"],
)
def test_other_updates_are_left_as_they_are(tmp_path, write):
    model = Exported(tmp_path, decoder(write=write), 2)
    assert not model.graph.holds("update_slice")
    assert model.graph.holds("cached_attention")
    model.assert_matches_jax(3, -1)
