"""Use a JAX model as the feature extractor of a Keras model, on a new task: odd or even."""

import argparse

import keras
from mnist_models import MODELS, load, train

import jax2tf


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="flax")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--fine-tune", action="store_true", help="train the JAX weights too")
    parser.add_argument("-o", "--output", default="out/mnist_features")
    options = parser.parse_args(argv)

    model = MODELS[options.model]
    jax2tf.export(
        lambda params, image: {"features": model.apply(params, image)["features"]},
        train(model, options.steps),
        options.output,
        inputs={"image": "float32[b,28,28,1]"},
        trainable=True,
        overwrite=True,
    )

    extractor = keras.layers.TFSMLayer(options.output, call_endpoint="serving_default")
    extractor.trainable = options.fine_tune
    image = keras.Input((28, 28, 1))
    parity = keras.Model(image, keras.layers.Dense(2)(extractor(image)["features"]))
    parity.compile(
        keras.optimizers.Adam(1e-3 if options.fine_tune else 1e-2),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
    )
    training, test = load()
    parity.fit(training.images, training.labels % 2, epochs=options.epochs, verbose=2)
    _, accuracy = parity.evaluate(test.images, test.labels % 2, verbose=0)
    print(f"Odd or even, accuracy in Keras: {accuracy:.1%}")


if __name__ == "__main__":
    main()
