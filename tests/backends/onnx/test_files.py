"""The files of an ONNX export: their names and types, their weights, and what replaces them."""

import subprocess
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_trees_close, normal, written
from runtimes import run_onnx

import jax2tf
from jax2tf.backends.common import remote
from jax2tf.cli.main import main

onnx = pytest.importorskip("onnx")
pytestmark = [pytest.mark.needs("onnx"), pytest.mark.any_jax]

WEIGHT, X = normal(64, 64), normal(3, 64)


def layer(w, x):
    return jnp.tanh(x @ w)


def export(path, **options):
    return jax2tf.export(layer, WEIGHT, path, inputs={"x": "f32[b,64]"}, **options)


def export_two_signatures(path, **options):
    inputs = {"x": "f32[b,64]"}
    signatures = {
        "add": jax2tf.Signature(lambda w, total, x: (total, total + layer(w, x).sum(0)), inputs),
        "read": jax2tf.Signature(lambda w, total, x: (layer(w, x) + total, total), inputs),
    }
    state = np.zeros(64, np.float32)
    return jax2tf.export(None, WEIGHT, path, signatures=signatures, state=state, **options)


def names(folder):
    return sorted(file.name for file in folder.iterdir())


def types(values):
    def described(tensor):
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name
        return dtype, [dim.dim_param or dim.dim_value for dim in tensor.shape.dim]

    return {value.name: described(value.type.tensor_type) for value in values}


@pytest.fixture
def weights_do_not_fit(monkeypatch):
    monkeypatch.setattr("jax2tf.backends.onnx.writer.LARGEST_EMBEDDED", WEIGHT.nbytes - 1)


def test_names_and_dtypes_are_the_users(tmp_path):
    class Encoder(nn.Module):
        @nn.compact
        def __call__(self, pixels, ids):
            return {"z": nn.Dense(40, name="head")(pixels / 255), "same": ids, "also": ids}

    feeds = {"pixels": np.uint8(np.arange(24).reshape(2, 3, 4)), "ids": np.int64([4, 5, 6, 7])}
    params = Encoder().init(jax.random.key(0), **feeds)
    inputs = {"pixels": "uint8[batch,t,4]", "ids": "int64[2*batch]"}
    report = jax2tf.export(Encoder().apply, params, tmp_path / "m.onnx", inputs=inputs)
    assert (report.to, report.verified, names(tmp_path)) == ("onnx", True, ["m.onnx"])
    model = onnx.load(report.path)
    assert [(x.domain, x.version) for x in model.opset_import] == [("", 23)]
    assert types(model.graph.input) == {
        "pixels": ("uint8", ["batch", "t", 4]),
        "ids": ("int64", ["2*batch"]),
    }
    assert [*types(model.graph.output).items()] == [
        ("z", ("float32", ["batch", "t", 40])),
        *((name, ("int32", ["2*batch"])) for name in ("same", "also")),
    ]
    assert any(node.name.startswith("Encoder/head/") for node in model.graph.node)
    assert "params/head/kernel" in [x.name for x in model.graph.initializer]
    assert_trees_close(run_onnx(report.path, feeds), jax.jit(Encoder().apply)(params, **feeds))


def test_an_output_with_an_inputs_name_and_bfloat16(tmp_path):
    def fn(_, h):
        return {"h": -h}

    report = jax2tf.export(fn, None, tmp_path / "m.onnx", inputs={"h": "bf16[2]"})
    assert report.signatures["serving_default"]["outputs"] == {"new_h": "float32[2]"}
    assert all(text in str(report.warnings) for text in ("named new_h", "h travels as float32"))
    assert run_onnx(report.path, {"h": np.float32([1.001, 2])})["new_h"].tolist() == [-1, -2]


def test_a_weight_is_stored_once_and_in_its_own_dtype(tmp_path):
    def fn(w, x):
        return jax.lax.fori_loop(0, 3, lambda _, y: layer(w, y), layer(w, x))

    half = jnp.bfloat16(normal(256, 256) / 16)
    written(fn, {"x": "f32[b,256]"}, path := tmp_path / "m.onnx", "onnx", params=half)
    assert path.stat().st_size < 1.1 * half.nbytes
    assert_trees_close(run_onnx(path, {"x": normal(2, 256)})["output"], fn(half, normal(2, 256)))


@pytest.mark.parametrize("in_a_store", [False, True])
def test_large_weights_come_and_go_beside_the_model(
    tmp_path, weights_do_not_fit, monkeypatch, in_a_store
):
    folder = remote.location(f"memory://{tmp_path.name}") if in_a_store else tmp_path
    assert export(str(folder / "m.onnx")).verified
    assert names(folder) == ["m.onnx", "m.onnx.data"]
    assert (folder / "m.onnx.data").read_bytes() == WEIGHT.tobytes()
    monkeypatch.undo()
    export(str(folder / "m.onnx"), overwrite=True)
    assert names(folder) == ["m.onnx"]


