"""The main job on models that we did not write: export with the command, reload without JAX."""

import json
import runpy
import subprocess
import sys

import numpy as np
import pytest
from places import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.large_process]

FACTORIES = ROOT / "examples" / "pretrained.py"
RELOAD = """
import json, sys
sys.modules["jax"] = sys.modules["jaxlib"] = sys.modules["jax2tf"] = None
import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

model = tf.saved_model.load("model")
for number in range(int(sys.argv[1])):
    outputs = model.signatures["serving_default"](**np.load(f"inputs{number}.npz"))
    np.savez(f"outputs{number}.npz", **outputs)
with open("model/saved_model.pb", "rb") as file:
    graph = SavedModel.FromString(file.read()).meta_graphs[0].graph_def
nodes = [*graph.node, *(node for f in graph.library.function for node in f.node_def)]
print(json.dumps(sorted({node.op for node in nodes})))
"""


def python(folder, *arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def export_and_run(folder, name, options, batches):
    """Returns the reloaded model's outputs for each batch, and the ops in its graph."""
    for number, batch in enumerate(batches):
        np.savez(folder / f"inputs{number}.npz", **batch)
    export = ["export", f"{FACTORIES}:{name}", *options, "--example", "inputs0.npz", "-o", "model"]
    python(folder, "-m", "jax2tf", *export, "--json")
    ops = set(python(folder, "-c", RELOAD, str(len(batches))))
    assert not [op for op in ops if op.startswith("Xla")]
    return [dict(np.load(folder / f"outputs{n}.npz")) for n in range(len(batches))], ops


def photograph(name):
    from PIL import Image
    from sklearn.datasets import load_sample_image

    image = Image.fromarray(load_sample_image(name)).resize((224, 224))
    pixels = (np.asarray(image) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return pixels.transpose(2, 0, 1).astype(np.float32)


def test_resnet50_sees_a_daisy(tmp_path):
    images = np.stack([photograph("flower.jpg"), photograph("china.jpg")])
    options = ["--input", "pixel_values=float32[b,3,224,224]"]
    batches = [{"pixel_values": images[:1]}, {"pixel_values": images}]
    (one, two), ops = export_and_run(tmp_path, "resnet50", options, batches)

    model = runpy.run_path(str(FACTORIES))["resnet50"]()
    expected = model(images).logits
    # Logits reach about 10, and fifty layers sum in another order.
    np.testing.assert_allclose(one["logits"], expected[:1], atol=1e-3)
    np.testing.assert_allclose(two["logits"], expected, atol=1e-3)
    assert model.config.id2label[int(one["logits"].argmax())] == "daisy"
    assert {"Conv2D", "MatMul", "BiasAdd"} <= ops


def test_minilm_embeds_sentences_of_any_length(tmp_path):
    from transformers import AutoTokenizer

    factories = runpy.run_path(str(FACTORIES))
    tokenizer = AutoTokenizer.from_pretrained(factories["MINILM"])
    sentences = [
        "A man is playing a guitar on stage.",
        "A musician performs for the crowd.",
        "Interest rates rose again in the third quarter, the central bank said on Monday.",
    ]
    batches = [
        dict(tokenizer(texts, padding=True, return_tensors="np", return_token_type_ids=False))
        for texts in (sentences, ["Hello."])
    ]
    batches = [{name: ids.astype(np.int32) for name, ids in batch.items()} for batch in batches]
    options = ["-i", "input_ids=int32[b,t]", "-i", "attention_mask=int32[b,t]"]
    outputs, ops = export_and_run(tmp_path, "minilm", [*options, "--constraint", "t<=512"], batches)

    embed, params = factories["minilm"]()
    for batch, output in zip(batches, outputs):
        expected = embed(params, **batch)["embedding"]
        np.testing.assert_allclose(output["embedding"], expected, atol=1e-5)
    guitar, musician, rates = outputs[0]["embedding"]
    assert guitar @ musician > guitar @ rates + 0.2
    assert {"MatMul", "BiasAdd", "Softmax"} <= ops
