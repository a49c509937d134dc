"""Runs models on the LiteRT that this Python has, with XNNPACK and without.

Beside each MODEL.tflite lies MODEL.npz with its inputs. This prints, for each, both answers to
those, or null where the runtime refuses to load the model.
"""

import importlib
import json
import sys
from pathlib import Path

import numpy as np

litert = importlib.import_module(f"{sys.argv[1]}.interpreter")


def answer(path, resolver):
    try:
        interpreter = litert.Interpreter(str(path), experimental_op_resolver_type=resolver)
        interpreter.allocate_tensors()
    except (RuntimeError, ValueError):
        return None
    feeds = np.load(path.with_suffix(".npz"))
    return interpreter.get_signature_runner("serving_default")(**feeds)["output"].tolist()


resolvers = litert.OpResolverType.AUTO, litert.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
print(json.dumps([[answer(Path(path), each) for each in resolvers] for path in sys.argv[2:]]))
