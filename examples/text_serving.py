"""Train a classifier of sentences, and export a Serving version that takes raw strings."""

import argparse
from collections import Counter
from pathlib import Path
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
import tensorflow as tf

import jax2tf

# Pages of Python's own manual.
LABELS = ["string-methods", "debugger", "formatstrings", "specialnames"]


def words(texts):
    return tf.strings.split(tf.strings.regex_replace(tf.strings.lower(texts), "[^a-z]+", " "))


def classify(params, ids):
    """A bag of words. The id 0 stands for padding and for unknown words."""
    known = (ids > 0)[..., None]
    return jax.nn.softmax((params["words"][ids] * known).sum(1))


def train(ids, labels, size):
    def loss(params):
        return -jnp.log(classify(params, ids)[jnp.arange(len(ids)), labels]).mean()

    params, adam = {"words": jnp.zeros((size, len(LABELS)))}, optax.adam(0.03)
    moments, gradient = adam.init(params), jax.jit(jax.grad(loss))
    for _ in range(60):
        changes, moments = adam.update(gradient(params), moments)
        params = optax.apply_updates(params, changes)
    return params


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=Path("out/text"))
    options = parser.parse_args(argv)

    pairs = [(text, n) for n, page in enumerate(LABELS) for text in topics[page].split(". ")]
    texts, labels = zip(*pairs)
    common = [word for word, _ in Counter(words(texts).flat_values.numpy()).most_common(2000)]
    numbered = tf.lookup.KeyValueTensorInitializer(common, tf.range(1, len(common) + 1))
    vocabulary = tf.lookup.StaticHashTable(numbered, 0)

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)])
    def tokenise(text):
        # One more column, so that a batch of empty strings still has a length.
        return tf.pad(vocabulary.lookup(words(text)).to_tensor(), [(0, 0), (0, 1)])

    def top_label(shares):
        return {"label": tf.gather(LABELS, tf.argmax(shares, 1)), "share": tf.reduce_max(shares, 1)}

    questions = ["Set a breakpoint and step to the next line", "Is the string uppercase?", ""]
    report = jax2tf.export(
        classify,
        train(tokenise(texts).numpy(), np.array(labels), len(common) + 1),
        options.output,
        inputs={"ids": "int32[b,t]"},
        preprocess=tokenise,
        postprocess=top_label,
        examples=[{"text": questions}],
        to="serving",
    )
    print(report)
    loaded = tf.saved_model.load(report.path)
    answers = loaded.signatures["serving_default"](text=tf.constant(questions))["label"].numpy()
    for question, answer in zip(questions[:2], answers):
        print(f"{question}: {answer.decode()}")


if __name__ == "__main__":
    main()
