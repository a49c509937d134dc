"""`export` to a SavedModel: what goes in, what comes out, and what is refused."""

import collections
import dataclasses
import io
import json
import logging
import pickle
import subprocess
import sys

import flax.linen as nn
import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_trees_close, each_format, normal
from PIL import Image
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

import jax2tf

PARAMS = {"w": normal(4, 3), "b": normal(3)}
X = normal(5, 4, seed=1)


def dense(params, x):
    return jnp.tanh(x @ params["w"] + params["b"])


@pytest.fixture
def export(tmp_path):
    """Exports, and returns the report and a function that runs a reloaded signature."""

    def run(fn=dense, params=PARAMS, inputs=None, **options):
        inputs = {"x": "float32[b,4]"} if inputs is None else inputs
        report = jax2tf.export(fn, params, tmp_path / "model", inputs=inputs, **options)
        loaded = tf.saved_model.load(report.path)

        def call(signature="serving_default", **feeds):
            outputs = loaded.signatures[signature](**{k: tf.constant(v) for k, v in feeds.items()})
            return {name: tensor.numpy() for name, tensor in outputs.items()}

        call.loaded = loaded
        return report, call

    return run


def test_the_report(export, tmp_path):
    steps = []
    report, call = export(examples=[{"x": X}], progress=steps.append)
    assert_trees_close(call(x=X), {"output": dense(PARAMS, X)})
    assert report.verified and report.max_error < 1e-5 and not report.warnings
    assert report.op_counts["MatMul"] == report.op_counts["Tanh"] == 1
    assert report.size_bytes == sum(p.stat().st_size for p in tmp_path.rglob("*") if p.is_file())
    assert "example 1" in report.verification and report.verification.count("with b=") == 2
    assert "serving_default(x: float32[b,4]) -> output: float32[b,3]" in str(report)
    assert json.loads(json.dumps(report.to_dict()))["path"] == str(tmp_path / "model")
    assert pickle.loads(pickle.dumps(report)) == report
    assert steps[0] == "Tracing" and steps[-1].startswith("Verifying")


@pytest.mark.any_jax
def test_the_users_own_logging_goes_on(export, caplog):
    with caplog.at_level(logging.INFO):
        export(progress=logging.getLogger("mine").info)
    assert "Writing the SavedModel" in caplog.text
    assert not [record for record in caplog.records if record.name in ("absl", "tensorflow")]


def test_every_kind_of_spec(export):
    inputs = {
        "text": "f32[?, 2]",
        "spec": tf.TensorSpec([None, 2]),
        "struct": jax.ShapeDtypeStruct((2,), jnp.int32),
        "array": np.ones(2),
        "device": jnp.ones(2, jnp.uint8),
        "tensor": tf.constant([True, False]),
        "number": 0.5,
    }
    report, call = export(lambda _, *xs: sum(xs), None, inputs)
    assert list(report.signatures["serving_default"]["inputs"].values()) == [
        *["float32[batch,2]"] * 2,
        *["int32[2]", "float32[2]", "uint8[2]", "bool[2]", "float32[]"],
    ]
    feeds = {"text": X[:, :2], "spec": X[:, 2:], "struct": np.int32([1, -2]), "array": X[0, :2]}
    feeds |= {"device": np.uint8([200, 3]), "tensor": np.array([False, True]), "number": X[0, 0]}
    assert_trees_close(call(**feeds)["output"], sum(feeds.values(), jnp.zeros(())))


def test_typed_keys_as_input_weight_and_output(export):
    def sample(params, key):
        key, other = jax.random.split(key)
        draw = jax.random.normal(other, (3,)) + jax.random.uniform(params["key"])
        return {"draw": draw, "key": key}

    params, key = {"key": jax.random.key(1)}, jax.random.key(7)
    _, call = export(sample, params, {"key": jax.random.key(0)}, examples=[{"key": key}])
    want = sample(params, key)
    want["key"] = jax.random.key_data(want["key"])
    assert_trees_close(call(key=np.asarray(jax.random.key_data(key))), want)


Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass
class Plain:
    low: jax.Array
    high: jax.Array


@flax.struct.dataclass
class Struct:
    low: jax.Array
    high: jax.Array
    label: str = flax.struct.field(pytree_node=False, default="bounds")


