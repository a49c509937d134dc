"""Exports to TFLite Micro: state, checks, memory, and what is refused."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import normal

import jax2tf
from jax2tf.backends.micro.runtime import MicroRuntime

pytestmark = [pytest.mark.needs("micro"), pytest.mark.any_jax]

PARAMS = {"hidden": normal(16, 96) / 4, "head": normal(96, 4) / 10}


def policy(p, obs):
    return jnp.tanh(jax.nn.relu(obs @ p["hidden"]) @ p["head"])


def export(path, **options):
    options = {"inputs": {"obs": "float32[1,16]"}} | options
    return jax2tf.export(policy, PARAMS, path, to="micro", **options)


def test_the_arena_is_the_smallest_that_allocates(tmp_path):
    from tflite_micro import runtime

    report = export(tmp_path / "out", max_ram="16KiB", max_flash=20_000)
    file = tmp_path / "out/model.tflite"
    measured = int((tmp_path / "out/model.h").read_text().split("ArenaSize = ")[1].split(";")[0])
    model = runtime.Interpreter.from_file(str(file), arena_size=measured)
    model.set_input(obs := normal(1, 16), 0)
    model.invoke()
    np.testing.assert_allclose(model.get_output(0), policy(PARAMS, obs), atol=1e-6)
    with pytest.raises(RuntimeError, match="allocate"):
        runtime.Interpreter.from_file(str(file), arena_size=measured - 16)
    assert measured < report.memory["ram"]["bytes"] < 1.1 * measured + 1040
    assert report.memory["flash"]["bytes"] == file.stat().st_size
    assert "flash: " in str(report) and "RAM: " in str(report)

    (tmp_path / "out/main.cc").touch()
    with pytest.raises(jax2tf.InputError, match=r"main\.cc"):
        export(tmp_path / "out", overwrite=True)


def test_a_cap_names_the_largest_parts_and_leaves_nothing(tmp_path):
    with pytest.raises(jax2tf.ExportError) as caught:
        export(tmp_path / "out", max_flash="6kB", max_ram=1000)
    flash, ram = str(caught.value).split("bytes of RAM")
    assert "6,144  hidden, float32[96,16]" in flash.splitlines()[1]
    assert f"384  the result of FULLY_CONNECTED at {__file__}" in ram
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"inputs": {"obs": "float32[b,16]"}}, jax2tf.UnsupportedError, r"obs.*fixed size"),
        ({"inputs": {"obs": "float32[0,16]"}}, jax2tf.UnsupportedError, "empty array at obs"),
        ({"quantize": "dynamic"}, jax2tf.InputError, "micro takes int8 or int16"),
        ({"max_ram": "64 litres"}, jax2tf.InputError, "max_ram"),
        ({"max_flash": -1}, jax2tf.InputError, "max_flash"),
        (
            {"signatures": {"other": jax2tf.Signature(policy, {"obs": "float32[2,16]"})}},
            jax2tf.InputError,
            "more than one signature",
        ),
    ],
)
def test_refusals_come_before_any_slow_step(tmp_path, options, error, message):
    steps = []
    with pytest.raises(error, match=message):
        export(tmp_path / "out", progress=steps.append, **options)
    assert set(steps) <= {"Tracing"} and not list(tmp_path.iterdir())


def test_reset_restores_state_that_is_not_zero_and_a_failed_check_keeps_it(tmp_path):
    def step(_, total, x):
        x = eqx.error_if(x, (x > 1e30).any(), "too large")
        return total + x, total + x

    start, one = np.float32([5, -2]), {"x": np.ones(2, np.float32)}
    options = {"inputs": {"x": "float32[2]"}, "state": start, "ranges": {"x": (-9, 9)}}
    jax2tf.export(step, None, tmp_path / "out", to="micro", **options)

    from tflite_micro import runtime

    model = runtime.Interpreter.from_file(str(tmp_path / "out/model.tflite"), arena_size=2**16)

    def call(x):
        model.set_input(x, 0)
        model.invoke()
        return model.get_output(0).tolist()

    assert call(one["x"]) == [6, -1]
    with pytest.raises(RuntimeError):
        call(np.float32([2e30, 0]))
    assert call(one["x"]) == [7, 0]
    model.reset()
    assert call(one["x"]) == [6, -1]


def test_a_cameras_bytes_reach_integer_layers_without_floats(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (16, 1, 16), np.uint8)
    report = jax2tf.export(
        lambda w, image: (image / 255 - 0.5) @ w,
        PARAMS["hidden"],
        tmp_path / "out",
        to="micro",
        inputs={"image": "uint8[1,16]"},
        examples=[{"image": x} for x in images],
        quantize=jax2tf.Recipe("int8", integer_io=True),
    )
    assert report.verified and report.limits == {"integer-only hardware": []}


def test_a_crash_is_an_error(tmp_path):
    (tmp_path / "model.tflite").write_bytes(bytes(64))
    with MicroRuntime() as micro, pytest.raises(jax2tf.ExportError, match="TFLite Micro"):
        micro.run(tmp_path, {})
