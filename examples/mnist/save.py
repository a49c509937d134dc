"""Train an MNIST model and save it as a numbered version, as TF Serving expects."""

import argparse
from pathlib import Path

from mnist_models import MODELS, train

import jax2tf


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="flax")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("-o", "--output", type=Path, default=Path("out/mnist"))
    parser.add_argument(
        "--version",
        type=int,
        help="write this version, replacing any earlier one of that number; by default the next "
        "is added, with warm-up requests, which needs tensorflow-serving-api",
    )
    parser.add_argument(
        "--batch-size",
        type=int,
        nargs="+",
        help="fixed sizes: the first for serving_default, and each other N for a signature "
        "batch_N; by default the size is dynamic",
    )
    options = parser.parse_args(argv)

    model = MODELS[options.model]
    params = train(model, options.steps)

    def predict(params, image):
        return {"logits": model.apply(params, image)["logits"]}

    def inputs(batch):
        return {"image": f"float32[{batch},28,28,1]"}

    first, *others = options.batch_size or ["b"]
    numbered = options.version is not None
    report = jax2tf.export(
        predict,
        params,
        options.output / str(options.version) if numbered else options.output,
        inputs=inputs(first),
        signatures={f"batch_{n}": jax2tf.Signature(predict, inputs(n)) for n in others},
        to="savedmodel" if numbered else "serving",
        overwrite=numbered,
    )
    print(report)


if __name__ == "__main__":
    main()