@pytest.mark.parametrize(
    ("pack", "names"),
    [
        (lambda a, b: (a, None, b), ["output_0", "output_2"]),
        (lambda a, b: {"z": {"Deep": [a]}, "class/id 1": b}, ["z_Deep_0", "class/id_1"]),
        (lambda a, b: collections.OrderedDict(z=a, a=b), ["z", "a"]),
        (Pair, ["low", "high"]),
        (Plain, ["low", "high"]),
        (lambda a, b: {"box": Struct(a, b)}, ["box_low", "box_high"]),
    ],
)
@pytest.mark.any_jax
def test_outputs_are_named_after_their_places(export, pack, names):
    _, call = export(lambda _, x: pack(x - 1, x + 1), None)
    want = dict(zip(names, (X - 1, X + 1)))
    assert_trees_close(call(x=X), want)
    called = sorted(float(tf.reduce_sum(y)) for y in jax.tree.leaves(call.loaded(X)))
    np.testing.assert_allclose(called, [y.sum() for y in want.values()], rtol=1e-5)


@pytest.mark.any_jax
def test_names_keep_their_case_and_unused_inputs_stay(export):
    inputs = {"pixelValues": "f32[b,4]", "X": "f32[b,4]", "z": "f32[b,4]", "name": "i32[]"}
    report, call = export(lambda _, p, big, small, __: {"Y": p + 2 * big, "y": small}, None, inputs)
    got = call(pixelValues=X, X=2 * X, z=3 * X, name=0)
    assert_trees_close(got, {"Y": 5 * X, "y": 3 * X})
    saved = SavedModel.FromString((report.path / "saved_model.pb").read_bytes())
    signature = saved.meta_graphs[0].signature_def["serving_default"]
    assert (set(signature.inputs), set(signature.outputs)) == (set(inputs), {"Y", "y"})
    assert len({tensor.name for tensor in signature.inputs.values()}) == len(inputs)


@pytest.mark.parametrize(
    "fn", [jax.jit(lambda _, x, mask: x - mask), lambda _, x, scale=1, *, mask: scale * x - mask]
)
@pytest.mark.any_jax
def test_inputs_named_after_parameters_go_to_them(export, fn):
    _, call = export(fn, None, {"mask": "f32[]", "x": "f32[]"})
    assert call(x=5.0, mask=1.0)["output"] == 4


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.int8])
@pytest.mark.any_jax
def test_a_large_narrow_weight_is_stored_as_it_is(export, dtype):
    weight = (9 * normal(2048, 2048)).astype(dtype)
    report, _ = export(lambda w, x: x @ w.astype(x.dtype), weight, {"x": "f32[b,2048]"})
    assert report.size_bytes < 1.1 * weight.nbytes


def test_no_inputs_and_constant_or_repeated_outputs(export):
    _, call = export(lambda p: {"w": p["w"], "again": p["w"], "n": 3}, PARAMS, {})
    assert_trees_close(call(), {"w": PARAMS["w"], "again": PARAMS["w"], "n": np.int32(3)})


@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.any_jax
def test_an_input_that_breaks_its_spec_fails_at_run_time(export, jit_compile):
    def fn(_, x, mask):
        return (x * mask[:, None]).reshape(x.shape[0], -1, 4)[:, :2].sum(1)

    inputs = {"x": "f32[b,4*t]", "mask": "f32[b]"}
    _, call = export(fn, None, inputs, constraints=["t >= 2"], jit_compile=jit_compile)
    x, mask = normal(3, 12), normal(3)
    assert_trees_close(call(x=x, mask=mask)["output"], fn(None, x, mask))
    for feeds, message in [
        ({"x": x, "mask": mask[:1]}, r"dimension 0 of mask .* size is\W+1"),
        ({"x": x[:, :10], "mask": mask}, r"dimension 1 of x .* size is\W+10"),
        ({"x": x[:, :4], "mask": mask}, r"t >= 2 does not hold: dimension 1 of x"),
    ]:
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            call(**feeds)


