"""Send MNIST test images to TF Serving over REST, and score its answers."""

import argparse
import json
import sys
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import numpy as np
from mnist_models import load


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://localhost:8501/v1/models/model")
    parser.add_argument("--count", type=int, default=16, help="the batch size of the request")
    options = parser.parse_args(argv)

    images, labels = (array[: options.count] for array in load()[1])
    body = json.dumps({"inputs": {"image": images.tolist()}}).encode()
    request = Request(f"{options.url}:predict", body, {"Content-Type": "application/json"})
    try:
        with urlopen(request, timeout=30) as response:
            guesses = np.argmax(json.load(response)["outputs"], axis=-1)
    except HTTPError as error:
        sys.exit(f"The server answered {error.code}: {error.read().decode()}")
    except OSError as error:
        sys.exit(f"No answer from {options.url}; is TF Serving running? ({error})")
    print(f"Labels:  {labels}\nGuesses: {guesses}")
    print(f"Served accuracy: {np.mean(guesses == labels):.1%}")


if __name__ == "__main__":
    main()
