"""The worker that runs models on ONNX Runtime's CPU provider, with its default optimisers."""

import onnx
import onnxruntime

from jax2tf.backends.common import protocol


def load(path: str) -> protocol.LoadedModel:
    # ONNX Runtime accepts some files that are against the specification, and others would not.
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(None, inputs)))


if __name__ == "__main__":
    protocol.serve(load)
