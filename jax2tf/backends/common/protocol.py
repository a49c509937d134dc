"""The messages between `RuntimeProcess` and its worker, and the loop of a worker in Python.

A message is the length of a JSON header (four bytes, little-endian), the header, and then the bytes
of each array that the header lists under "arrays". A request has the "path" of a model and further
options for its runtime. A reply that is no result has an "error", and is "fatal" if the worker has
to be restarted.
"""

import json
import math
import os
import sys
from collections.abc import Callable, Mapping
from typing import IO, NamedTuple

import numpy as np

Arrays = dict[str, np.ndarray]
# Takes the inputs, and a request's options as keywords.
LoadedModel = Callable[..., Arrays]


class Message(NamedTuple):
    """A request or a reply."""

    header: dict[str, object]
    arrays: Arrays


def send(stream: IO[bytes], header: Mapping[str, object], arrays: Mapping[str, np.ndarray]) -> None:
    specs = [
        {"name": name, "dtype": x.dtype.name, "shape": x.shape, "bytes": x.nbytes}
        for name, x in arrays.items()
    ]
    text = json.dumps({**header, "arrays": specs}).encode()
    stream.write(len(text).to_bytes(4, "little") + text)
    for x in arrays.values():
        stream.write(x.astype(x.dtype.newbyteorder("="), copy=False).tobytes())
    stream.flush()


def receive(stream: IO[bytes]) -> Message:
    """Read one message. Raises EOFError if the other process has gone."""

    def read(count: int) -> bytes:
        if len(data := stream.read(count)) < count:
            raise EOFError
        return data

    header, arrays = json.loads(read(int.from_bytes(read(4), "little"))), {}
    for spec in header.pop("arrays"):
        flat = np.frombuffer(read(spec["bytes"]), spec["dtype"])
        if flat.size == math.prod(spec["shape"]):
            arrays[spec["name"]] = flat.reshape(spec["shape"]).copy()
        else:
            header |= {"error": f"the output {spec['name']!r} is malformed", "fatal": True}
    return Message(header, arrays)


def serve(load: Callable[[str], LoadedModel]) -> None:
    """Answer requests until standard input closes. `load` reads the model at a path.

    One model stays loaded, with any state that it holds, until another file is asked for.
    """
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Native code prints past Python's streams.
    loaded: dict[tuple[str, int, int], LoadedModel] = {}
    while True:
        try:
            options, inputs = receive(sys.stdin.buffer)
        except EOFError:
            return
        try:
            status = os.stat(path := str(options.pop("path")))
            if (version := (path, status.st_ino, status.st_mtime_ns)) not in loaded:
                loaded.clear()
                loaded[version] = load(path)
            outputs = loaded[version](inputs, **options)
        except Exception as error:
            loaded.clear()  # A failed call can leave a model unusable.
            send(replies, {"error": str(error) or repr(error)}, {})
        else:
            send(replies, {}, outputs)
