"""The worker that runs models on ONNX Runtime's CPU provider, with its default optimisers."""

import os

import onnx

from jax2tf.backends.common import protocol


def load(path: str) -> protocol.LoadedModel:
    # By default it would report on the user's model to Microsoft. It reads this on import.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    # ONNX Runtime accepts some files that are against the specification, and others would not.
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(None, inputs)))


if __name__ == "__main__":
    protocol.serve(load)
