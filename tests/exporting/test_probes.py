"""Made-up inputs find a wrong export wherever it is wrong, and never refuse a right one."""

import re
import subprocess
import sys
import tempfile
import textwrap

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import needing, normal
from jax import lax

import jax2tf
from jax2tf import InputError, VerificationError
from jax2tf.cli.main import main

pytestmark = [pytest.mark.any_jax, pytest.mark.needs("tflite")]


@pytest.fixture(autouse=True)
def _failed_inputs_go_with_the_test(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path_factory.mktemp("temp")))


@pytest.fixture
def export(tmp_path):
    def run(fn, spec="f32[8]", params=None, **options):
        inputs = spec if isinstance(spec, dict) else {"x": spec}
        options = {"to": "tflite", "overwrite": True, **options}
        return jax2tf.export(fn, params, tmp_path / "model", inputs=inputs, **options)

    return run


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def off_where(test):
    return lambda x: jnp.where(test(x), 1.03 * x, x)


def off(x):
    return 1.03 * x


KNOTS, TABLE = np.float32([10, 20, 30, 31, 40]), normal(5000, 2)
FAULTS = {
    "large": (off_where(lambda x: x > 500), lambda f, x: f(x), "f32[8]"),
    "small": (off_where(lambda x: abs(x) < 1e-5), lambda f, x: f(x), "f32[8]"),
    "tiny output": (off, lambda f, x: f(x * 1e-8), "f32[8]"),
    "beside bfloat16": (off, lambda f, x: (f(x), jnp.tanh(x.astype(jnp.bfloat16))), "f32[8]"),
    "scaled threshold": (off, lambda f, x: jnp.where(abs(x / 2 - 700) < 1, f(x), x), "f32[1]"),
    "threshold itself": (off, lambda f, x: jnp.where(x == -999, f(x), x), "f32[8]"),
    "segment": (
        off_where(lambda y: (y > 2) & (y < 3)),
        lambda f, x: f(jnp.interp(x, KNOTS, np.arange(5.0))),
        "f32[1]",
    ),
    "last row": (
        lambda i: jnp.minimum(i, 4998),
        lambda f, i: (jnp.asarray(TABLE)[i], f(i)),
        "i32[4]",
    ),
    "branch": (off, lambda f, x: lax.cond(abs(x.sum() - 900) < 9, f, jnp.negative, x), "f32[8]"),
    "size of one": (lambda x: x + (jnp.asarray(x.shape[1]) == 1), lambda f, x: f(x), "f32[b,t]"),
}


# One for each kind of probe, and for the tolerances; the others run with --slow.
QUICK_FAULTS = {"large", "beside bfloat16", "threshold itself", "last row", "size of one"}


@pytest.mark.parametrize("name", [x if x in QUICK_FAULTS else slow(x) for x in FAULTS])
def test_a_fault_is_found(name, export, faulty, tmp_path):
    exported, fn, spec = FAULTS[name]
    wrong = faulty(exported)
    with pytest.raises(VerificationError, match=r"diverges is (identity|cond)"):
        export(lambda _, x: fn(wrong, x), spec)
    assert not list(tmp_path.iterdir())


def test_a_failed_input_is_saved_and_ranges_keep_such_inputs_out(export, faulty):
    wrong = faulty(off_where(lambda x: x > 500))

    def fn(_, file):
        return wrong(file.astype(jnp.float32))

    inputs, ranges = {"file": "bf16[b]"}, {"file": (-400, 400)}
    with pytest.raises(VerificationError, match="`ranges`") as caught:
        export(fn, inputs)
    assert export(fn, inputs, ranges=ranges).verified
    saved = re.search(r"examples=\[dict\(np.load\('(.*)'\)\)\]", str(caught.value))[1]
    with pytest.raises(VerificationError, match="on example 1"):
        export(fn, inputs, ranges=ranges, examples=[dict(np.load(saved))])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ranges": {"y": (0, 1)}}, r"the inputs are \['x'\]"),
        ({"ranges": {"x": (2, 1)}}, "lowest and highest"),
        ({"ranges": {"x": 5}}, "lowest and highest"),
        ({"ranges": {"x": (300, 400)}}, "holds no uint8"),
        ({"ranges": (0, 1)}, "gives inputs"),
        ({"time_limit": 0}, "above 0"),
    ],
)
def test_bad_ranges_and_limits(export, options, message):
    with pytest.raises(InputError, match=message):
        export(lambda _, x: x, "u8[2]", **options)


def test_the_command_takes_ranges(tmp_path, capsys):
    (model := tmp_path / "narrow.py").write_text(
        "def f(x):\n    return (1 - (x - 77.7) ** 4) ** 0.5"
    )
    command = ["export", f"{model}:f", "-i", "x=f32[4]", "-o", str(tmp_path / "m.tflite")]
    assert main([*command, "--range", "x=77"]) == 2
    assert main([*command, "--range", "x=77,78", "--time-limit", "100"]) == 0
    assert "NaN" not in (said := capsys.readouterr().out) and "  verified" in said