def test_bfloat16(export):
    params = jax.tree.map(
        lambda x: jnp.asarray(x, jnp.bfloat16), {"w": normal(4, 300), "b": X[0, 0]}
    )
    x = X.astype(jnp.bfloat16)
    _, call = export(dense, params, {"x": "bf16[b,4]"})
    assert_trees_close(call(x=x)["output"], dense(params, x), 0.02)  # Eight bits of precision.


def test_x64(export):
    x = X.astype(np.float64) + 1e-10
    with jax.enable_x64():
        report, call = export(inputs={"x": "f64[b,4]"})
        assert_trees_close(call(x=x)["output"], dense(PARAMS, x), 1e-13)
    assert report.max_error < 1e-13
    report, call = export(inputs={"x": "f64[b,4]"}, overwrite=True)
    assert "x is float64, and is rounded to float32" in report.warnings[0]
    assert_trees_close(call(x=x)["output"], dense(PARAMS, x))


@pytest.mark.parametrize("trainable", [False, True])
@pytest.mark.any_jax
def test_weights_are_stored_once(export, trainable):
    table, closed_over = normal(500, 256), normal(256, 500, seed=1)
    signatures = {
        "embed": jax2tf.Signature(lambda p, ids: p["table"][ids], {"ids": "i32[n]"}),
        "score": jax2tf.Signature(lambda p, h: h @ closed_over, {"h": "f32[n,256]"}),
    }
    report, call = export(
        lambda p, ids: p["table"][ids] @ closed_over,
        {"table": table},
        {"ids": "i32[b]"},
        signatures=signatures,
        trainable=trainable,
    )
    ids = np.int32([3, 499])
    in_steps = call("score", h=call("embed", ids=ids)["output"])
    for got in (in_steps, call(ids=ids)):
        assert_trees_close(got["output"], table[ids] @ closed_over, 1e-4)
    stored = sum(file.stat().st_size for file in (report.path / "variables").iterdir())
    assert stored < 1.05 * (table.nbytes + closed_over.nbytes)
    assert (report.path / "saved_model.pb").stat().st_size < table.nbytes / 2


def jpeg(seed):
    pixels = np.random.default_rng(seed).integers(0, 256, (9 + seed, 12, 3), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


@pytest.mark.any_jax
def test_jpeg_decoding_before_and_a_label_table_after(export):
    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)])
    def decode(files):
        def one(file):
            return tf.image.resize(tf.io.decode_jpeg(file, 3), (2, 2)) / 255

        return tf.map_fn(one, files, fn_output_signature=tf.float32)

    class Labels:
        def __init__(self):
            pairs = tf.lookup.KeyValueTensorInitializer([0, 1, 2], ["cat", "dog", "owl"])
            self.tables = {"english": tf.lookup.StaticHashTable(pairs, "?")}

        def __call__(self, outputs):
            best = tf.argmax(outputs["scores"], -1, tf.int32)
            return {"label": self.tables["english"].lookup(best), **outputs}

    def classify(params, image):
        return {"scores": dense(params, image.mean(-1).reshape(-1, 4))}

    files, inputs = [jpeg(0), jpeg(1), jpeg(2)], {"image": "f32[b,2,2,3]"}
    options = {"preprocess": decode, "postprocess": Labels(), "overwrite": True}
    report, call = export(classify, PARAMS, inputs, examples=[{"files": files[:2]}], **options)
    got, scores = call(files=files), classify(PARAMS, decode(files).numpy())["scores"]
    assert_trees_close(got["scores"], scores)
    assert list(got["label"]) == [[b"cat", b"dog", b"owl"][i] for i in scores.argmax(-1)]
    assert not report.warnings
    assert "serving_default(files: string[?]) -> label: string[?]" in str(report)
    assert "was not run" in export(classify, PARAMS, inputs, **options)[0].warnings[0]
    with pytest.raises(jax2tf.InputError, match="example for files does not fit"):
        export(classify, PARAMS, inputs, examples=[{"files": files[0]}], **options)


