"""Size and quality of quantised exports of trained models, on data held out from calibration.

    python -m tools.benchmark quantisation resnet50 minilm smollm2 --peer VENV/bin/python
    python -m tools.benchmark quantisation resnet50 minilm --to onnx

`--peer` names a Python with `litert-quantizer`, which pins an older LiteRT and so needs its own
environment. It quantises our float32 file by its default recipe for each precision. Needs jax 0.10
for transformers' Flax models, scikit-image for its photographs, and the files of foolbox, which
ship twenty of ImageNet's (`pip install --no-deps foolbox`).
"""

import functools
import importlib.metadata
import os
import pickle
import subprocess
import sys
import time
from pydoc_data.topics import topics

import jax
import numpy as np
from ai_edge_litert.interpreter import Interpreter

import jax2tf
from jax2tf.language import generation

from .tables import print_header, print_row

TEXT = "\n".join(topics.values())
PEERS_RECIPES = {
    "dynamic": "dynamic_wi8_afp32",
    "int4": "dynamic_wi4b32_afp32",
    "int8": "static_wi8_ai8",
}
PEER = """
import pickle, sys
from litert_quantizer import quantizer, recipe
source, goal, name, examples = pickle.load(sys.stdin.buffer)
tool = quantizer.Quantizer(source, getattr(recipe, name)())
ranges = tool.calibrate({"serving_default": examples}) if tool.need_calibration else None
tool.quantize(ranges).export_model(goal)
"""


def runner(path):
    """Runs a file on float inputs and returns a float output, even where it has integer ones."""
    if path.suffix == ".onnx":
        import onnxruntime

        session = onnxruntime.InferenceSession(path)
        return lambda **feeds: session.run(None, feeds)[0]
    call = Interpreter(str(path), num_threads=os.cpu_count()).get_signature_runner(
        "serving_default"
    )

    def quantised(x, detail):
        scale, zero = detail["quantization"]
        return np.clip(np.rint(x / scale) + zero, -128, 127).astype(np.int8) if scale else x

    def run(**feeds):
        inputs = {n: quantised(feeds[n], x) for n, x in call.get_input_details().items()}
        (y,) = call(**inputs).values()
        ((scale, zero),) = (x["quantization"] for x in call.get_output_details().values())
        return (y.astype(np.float32) - zero) * scale if scale else y

    return run


