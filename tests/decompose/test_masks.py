"""The short forms of `and`, on the runtimes that have no kernel for it."""

import jax
import numpy as np
import pytest
from helpers import needing, written

pytestmark = pytest.mark.any_jax

EDGES = np.array([0, 1, 255, 256, 2**23, 2**24 + 1, 2**31 - 129, 2**31 - 1], np.int64)
RANDOM = np.random.default_rng(0).integers(0, 2**32, 200)
WORDS = np.concatenate([EDGES, -EDGES, ~EDGES, RANDOM]).astype(np.int32)


def masked(_, x):
    low = [x & (2**n - 1) for n in (1, 4, 16, 23)]
    words = x.astype("uint32")
    of_bytes = x.astype("uint8") | (x >> 8).astype("uint8")
    return *low, x & 0xF0, 0x55 & x, (words & 0xF000F).astype("int32"), of_bytes.astype("int32")


@pytest.mark.parametrize("to", [needing("tfjs"), needing("tflite")])
def test_masks_are_exact_and_need_no_large_table(to, tmp_path, request):
    path, feeds = tmp_path / "model", {"x": WORDS}
    _, entry, _ = written(masked, feeds, path, to)
    if to == "tflite":
        runs = [request.getfixturevalue("litert").run(path, entry.name, feeds)]
    else:
        node = request.getfixturevalue("node")
        runs = [node.run(path, feeds, backend) for backend in node.backends]
        assert sum(shard.stat().st_size for shard in path.glob("*.bin")) < 4096
    for outputs in runs:
        for name, want in zip(entry.outputs, jax.jit(masked)(None, WORDS), strict=True):
            np.testing.assert_array_equal(outputs[name], want, name)
