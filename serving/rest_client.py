"""Asks TF Serving for a prediction over REST, with the standard library alone.

python serving/rest_client.py --url http://localhost:8501 '{"x": [[1, 2, 3, 4]]}'
"""

import argparse
import base64
import json
import sys
from collections.abc import Mapping
from typing import Any
from urllib.error import HTTPError
from urllib.parse import quote
from urllib.request import Request, urlopen


def predict(
    url: str,
    inputs: Mapping[str, Any],
    *,
    model: str = "model",
    signature: str = "serving_default",
    version: int | None = None,
    timeout: float = 30,
) -> Any:
    """Returns the outputs as nested lists: in a dict by name, or bare if there is only one.

    Inputs are arrays, nested lists or bytes. Raises RuntimeError with the server's reason.
    """
    pinned = "" if version is None else f"/versions/{version}"
    request = Request(
        f"{url.rstrip('/')}/v1/models/{quote(model, safe='')}{pinned}:predict",
        json.dumps({"signature_name": signature, "inputs": inputs}, default=_encode).encode(),
        {"Content-Type": "application/json"},
    )
    try:
        with urlopen(request, timeout=timeout) as response:
            return json.load(response)["outputs"]
    except HTTPError as error:
        reason = error.read().decode(errors="replace").strip()
        raise RuntimeError(f"the server answered {error.code}: {reason}") from None
    except OSError as error:
        raise RuntimeError(f"no answer from {url}; is the server running? ({error})") from None


def _encode(value: Any) -> Any:
    return {"b64": base64.b64encode(value).decode()} if isinstance(value, bytes) else value.tolist()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Ask TF Serving for a prediction over REST.")
    parser.add_argument("inputs", type=json.loads, help="a JSON object of nested lists by name")
    parser.add_argument("--url", default="http://localhost:8501")
    parser.add_argument("--model", default="model")
    parser.add_argument("--signature", default="serving_default")
    parser.add_argument("--version", type=int, help="default: the newest")
    try:
        print(json.dumps(predict(**vars(parser.parse_args(argv)))))
    except (RuntimeError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