def test_a_tolerance_for_quantising_does_not_loosen_the_float_check(export, faulty):
    wrong = faulty(off)
    with pytest.raises(VerificationError, match="before it is quantised"):
        export(
            lambda w, x: wrong(x @ w),
            "f32[2,64]",
            normal(64, 64),
            quantize="float16",
            tolerance=0.1,
        )


@pytest.mark.slow
def test_state_carries_a_coarse_type_to_the_outputs_that_read_it(export, faulty):
    wrong = faulty(off)

    def step(_, total, x):
        return {"total": total, "own": x}, wrong(x.astype(jnp.bfloat16) * 3).astype(jnp.float32)

    assert export(step, state=np.zeros(8, np.float32)).tolerance == 0.1


WIDTHS = {48: 2.0}


@pytest.mark.parametrize(
    ("is_special", "size"),
    [
        (lambda b, t: t == 1, "t=1"),
        slow(lambda b, t: (2, t) == (2, 300), "t=300"),
        slow(lambda b, t: t in {64, 65}, "t=64"),
        (lambda b, t: WIDTHS.get(t), "t=48"),
        (lambda b, t: not t % 32, "t=32"),
        slow(lambda b, t: b == t, "t=11"),
    ],
)
def test_python_that_takes_another_path_at_some_size_is_refused(export, is_special, size):
    with pytest.raises(VerificationError, match=rf"{size}\..*compares .* at .*test_probes.py"):
        export(lambda _, x: -x if is_special(*x.shape) else x, "f32[b,t]")


def test_a_path_is_seen_in_a_function_that_jax_has_traced_before(export):
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("t"), np.float32)
    fn = jax.jit(lambda x: -x if x.shape[0] == 40 else x)
    jax.eval_shape(fn, spec)
    with pytest.raises(VerificationError, match="compares t with 40"):
        export(lambda _, x: fn(x), spec)


def test_a_size_too_large_to_run_is_traced(export):
    with pytest.raises(InputError, match=r"other operations.*compares t with 1000000000"):
        export(lambda _, x: -x if x.shape[0] == 10**9 else x, "f32[t]")
    report = export(lambda _, x: x * (3 if x.shape[0] == 10**9 else 2), "f32[t]")
    assert "was not run" in report.warnings[0]


def test_python_paths_that_agree_or_are_ruled_out_pass(export):
    report = export(lambda _, x: x[:, 0] if x.shape[1] == 1 else x.sum(1), "f32[b,t]")
    assert "t=1" in report.verification and not report.warnings
    assert export(
        lambda _, x: -x if x.shape[1] == 1 else x, "f32[b,t]", constraints=["t >= 2"]
    ).verified


def test_python_that_raises_or_reads_the_state_at_some_size_is_refused(export):
    def picky(_, x):
        assert x.shape[1] != 20
        return x

    with pytest.raises(InputError, match=r"t=20.*AssertionError.*constraint"):
        export(picky, "f32[1,t]")

    def decode(_, cache, x):
        return x + cache if x.shape[1] == 1 else x, cache + x.sum()

    with pytest.raises(VerificationError, match=r"t=1.*The 2 calls"):
        export(decode, "f32[1,t]", state=np.float32(0))


def test_the_report_names_the_branches_that_no_input_reached(export):
    def fn(_, x):
        def step(total, row):
            total = lax.cond(row > 5000, jnp.negative, jnp.abs, total + row)
            return lax.cond(jnp.cos(row) > 2, jnp.negative, jnp.abs, total), None

        return lax.scan(step, 0.0, x)[0]

    report, line = export(fn), fn.__code__.co_firstlineno + 3
    assert report.gaps == [
        f"no input reached the True branch of the conditional at {__file__}:{line}"
    ]
    assert report.gaps[0] in str(report) and report.verified


def test_what_is_left_where_terms_cancel_is_verified(export):
    def fn(w, x):
        return jax.nn.softmax(x @ w).sum(-1) - 1, (x - x.mean()).sum(), x @ w / 3 - x @ (w / 3)

    report = export(fn, "f32[4,100]", normal(100, 100), examples=[{"x": normal(4, 100) + 50}])
    assert report.verified and not report.warnings and "random inputs" in report.verification


def test_an_input_on_which_jax_is_unstable_neither_refuses_nor_verifies(export, faulty):
    honest = faulty(lambda x: x * (1 + 2.0**-22))

    def chaos(_, x):
        return lax.fori_loop(0, 99, lambda i, x: 3.9 * honest(x) * (1 - x), x)

    report = export(chaos, ranges={"x": (0.1, 0.9)})
    assert not report.verified and "unstable" in report.gaps[0]
    with pytest.raises(VerificationError, match="on example 1"):
        export(chaos, examples=[{"x": np.linspace(0.1, 0.9, 8)}])