@pytest.mark.any_jax
def test_a_vocabulary_file_travels_with_the_export(export, tmp_path):
    (vocabulary := tmp_path / "words.txt").write_text("red\ngreen\nblue\n")
    line, number = tf.lookup.TextFileIndex.WHOLE_LINE, tf.lookup.TextFileIndex.LINE_NUMBER
    words = tf.lookup.TextFileInitializer(str(vocabulary), tf.string, line, tf.int64, number)
    table = tf.lookup.StaticHashTable(words, 3)
    look_up = tf.function(
        lambda words: tf.cast(table.lookup(words), tf.int32),
        input_signature=[tf.TensorSpec([None], tf.string)],
    )
    options = {"preprocess": look_up, "examples": [{"words": ["red"]}]}
    report, call = export(
        lambda p, ids: jnp.asarray(p["w"])[ids], PARAMS, {"ids": "i32[b]"}, **options
    )
    assert_trees_close(call(words=["blue", "pink"])["output"], PARAMS["w"][[2, 3]])
    assert (report.path / "assets" / "words.txt").exists()


@pytest.mark.parametrize("trainable", [False, True])
@pytest.mark.any_jax
def test_the_users_variables_are_left_alone(export, trainable):
    module = tf.Module()
    module.params = {"w": tf.Variable(normal(4, 300)), "b": tf.Variable(normal(300))}
    scale = tf.Variable(normal(300, seed=2))
    _, call = export(dense, module.params, postprocess=lambda y: y * scale, trainable=trainable)
    for variable, value in [(module.params["w"], normal(4, 300)), (scale, normal(300, seed=2))]:
        np.testing.assert_array_equal(variable, value)
    want = dense({"w": normal(4, 300), "b": normal(300)}, X) * scale.numpy()
    assert_trees_close(call(x=X)["output"], want)


@pytest.mark.any_jax
def test_a_frozen_export_refuses_to_be_differentiated(export):
    _, call = export()
    with pytest.raises(Exception, match="trainable=True"), tf.GradientTape() as tape:
        tape.watch(x := tf.constant(X))
        tape.gradient(call.loaded(x), x)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"fn": lambda x: x, "params": None}, r"calls fn\(params, x\)"),
        ({"fn": nn.Dense(3)}, "does not fit"),
        ({"fn": PARAMS, "params": dense}, "takes a function"),
        ({"fn": lambda p, x: None}, "returns no arrays"),
        ({"fn": lambda p, x: {"a_b": x, "a": {"b": x}}}, "several outputs"),
        ({"inputs": ["float32[b,4]"]}, "must map names"),
        ({"inputs": {"x": X, "X": X}}, "only in case"),
        ({"fn": lambda p, a, x: x, "inputs": {"x": X, "y": X}}, "reorder the inputs"),
        ({"params": jax.eval_shape(lambda: PARAMS)}, "without values"),
        ({"postprocess": "argmax"}, "is a function"),
        ({"examples": X}, "list of dicts"),
        ({"examples": [{"y": X}]}, r"keys \['x'\]"),
        ({"examples": [{"x": X[0]}]}, "does not fit"),
        ({"examples": [{"x": X[:, :3]}]}, "dimension 1 of x"),
        ({"examples": [{"x": X}], "constraints": ["b <= 4"]}, "does not hold"),
        ({"to": "coreml"}, "choose one of"),
        ({"jit_compile": "yes"}, "True, False or 'auto'"),
        ({"tolerance": -1}, "0 or more"),
        ({"quantize": "int8"}, "tflite takes"),
        ({"to": "tfjs", "trainable": True}, "only a SavedModel"),
        ({"signatures": {"other": dense}}, "jax2tf.Signature"),
        ({"signatures": [dense]}, "jax2tf.Signature"),
        ({"preprocess": lambda x: x}, "input_signature"),
    ],
)
@pytest.mark.any_jax
def test_bad_arguments(export, tmp_path, arguments, message):
    with pytest.raises(jax2tf.InputError, match=message):
        export(**arguments)
    assert not list(tmp_path.iterdir())


