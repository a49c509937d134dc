"""Export SmolLM2, and then talk to it: jax2tf chat out/smollm2.tflite"""

import argparse

from smollm2_model import SmolLM2, download, pretrained

import jax2tf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("-o", "--output", default="out/smollm2.tflite", help="or a .litertlm file")
parser.add_argument("--to", choices=["onnx", "savedmodel"], help="for a folder")
parser.add_argument("--context", type=int, default=2048)
parser.add_argument("--quantize", choices=["float16", "dynamic", "int4"])
options, model = parser.parse_args(), pretrained()

report = jax2tf.export_language_model(
    SmolLM2.step,
    model,
    options.output,
    cache=model.empty_cache(options.context),
    tokenizer=download() / "tokenizer.json",
    to=options.to,
    quantize=options.quantize,
    overwrite=True,
    progress=print,
)
print(report)