@pytest.mark.slow
def test_a_pad_token_excuses_only_what_it_makes_unstable(export, faulty):
    honest, wrong = faulty(lambda x: x * (1 + 2.0**-22)), faulty(off)

    def step(table, total, tokens, after=lambda x: x):
        angles = honest(jnp.where(tokens != 0, jnp.arange(16), 2**30)[:, None] * table[1])
        total += jnp.sin(angles).sum(0)
        return jnp.concatenate([total, after(table[tokens]).ravel()]), total

    options = {"spec": "i32[16]", "params": jnp.asarray(normal(500, 4)), "state": jnp.zeros(4)}
    report = export(lambda p, s, x: step(p, s, x), **options)
    assert report.verified and "random inputs" in report.gaps[0]
    assert "random inputs" not in report.verification
    with pytest.raises(VerificationError, match="on random inputs"):
        export(lambda p, s, x: step(p, s, x, wrong), **options)


@pytest.mark.slow
def test_the_sign_of_a_nan_inside_refuses_nothing(export):
    def fn(_, seed, x, p):  # For a negative probability, JAX draws by the sign of its logarithm.
        return jax.random.choice(jax.random.key(seed), x, (4,), replace=False, p=p / p.sum())

    assert export(fn, {"seed": "i32[]", "x": "f32[6]", "p": "f32[6]"}).verified


def test_inputs_that_fail_a_check_or_never_end_are_passed_over(export, caplog):
    def collatz(_, n):
        n = eqx.error_if(n, n > 1000, "too large")
        step = lambda s: (jnp.where(s[0] % 2, 3 * s[0] + 1, s[0] // 2), s[1] + 1)  # noqa: E731
        return jax.vmap(lambda n: lax.while_loop(lambda s: s[0] != 1, step, (n, 0))[1])(n)

    assert export(collatz, "i32[20]").verified and not caplog.records
    with pytest.raises(InputError, match="has not ended in JAX"):
        export(lambda _, x: lax.while_loop(lambda x: jnp.cos(x) < 2, jnp.sin, x), "f32[]")


def endless(x):
    return lax.while_loop(lambda x: jnp.cos(x[0]) < 2, jnp.sin, x)


@pytest.mark.parametrize("to", [*map(needing, ["savedmodel", "tfjs", "tflite"])])
def test_an_export_that_hangs_ends_in_an_error(to, export, faulty, tmp_path):
    hanging = faulty(endless)
    with pytest.raises(
        jax2tf.ExportError, match=r"no answer for serving_default in 1 s.*time_limit="
    ):
        export(lambda _, x: hanging(x), to=to, time_limit=1)
    assert not list(tmp_path.iterdir())


def in_own_process(code, tmp_path):
    script = textwrap.dedent(code)
    subprocess.run([sys.executable, "-c", script, tmp_path / "m"], check=True, timeout=200)


@pytest.mark.slow
def test_the_process_exits_though_xla_never_returns(tmp_path):
    code = """
        import sys, jax, jax.numpy as jnp, numpy as np, pytest, tensorflow as tf, jax2tf
        forever = lambda x: tf.while_loop(lambda x: tf.cos(x[0]) < 2, lambda x: [tf.cos(x)], [x])[0]
        jax2tf.rule("sin")(lambda ctx, x, **params: forever(x))
        with pytest.raises(jax2tf.ExportError, match="no answer"):
            jax2tf.export(
                lambda _, s, x: (jnp.sin(x + s), s + 1), None, sys.argv[1], inputs={"x": "f32[2]"},
                state=np.float32(0), jit_compile=True, time_limit=3,
            )
    """
    in_own_process(code, tmp_path)


@pytest.mark.slow
def test_state_and_inputs_keep_their_sharding(tmp_path):
    code = """
        import sys, jax, jax.numpy as jnp, jax2tf
        from jax import P
        jax.config.update("jax_num_cpu_devices", 2)

        def step(_, cache, x):
            write = lambda: jax.lax.dynamic_update_slice(cache, x, (0, 0))
            cache = jax.lax.cond(x.sum() > 0, write, lambda: cache)
            return cache.sum(0), jax.lax.dynamic_update_slice(cache, like_cache(x), (1, 0))

        like_cache = lambda x: jax.sharding.reshard(x, P(None, "tp"))
        with jax.set_mesh(jax.make_mesh((2,), ("tp",), (jax.sharding.AxisType.Explicit,))):
            cache, x = like_cache(jnp.zeros((3, 8))), like_cache(jnp.ones((1, 8)))
            options = {"inputs": {"x": x}, "state": cache, "to": "tflite"}
            report = jax2tf.export(step, None, sys.argv[1], **options)
        assert report.verified
    """
    in_own_process(code, tmp_path)