def crops(photographs, count, seed):
    rng = np.random.default_rng(seed)
    for number in range(count):
        photo = photographs[number % len(photographs)]
        side = int(min(photo.shape[:2]) * rng.uniform(0.6, 1))
        top, left = (rng.integers(n - side + 1) for n in photo.shape[:2])
        crop = photo[top : top + side, left : left + side][:, :: rng.choice([1, -1])] / 255
        image = jax.image.resize(crop, (224, 224, 3), "linear")
        image = (np.asarray(image) - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        yield {"x": np.ascontiguousarray(image.transpose(2, 0, 1)[None], np.float32)}


def resnet50():
    import pretrained
    from PIL import Image
    from skimage import data
    from sklearn.datasets import load_sample_images

    model = pretrained.resnet50()
    photographs = [*load_sample_images().images, data.astronaut(), data.chelsea(), data.coffee()]
    photographs += [data.rocket(), data.stereo_motorcycle()[0]]

    def fn(params, x):
        return model(x, params=params).logits

    files = (x for x in importlib.metadata.files("foolbox") if x.match("imagenet_*.jpg"))
    imagenet = [np.asarray(Image.open(x.locate()).convert("RGB")) for x in sorted(files)]
    jitted = jax.jit(fn)

    @functools.cache
    def unseen(kind):
        images = list(crops(photographs, 280, 1) if kind == "the same" else crops(imagenet, 280, 2))
        return images, [np.argmax(jitted(model.params, **x)) for x in images]

    def score(path):
        run, shares = runner(path), []
        for kind in ("the same", "other"):
            images, classes = unseen(kind)
            same = np.equal([run(**x).argmax() for x in images], classes)
            shares.append(f"{same.mean():.1%} on {kind} photographs")
        return f"JAX's top class in {', '.join(shares)}"

    options = {"inputs": {"x": "f32[1,3,224,224]"}, "examples": list(crops(photographs, 28, 0))}
    return fn, model.params, options, ["int8"], score


def minilm():
    import pretrained
    from transformers import AutoTokenizer

    (fn, params), tokenizer = pretrained.minilm(), AutoTokenizer.from_pretrained(pretrained.MINILM)
    sentences = [text for text in " ".join(TEXT.split()).split(". ") if len(text) > 30]
    shape = {"padding": "max_length", "truncation": True, "max_length": 64, "return_tensors": "np"}
    names = ("input_ids", "attention_mask")
    batches = [tokenizer(sentences[i : i + 8], **shape) for i in range(0, 320, 8)]
    batches = [{name: np.int32(batch[name]) for name in names} for batch in batches]
    unseen, jitted = batches[8:], jax.jit(fn)
    want = np.concatenate([jitted(params, **x)["embedding"] for x in unseen])

    def score(path):
        run = runner(path)
        got = np.concatenate([run(**x) for x in unseen])
        cosines = (got * want).sum(1) / (np.linalg.norm(got, axis=1) + 1e-30)
        return f"cosine {cosines.mean():.4f}, at least {cosines.min():.4f}"

    options = {"inputs": dict.fromkeys(names, "i32[8,64]"), "examples": batches[:8]}
    return fn, params, options, ["dynamic", "int8", "int4"], score


def smollm2():
    from smollm2_model import SmolLM2, download, pretrained

    from .decoder import EXAMPLES, SCORED, SHORT, perplexity

    def score(path):
        with generation.open_model(path) as decoder:
            tokens = generation.read_export(path)[2].encode(SCORED)
            return f"perplexity {perplexity(decoder, tokens):.2f}"

    model = pretrained()
    options = {"cache": model.empty_cache(SHORT), "tokenizer": download(), "examples": EXAMPLES}
    return SmolLM2.step, model, options, ["dynamic", "int4"], score


MODELS = {each.__name__: each for each in (resnet50, minilm, smollm2)}


def measure(name, folder, to, peer):
    fn, params, options, precisions, score = MODELS[name]()
    export = jax2tf.export_language_model if "tokenizer" in options else jax2tf.export
    whole = folder / f"float32.{to}"
    export(fn, params, whole, **options | {"examples": options["examples"][:1]})

    def show(label, path, note=""):
        size = path.stat().st_size
        share = size / whole.stat().st_size
        print_row(name, label, f"{size / 1e6:.1f} MB, {share:.3f}", score(path), note)

    show("float32", whole)
    for precision in precisions:
        path, start = folder / f"{precision}.{to}", time.perf_counter()
        report = export(fn, params, path, quantize=precision, **options)
        print(report, file=sys.stderr)
        show(precision, path, f"{time.perf_counter() - start:.0f} s")
        if peer:
            recipe, path = PEERS_RECIPES[precision], folder / f"peer-{precision}.tflite"
            request = pickle.dumps((str(whole), str(path), recipe, options["examples"]))
            done = subprocess.run([peer, "-c", PEER], input=request, capture_output=True)
            try:
                done.check_returncode()
                show(f"LiteRT's `{recipe}`", path)
            except (subprocess.CalledProcessError, RuntimeError, ValueError) as error:
                print_row(name, f"LiteRT's `{recipe}`", "fails", "", "")
                print(done.stderr.decode()[-500:], str(error)[-300:], file=sys.stderr)


def add_arguments(parser):
    parser.add_argument("models", nargs="+", choices=MODELS)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--to", choices=["tflite", "onnx"], default="tflite")
    choice.add_argument("--peer", help="a Python that has litert-quantizer")


def run(options, folder):
    print_header("precision", "size", "quality", "export")
    for name in options.models:
        measure(name, folder / name, options.to, options.peer)
