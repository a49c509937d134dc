"""Asks TF Serving for a prediction over gRPC. Needs `pip install tensorflow-serving-api`.

python serving/grpc_client.py --address localhost:8500 '{"x": [[1, 2, 3, 4]]}'
"""

import argparse
import json
import sys
from collections.abc import Mapping
from typing import Any

import grpc
import numpy as np
import tensorflow as tf
from tensorflow_serving.apis import get_model_metadata_pb2, predict_pb2, prediction_service_pb2_grpc


class Client:
    """One signature of a served model. It asks the server once for the inputs' dtypes."""

    def __init__(
        self,
        channel: grpc.Channel,
        *,
        model: str = "model",
        signature: str = "serving_default",
        version: int | None = None,
        timeout: float = 30,
    ) -> None:
        self._stub = prediction_service_pb2_grpc.PredictionServiceStub(channel)
        self._timeout = timeout
        request = get_model_metadata_pb2.GetModelMetadataRequest(metadata_field=["signature_def"])
        self._spec = request.model_spec
        self._spec.name = model
        self._spec.signature_name = signature
        if version is not None:
            self._spec.version.value = version
        found = get_model_metadata_pb2.SignatureDefMap()
        self._stub.GetModelMetadata(request, timeout).metadata["signature_def"].Unpack(found)
        if signature not in found.signature_def:
            raise ValueError(f"no signature {signature!r}; there are {sorted(found.signature_def)}")
        self._inputs = found.signature_def[signature].inputs

    def predict(self, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """The outputs by name. Inputs are arrays, nested lists or bytes."""
        if set(inputs) != set(self._inputs):
            raise ValueError(f"the inputs are {sorted(self._inputs)}, not {sorted(inputs)}")
        request = predict_pb2.PredictRequest(model_spec=self._spec)
        for name, value in inputs.items():
            dtype = tf.as_dtype(self._inputs[name].dtype)
            if dtype.is_integer and not np.array_equal(
                value, np.asarray(value).astype(dtype.as_numpy_dtype)
            ):
                raise ValueError(f"the input {name!r} has values that {dtype.name} cannot hold")
            request.inputs[name].CopyFrom(tf.make_tensor_proto(value, dtype))
        response = self._stub.Predict(request, self._timeout)
        return {name: tf.make_ndarray(tensor) for name, tensor in response.outputs.items()}


def connect(address: str) -> grpc.Channel:
    """A channel without gRPC's 4 MB cap on replies, spread over all that `address` resolves to."""
    options = [("grpc.max_receive_message_length", -1), ("grpc.lb_policy_name", "round_robin")]
    return grpc.insecure_channel(address, options)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Ask TF Serving for a prediction over gRPC.")
    parser.add_argument("inputs", type=json.loads, help="a JSON object of nested lists by name")
    parser.add_argument("--address", default="localhost:8500")
    parser.add_argument("--model", default="model")
    parser.add_argument("--signature", default="serving_default")
    parser.add_argument("--version", type=int, help="default: the newest")
    args = parser.parse_args(argv)
    try:
        with connect(args.address) as channel:
            client = Client(
                channel, model=args.model, signature=args.signature, version=args.version
            )
            outputs = client.predict(args.inputs)
    except grpc.RpcError as error:
        sys.exit(f"error: {args.address}: {error.code().name}: {error.details()}")
    except (TypeError, ValueError) as error:
        sys.exit(f"error: {error}")
    lists = {name: value.tolist() for name, value in outputs.items()}
    print(json.dumps(lists, default=lambda text: text.decode(errors="backslashreplace")))


if __name__ == "__main__":
    main()
