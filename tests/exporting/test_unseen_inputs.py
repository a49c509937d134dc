"""A quantised export holds its budget on inputs that did not calibrate it, and says how."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import normal
from jax import lax
from jax.nn import relu
from litert_files import allocated, export, run

import jax2tf
from jax2tf import InputError, Recipe

pytestmark = [pytest.mark.needs("tflite"), pytest.mark.any_jax]
slow = pytest.mark.slow


def weight(rows, columns, seed=0):
    return normal(rows, columns, seed=seed) / np.float32(np.sqrt(rows))


MLP = {"a": weight(32, 64), "b": weight(64, 32, 1), "c": weight(32, 32, 2)}
SPEC = {"x": "f32[b,32]"}
# An income, an age, and small numbers.
UNITS = np.float32([5e4, 40, *[1] * 30])


def mlp(p, x):
    return relu(relu(x @ p["a"] + p.get("bias", 0)) @ p["b"]) @ p["c"]


def error(got, want):
    return np.sqrt(np.mean((got - np.asarray(want)) ** 2)) / np.std(want)


def precisions(report):
    return {x["name"]: x["precision"] for x in report.quantization["layers"] if x["weights"]}


def handling(report, words):
    return {x["handling"] for x in report.quantization["coverage"] if words in x["case"]}


def error_of(report, fn, params, **feeds):
    return error(run(report, **feeds)["output"], fn(params, **feeds))


@pytest.mark.parametrize("count", [1, pytest.param(2, marks=slow), 12])
def test_the_reported_error_is_that_of_new_inputs(count, tmp_path):
    """So few rows are easy to overfit."""
    params = [weight(128, 128, seed) for seed in range(2)]
    mixing = normal(128, 128) * np.geomspace(0.3, 0.003, 128, dtype=np.float32)[:, None]

    def fn(p, x):
        return jnp.tanh(x @ p[0]) @ p[1]

    examples = [{"x": normal(24 // count, 128, seed=i + 9) @ mixing} for i in range(count)]
    report = export(fn, params, tmp_path, {"x": "f32[b,128]"}, quantize="int4", examples=examples)
    actual = error_of(report, fn, params, x=normal(512, 128, seed=99) @ mixing)
    assert 0.7 < actual / report.quantization["outputs"][0]["error"] < 1.15
    assert "held out" in report.verification


def test_a_lone_example_is_not_said_to_be_held_out(tmp_path):
    report = export(mlp, MLP, tmp_path, {"x": normal(1, 32)}, quantize="int8")
    assert "also calibrated" in report.verification and "one example" in report.warnings[0]


@pytest.mark.parametrize("fill", [0, 1])
def test_an_array_that_only_gives_a_shape_is_no_example(fill, tmp_path):
    with pytest.raises(InputError, match="only gives a shape"):
        export(mlp, MLP, tmp_path, {"x": np.full((8, 32), fill, np.float32)}, quantize="int8")


@pytest.mark.parametrize("real", [False, True])
def test_zeros_do_not_calibrate(real, tmp_path):
    zeros = {"x": np.zeros((64, 32), np.float32)}
    examples = [{"x": normal(64, 32)} if real else zeros]
    report = export(mlp, MLP, tmp_path, zeros, quantize="int8", examples=examples)
    assert precisions(report)["a"] == ("int8" if real else "dynamic")
    assert any("one value throughout" in text for text in report.warnings) != real
    assert error_of(report, mlp, MLP, x=normal(64, 32, seed=1)) < 0.05


@pytest.mark.parametrize(
    ("quantize", "units", "limit"),
    [
        ("dynamic", UNITS, 0.03),
        pytest.param("int4", UNITS, 0.25, marks=slow),
        pytest.param("float16", UNITS**2, 0.002, marks=slow),
    ],
)
def test_raw_features_without_examples(quantize, units, limit, tmp_path):
    params = MLP | {"a": MLP["a"] / units[:, None]}
    report = export(mlp, params, tmp_path, SPEC, quantize=quantize)
    assert set(precisions(report).values()) == {quantize}
    assert error_of(report, mlp, params, x=normal(256, 32) * units) < limit


def test_raw_features_stay_in_int8_even_where_the_examples_leave_one_silent(tmp_path):
    params, x = MLP | {"a": MLP["a"] / UNITS[:, None]}, normal(256, 32) * UNITS
    examples = [{"x": x * np.float32([0, *[1] * 31])}]
    report = export(mlp, params, tmp_path, SPEC, quantize="int8", examples=examples)
    assert precisions(report)["a"] == "int8"
    assert error_of(report, mlp, params, x=normal(256, 32, seed=1) * UNITS) < 0.06


def test_an_offset_that_the_bias_cancels_without_examples(tmp_path):
    params = MLP | {"bias": -2000 * MLP["a"][0]}
    report = export(mlp, params, tmp_path, SPEC, quantize="dynamic")
    years = normal(256, 32) + np.float32([2000, *[0] * 31])
    assert error_of(report, mlp, params, x=years) < 0.07


def test_features_that_go_separate_ways_without_examples(tmp_path):
    units = np.repeat(np.float32([1e3, 1]), 16)
    params = {
        "a": np.kron(np.eye(2, dtype=np.float32), weight(16, 16)),
        "b": MLP["c"] / units[:, None],
    }

    def fn(p, x):
        return relu(x @ p["a"]) @ p["b"]

    report = export(fn, params, tmp_path, SPEC, quantize="dynamic")
    assert error_of(report, fn, params, x=normal(64, 32) * units) < 0.03


@pytest.mark.parametrize("by_position", [False, pytest.param(True, marks=slow)])
def test_rows_of_a_table_that_no_example_reads(by_position, tmp_path):
    table = jnp.asarray(normal(512, 32) * np.float32([*[1] * 16, *[30] * 496])[:, None])

    def fn(p, ids):
        return mlp(p, table[: ids.shape[0]] + ids[:, None] / 512 if by_position else table[ids])

    options = {
        "examples": [{"ids": np.roll(np.arange(16), i)} for i in range(4)],
        "constraints": ["t <= 512"],
    }
    report = export(fn, MLP, tmp_path, {"ids": "i32[t]"}, quantize="int8", **options)
    assert error_of(report, fn, MLP, ids=np.arange(300, dtype=np.int32)) < 0.05


@slow
def test_a_loop_of_more_turns_than_in_any_example(tmp_path):
    def fn(p, x, n):
        return lax.fori_loop(0, n, lambda i, h: h @ p["a"] + x @ p["b"], x)

    examples = [{"x": normal(4, 32, seed=i), "n": np.int32(3)} for i in range(4)]
    report = export(fn, RECURRENT, tmp_path, examples[0], quantize="dynamic", examples=examples)
    assert error_of(report, fn, RECURRENT, x=normal(4, 32), n=np.array(900, np.int32)) < 0.07


def running_total(p, x):
    return lax.scan(
        lambda h, x: (h + relu(x @ p["a"]), None), 0 * x[:, 0] @ p["a"], x.swapaxes(0, 1)
    )[0]


POOLINGS = {
    "sum": lambda p, x: relu(x @ p["a"]).sum(1),
    "cumsum": lambda p, x: jnp.cumsum(x @ p["a"], 1),
    "mean": lambda p, x: (x @ p["a"]).mean(1),
    "scan": running_total,
}


@pytest.mark.parametrize("name", ["sum", *(pytest.param(x, marks=slow) for x in [*POOLINGS][1:])])
def test_a_longer_sequence_than_any_example(name, tmp_path):
    def fn(p, x):
        return relu(POOLINGS[name](p, x) @ p["b"]) @ p["c"]

    examples = [{"x": normal(8, 8, 32, seed=i)} for i in range(8)]
    report = export(fn, MLP, tmp_path, {"x": "f32[b,t,32]"}, quantize="int8", examples=examples)
    assert precisions(report)["b"] == "dynamic" and handling(report, "t=1024") == {"probed"}
    assert error_of(report, fn, MLP, x=normal(4, 3000, 32)) < 0.06


@pytest.mark.parametrize("by_mask", [True, pytest.param(False, marks=slow)])
def test_less_padding_than_in_any_example(by_mask, tmp_path):
    def fn(p, x, kept):
        mask = kept if by_mask else jnp.arange(64) < kept[:, None]
        return relu((relu(x @ p["a"]) * mask[..., None]).sum(1) @ p["b"]) @ p["c"]

    def feeds(lengths, seed):
        kept = np.arange(64) < lengths[:, None] if by_mask else lengths
        return {"x": normal(4, 64, 32, seed=seed), "kept": kept}

    examples = [feeds(np.int32([3, 8, 5, 6]), seed) for seed in range(8)]
    report = export(fn, MLP, tmp_path, examples[0], quantize="int8", examples=examples)
    assert error_of(report, fn, MLP, **feeds(np.full(4, 64, np.int32), 9)) < 0.06


def test_an_input_that_is_zero_in_every_example(tmp_path):
    def fn(p, x, h):
        return relu(x @ p["a"] + h @ p["b"].T) @ p["b"]

    examples = [
        {"x": normal(16, 32, seed=i), "h": np.zeros((16, 32), np.float32)} for i in range(4)
    ]
    report = export(fn, MLP, tmp_path, examples[0], quantize="int8", examples=examples)
    assert error_of(report, fn, MLP, x=normal(16, 32), h=normal(16, 32, seed=7)) < 0.06


BRANCHES = {
    "cond": lambda test, first, second: lax.cond(test, first, second),
    "where": lambda test, first, second: jnp.where(test, first(), second()),
    "gate": lambda test, first, second: test * first() + (1 - test) * second(),
}


@pytest.mark.parametrize(
    ("kind", "by_mode"),
    [
        ("cond", True),
        ("where", False),
        *(
            pytest.param(*x, marks=slow)
            for x in [("cond", False), ("where", True), ("gate", False)]
        ),
    ],
)
def test_a_branch_that_no_example_takes(kind, by_mode, tmp_path):
    """A mode is probed. A branch that depends on the data is kept wide."""
    params = {"usual": weight(32, 32), "rare": weight(32, 32, 1) * 500}

    def fn(p, x, mode):
        test = mode >= 10 if by_mode else x[0, 0] > 6
        return BRANCHES[kind](test, lambda: jnp.sin(x @ p["rare"]), lambda: x @ p["usual"])

    examples = [{"x": normal(16, 32, seed=i), "mode": np.int32(0)} for i in range(3)]
    report = export(fn, params, tmp_path, examples[0], quantize="dynamic", examples=examples)
    apart = {"usual": "dynamic", "rare": "float32"}
    # Outside a cond, the two matmuls are merged into one.
    assert precisions(report) == (apart if kind == "cond" else {"rare + usual": "float32"})
    assert handling(report, "mode=11" if by_mode else "rare") == {
        "probed" if by_mode else "kept wide"
    }
    assert by_mode or "give examples that take every branch" in report.warnings[0]
    (x := normal(16, 32, seed=9))[0, 0] = 7
    assert error_of(report, fn, params, x=x, mode=np.array(11, np.int32)) < 0.01


def test_a_probed_branch_is_quantised(tmp_path):
    params = [weight(32, 32, seed) for seed in range(3)]

    def fn(p, x, task):
        return lax.switch(task, [lambda w=w: x @ w for w in p])

    examples = [{"x": normal(16, 32, seed=i), "task": np.int32(0)} for i in range(3)]
    report = export(fn, params, tmp_path, examples[0], quantize="dynamic", examples=examples)
    assert set(precisions(report).values()) == {"dynamic"}


RECURRENT = {"a": np.linalg.qr(normal(32, 32))[0] * np.float32(0.999), "b": MLP["c"]}
STEPS = {
    "slow decay": lambda p, h, x: (h := h @ p["a"] + x @ p["b"], h),
    "drift": lambda p, h, x: (relu((h := h + abs(x)) @ p["a"]) @ p["b"], h),
}


@pytest.mark.parametrize(
    ("name", "quantize", "count"),
    [
        ("drift", "int8", 32),
        pytest.param("slow decay", "int16", 32, marks=slow),
        pytest.param("slow decay", "dynamic", 0, marks=slow),
    ],
)
def test_a_long_stream(name, quantize, count, tmp_path):
    step, xs, h = STEPS[name], normal(3000, 1, 32), np.zeros((1, 32), np.float32)
    options = {"state": h, "quantize": quantize, "examples": [{"x": x} for x in xs[:count]]}
    report = export(step, RECURRENT, tmp_path, {"x": "f32[1,32]"}, **options)
    call = allocated(report).get_signature_runner("serving_default")
    got = np.stack([call(x=x)["output"] for x in xs])
    want = lax.scan(lambda h, x: step(RECURRENT, h, x)[::-1], h, xs)[1]
    assert error(got[-100:], want[-100:]) < report.tolerance
    assert handling(report, "stream") == {"probed"}


@slow
def test_a_chaotic_stream_is_not_refused(tmp_path):
    def step(w, h, x):
        return (h := jnp.tanh(h @ w + x / 10)), h

    options = {"state": np.zeros((1, 64), np.float32), "quantize": "float16"}
    report = export(step, 3 * weight(64, 64), tmp_path, {"x": "f32[1,64]"}, **options)
    assert handling(report, "stream") == {"not covered"}


@slow
@pytest.mark.needs("tfjs")
def test_tfjs_with_raw_features_and_a_long_stream(tmp_path, node):
    params = RECURRENT | {"b": RECURRENT["b"] / UNITS[:, None]}
    step, h, path = STEPS["slow decay"], np.zeros((1, 32), np.float32), tmp_path / "m"
    options = {"state": h, "explicit_state": True, "to": "tfjs", "quantize": "uint8"}
    report = jax2tf.export(step, params, path, inputs={"x": "f32[1,32]"}, **options)
    assert precisions(report)["b"] == "uint8"
    state = h
    for x in normal(1000, 1, 32) * UNITS:
        state, (_, h) = node.run(path, {"x": x, "state": state})["new_state"], step(params, h, x)
    assert error(state, h) < 0.07


LM = {name: weight(128, 128, seed) for seed, name in enumerate(["a", "head"])}


def shifted(p, x):
    h = jnp.tanh(x @ p["a"])
    return h @ p["head"] + 100 * (h[:, :1] - jnp.tanh((x * LM["a"][:, 0]).sum(1, keepdims=True)))


def test_logits_are_judged_without_their_common_shift(tmp_path):
    options = {
        "inputs": {"x": "f32[b,128]"},
        "examples": [{"x": normal(64, 128)}],
        "overwrite": True,
    }
    plain = export(shifted, LM, tmp_path, quantize="int4", **options)
    assert "name it in `logits`" in str(plain).splitlines()[1] and "`logits`" in plain.warnings[0]
    named = export(shifted, LM, tmp_path, quantize=Recipe("int4", logits=["output"]), **options)
    assert set(precisions(named).values()) == {"int4"} and not named.quantization["advice"]
    x, (output,) = normal(512, 128, seed=1), named.quantization["outputs"]
    got, want = map(jax.nn.log_softmax, (run(named, x=x)["output"], shifted(LM, x)))
    assert output["divergence"] == pytest.approx(
        float((np.exp(want) * (want - got)).sum(1).mean()), rel=0.3
    )


def test_the_divergence_of_sharp_logits_is_budgeted(tmp_path):
    def fn(p, x):
        return {"logits": 100 * x @ p["head"]}

    report = export(fn, LM, tmp_path, {"x": normal(512, 128)}, quantize="int4")
    (output,) = report.quantization["outputs"]
    assert (
        output["logits"] and output["divergence"] < 0.25 and precisions(report) != {"head": "int4"}
    )


def test_scores_over_a_vocabulary_are_found_to_be_logits(tmp_path):
    def fn(table, ids):
        return jnp.tanh(table[ids]) @ table.T, table[ids]

    report = export(
        fn, jnp.asarray(weight(300, 32)), tmp_path, {"ids": "i32[b]"}, quantize="dynamic"
    )
    assert [x["logits"] for x in report.quantization["outputs"]] == [True, False]


EXPERTS = {
    "batched": lambda w, x, chosen: jnp.einsum("etd,edf->etf", x, w),
    "routed": lambda w, x, chosen: jnp.einsum("etd,edf->etf", x, w[chosen]),
    "transposed": lambda w, x, chosen: jnp.einsum("etd,efd->fte", x, w),
    "one routed": lambda w, x, chosen: x @ w[chosen[0]],
    "in Python": lambda w, x, chosen: sum(x[e] @ w[e] for e in range(4)),
    "ragged": lambda w, x, chosen: lax.ragged_dot(x.reshape(-1, 128), w, jnp.int32([2, 2, 2, 2])),
}


@pytest.mark.parametrize(
    "name",
    [
        x if x in ("batched", "routed", "transposed", "in Python") else pytest.param(x, marks=slow)
        for x in EXPERTS
    ],
)
def test_stacked_experts_get_int4(name, tmp_path):
    w, feeds = normal(4, 128, 128) / 11, {"x": normal(4, 2, 128), "chosen": np.int32([2, 0, 3, 1])}
    report = export(EXPERTS[name], jnp.asarray(w), tmp_path, feeds, quantize="int4")
    assert 8 * report.size_bytes / w.size < 6
    assert error_of(report, EXPERTS[name], w, **feeds) < 0.2


@pytest.mark.parametrize("depth", [40, pytest.param(200, marks=slow)])
def test_the_search_finds_one_layer_among_many_in_few_trials(depth, tmp_path):
    params, steps = [weight(32, 32, seed) / depth for seed in range(depth)], []

    def fn(p, x):
        total = x + jnp.sin((x - 1) @ (p[27] * 500 * depth))
        return total + sum(jnp.tanh((x + i / depth) @ w) for i, w in enumerate(p) if i != 27)

    options = {"quantize": "dynamic", "progress": steps.append}
    report = export(fn, params, tmp_path, {"x": normal(32, 32)}, **options)
    wider = [name for name, precision in precisions(report).items() if precision != "dynamic"]
    assert "27" in wider and len(wider) <= 4
    assert 0 < sum(step.startswith(("Measuring what", "Trying")) for step in steps) <= 20