@pytest.mark.slow
@pytest.mark.large_process
def test_weights_past_two_gigabytes(tmp_path):
    tables = [np.full((2**18 + 1, 2**10), n, np.float32) for n in (1, 2)]
    fn, inputs = (lambda tables, ids: tables[0][ids] + tables[1][ids]), {"ids": "int32[b]"}
    written(fn, inputs, path := tmp_path / "m.onnx", "onnx", params=tables)
    assert names(tmp_path) == ["m.onnx", "m.onnx.data"]
    assert (run_onnx(path, {"ids": np.int32([0, 2**18])})["output"] == 3).all()


def test_signatures_share_their_weights_and_pass_their_state(tmp_path):
    report = export_two_signatures(path := tmp_path / "m", to="onnx")
    assert report.verified and names(path) == ["add.onnx", "read.onnx", "weights.data"]
    assert report.size_bytes < 1.5 * WEIGHT.nbytes
    state = run_onnx(path, {"x": X, "state": np.zeros(64, np.float32)}, "add")["new_state"]
    got = run_onnx(path, {"x": X, "state": state}, "read")["output"]
    assert_trees_close(got, layer(WEIGHT, X) + layer(WEIGHT, X).sum(0), 1e-4)

    (path / "mine.onnx").write_bytes((path / "add.onnx").read_bytes())
    with pytest.raises(jax2tf.InputError, match=r"other than an export: mine\.onnx"):
        export(path, to="onnx", overwrite=True)
    (path / "mine.onnx").unlink()
    export(path, to="onnx", overwrite=True)
    assert names(path) == ["serving_default.onnx", "weights.data"]


def test_a_folder_goes_to_a_store(tmp_path):
    for overwrite in (False, True):
        export(address := f"memory://{tmp_path.name}/m", to="onnx", overwrite=overwrite)
    assert names(remote.location(address)) == ["serving_default.onnx", "weights.data"]


def test_only_our_own_files_are_overwritten(tmp_path):
    written(layer, {"x": X}, path := tmp_path / "m.onnx", "onnx", params=WEIGHT)
    (tmp_path / "m.onnx.data").write_text("mine")
    with pytest.raises(jax2tf.InputError, match="overwrite=True"):
        export(path)
    export(path, overwrite=True)
    assert (tmp_path / "m.onnx.data").read_text() == "mine"
    (model := onnx.load(path)).producer_name = "pytorch"
    onnx.save(model, path)
    with pytest.raises(jax2tf.InputError, match="left alone even with overwrite"):
        export(path, overwrite=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"opset": 9}, "opset is 13, .* or 28, not 9"),
        ({"opset": "17"}, "not '17'"),
        ({"jit_compile": True}, "only a SavedModel can have `jit_compile`"),
        ({"quantize": "int16"}, "cannot quantize"),
        ({"signatures": {"more": jax2tf.Signature(layer, {"x": X})}}, "export to a folder"),
    ],
)
def test_bad_options_are_refused_before_any_step(tmp_path, options, message):
    with pytest.raises(jax2tf.InputError, match=message):
        export(tmp_path / "m.onnx", progress=pytest.fail, **options)
    assert not names(tmp_path)


def test_an_opset_that_is_too_old_names_the_op_and_its_line(tmp_path):
    def fn(_, ids):
        return jnp.zeros(4).at[ids].add(1)

    message = rf"scatter-add at {__file__}:{fn.__code__.co_firstlineno + 1}: .*set opset=16"
    with pytest.raises(jax2tf.UnsupportedError, match=message):
        jax2tf.export(fn, None, tmp_path / "m.onnx", inputs={"ids": "int32[n]"}, opset=13)


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("jax2tf.backends.common.format.is_installed", "onnx_ir".__ne__)
    with pytest.raises(jax2tf.MissingDependencyError, match="the `onnx` extra"):
        export(tmp_path / "m.onnx", progress=pytest.fail)


def test_the_command_takes_the_opset(tmp_path, monkeypatch):
    (tmp_path / "halving.py").write_text("def halve(x):\n    return x / 2\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    assert main("export halving.py:halve -i x=f32[2] -q --opset 17 -o m.onnx".split()) == 0  # noqa: SIM905
    assert onnx.load("m.onnx").opset_import[0].version == 17


def test_no_tensorflow_is_imported(tmp_path):
    code = (
        "import sys, jax2tf\n"
        "assert jax2tf.export(lambda _, x: -x, None, 'm.onnx', inputs={'x': 'f32[3]'}).verified\n"
        "assert not {'tensorflow', 'ai_edge_litert'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