@pytest.mark.any_jax
def test_convert_and_save_model(tmp_path):
    specs = [tf.TensorSpec((1, 4)), tf.TensorSpec((5, 4))]
    jax2tf.convert_and_save_model(dense, PARAMS, tmp_path / "m", input_signatures=specs)
    loaded = tf.saved_model.load(tmp_path / "m")
    assert_trees_close(loaded(X), dense(PARAMS, X))
    served = loaded.signatures["serving_default"](inputs=X[:1])
    assert_trees_close(served, {"output_0": dense(PARAMS, X[:1])})
    assert len(loaded.variables) == 2 and not loaded.trainable_variables

    free = {"input_signatures": [tf.TensorSpec((None, 4))], "polymorphic_shapes": "(batch, ...)"}
    options = {"with_gradient": True, "enable_xla": False, "compile_model": False}
    jax2tf.convert_and_save_model(dense, PARAMS, tmp_path / "m", **free, **options)
    loaded = tf.saved_model.load(tmp_path / "m")
    with tf.GradientTape() as tape:
        y = loaded(X)
    want = jax.grad(lambda params: dense(params, X).sum())(PARAMS)
    assert_trees_close(tape.gradient(y, list(loaded.trainable_variables)), jax.tree.leaves(want))


RELOAD = """
import sys
sys.modules["jax"] = sys.modules["jaxlib"] = sys.modules["jax2tf"] = None
import numpy as np, tensorflow as tf
model = tf.saved_model.load("model")
np.save("y.npy", model.signatures["serving_default"](x=np.load("x.npy"))["output"])
"""


@pytest.mark.large_process
@pytest.mark.any_jax
@pytest.mark.slow
def test_it_reloads_in_a_process_without_jax(export, tmp_path):
    export()
    np.save(tmp_path / "x.npy", X)
    subprocess.run([sys.executable, "-c", RELOAD], cwd=tmp_path, check=True)
    assert_trees_close(np.load(tmp_path / "y.npy"), dense(PARAMS, X))


@pytest.mark.slow
def test_a_model_over_2_gb(export):
    table = np.random.default_rng(0).random((550_000, 1024), np.float32)
    report, call = export(lambda p, ids: jnp.take(p, ids, axis=0), table, {"ids": "i32[b]"})
    assert 2**31 < report.size_bytes < 1.01 * table.nbytes
    ids = np.int32([0, 549_999])
    np.testing.assert_array_equal(call(ids=ids)["output"], table[ids])


@pytest.mark.parametrize("to", each_format())
def test_a_signature_is_traced_once_and_again_only_for_jaxs_answer_at_a_real_size(to, tmp_path):
    shapes = []

    def fn(_, x):
        shapes.append(str(x.shape[0]))
        return -x

    options = {"to": to, "overwrite": True, "examples": [{"x": normal(7)}, {"x": normal(7) + 1}]}
    jax2tf.export(fn, None, tmp_path / "m", inputs={"x": "f32[7]"}, **options)
    assert shapes == ["7"]
    shapes.clear()
    jax2tf.export(fn, None, tmp_path / "m", inputs={"x": "f32[b]"}, **options)
    assert shapes[:2] == ["b", "7"] and len(shapes) == len(set(shapes))


@pytest.mark.any_jax
def test_exact_dtypes_keep_an_int64_input_of_a_saved_model(tmp_path):
    report = jax2tf.export(lambda _, x: x + 1, None, tmp_path, inputs={"x": "i64[b]"})
    assert not report.warnings
    assert tf.saved_model.load(tmp_path)(np.int64([4])).numpy().tolist() == [5]


@pytest.mark.any_jax
@pytest.mark.needs("tflite")
def test_the_suffix_and_the_dtypes_are_taken_at_their_word(tmp_path):
    def fn(_, count, pixels, ids, unasked, key):
        return pixels / 2 + ids + unasked + jax.random.uniform(key), count + 1

    inputs = {"pixels": "u8[3]", "ids": "i64[3]", "unasked": np.arange(3), "key": jax.random.key(0)}
    report = jax2tf.export(fn, None, tmp_path / "m.TFLite", inputs=inputs, state=np.uint8(0))
    assert report.to == "tflite" and report.verified and not report.warnings
    specs = report.signatures["serving_default"]["inputs"]
    assert list(specs.values()) == ["uint8[3]", "int64[3]", "int32[3]", "uint32[2]"]
    assert report.state["state"]["spec"] == "int32[]"


@pytest.mark.any_jax
def test_a_format_without_the_dtype_says_what_travels_as_what(tmp_path):
    report = jax2tf.export(lambda _, x: x / 2, None, tmp_path, inputs={"x": "u8[3]"}, to="tfjs")
    assert report.warnings == ["input x travels as int32 and not as uint8, which this format lacks"]
