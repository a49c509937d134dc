"""Whether TF Serving's batcher can join a signature's requests, and warm-up that it accepts.

The batcher joins requests along the first axis of every input, and cuts every output there. It
wants one leading size throughout a request, in warm-up too.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf

from jax2tf import dtypes
from jax2tf.backends.tensorflow.context import ConcreteFunction
from jax2tf.errors import listing
from jax2tf.frontend.entry import Entry
from jax2tf.frontend.inputs import Feeds
from jax2tf.ir.builder import TensorType

# As in serving/config/batching.config.
_MOST_ROWS = 64
# Of an output's scale. At another batch size kernels round otherwise, perhaps in 16 bits.
_SAME_SHAPE_TOLERANCE, _OTHER_SHAPE_TOLERANCE = 1e-3, 0.1
# Gives None for a request that the signature refuses.
Run = Callable[[Feeds], Feeds | None]


def warm_up(
    entry: Entry, function: ConcreteFunction, own: list[Feeds], of_buckets: list[Feeds], run: Run
) -> tuple[list[Feeds], list[str]]:
    """Return the requests `own`, fitted to the batcher if it can be used, and the warnings."""
    if obstacle := shape_obstacle(function):
        return own, [_cannot_batch(entry.name, obstacle)]
    inputs, outputs = _leading_sizes(entry)
    warnings = []
    if len({*inputs.values(), *outputs.values()}) > 1:
        each = listing(f"{size} on {name}" for name, size in (inputs | outputs).items())
        # Two towers, say, keep their rows apart, and can be batched on requests of one size.
        may_fit = not of_buckets and {*outputs.values()} <= {*inputs.values()}
        if not (even := _with_one_leading_size(own, run) if may_fit else []) or _row_mixing(
            run, even
        ):
            return own, [_cannot_batch(entry.name, f"its leading sizes differ ({each})")]
        own = even
        warnings.append(
            f"TF Serving can batch the signature {entry.name!r} only for requests whose inputs "
            f"have one leading size ({each}), and refuses others under --enable_batching."
        )
    else:
        own = [_cut_to_batch(feeds, run) for feeds in own if _row_count(feeds) != 0]
        if obstacle := _row_mixing(run, own):
            return own + _oversized_request(own, run), [_cannot_batch(entry.name, obstacle)]
    return own, [*warnings, *conditions(entry.name, function, own + of_buckets)]


def shape_obstacle(function: ConcreteFunction) -> str | None:
    """Why the shapes keep the batcher from joining requests, or None if they do not."""
    inputs, outputs = _shapes(function)
    if not inputs:
        return "it has no inputs"
    if fixed := [name for name, shape in (inputs | outputs).items() if not _has_batch(shape)]:
        return f"it has no dynamic leading dimension on {', '.join(fixed)}"
    return None


def _leading_sizes(entry: Entry) -> tuple[dict[str, str], dict[str, str]]:
    """The leading dimension of each input, and of each output, unless it is processed."""

    def leading(side: str, ports: Mapping[str, TensorType], processing: object) -> dict[str, str]:
        own = ports if processing is None else {}
        return {f"{side} {name!r}": str(shape[0]) for name, (shape, _) in own.items() if shape}

    return (
        leading("input", entry.inputs, entry.signature.preprocess),
        leading("output", entry.outputs, entry.signature.postprocess),
    )


def _with_one_leading_size(requests: Sequence[Feeds], run: Run) -> list[Feeds]:
    """Repeat rows until all inputs have one leading size, and keep the requests that then run."""
    counts = (min(max(map(len, feeds.values())), _MOST_ROWS) for feeds in requests)
    resized = (_repeated(x, n) for x, n in zip(requests, counts) if all(map(len, x.values())))
    return [feeds for feeds in resized if run(feeds) is not None]


def _repeated(feeds: Feeds, count: int) -> Feeds:
    return {name: x.take(np.arange(count), 0, mode="wrap") for name, x in feeds.items()}


def _row_mixing(run: Run, requests: Sequence[Feeds]) -> str | None:
    """Why a batched client would not get its own answer, or None if it would.

    One row is run among others, among copies of itself, and alone.
    """
    if any(_row_count(feeds) is None for feeds in requests):
        return "the inputs of a warm-up request differ in their leading size"
    whole = next(_with_several_rows(requests), None)
    if whole is None or (together := run(whole)) is None:
        return None
    if uncut := [name for name, y in together.items() if y.shape[:1] != (_row_count(whole),)]:
        return f"its output {listing(map(repr, uncut))} has another leading size than its inputs"
    middle = (_row_count(whole) or 0) // 2
    row = slice(middle, middle + 1)
    copies = run({name: x[row].repeat(len(x), 0) for name, x in whole.items()}) or {}
    mixed = [
        n for n, y in copies.items() if _differs(y[row], together[n][row], _SAME_SHAPE_TOLERANCE)
    ]
    # Alone, rounding may change which class wins, so only real numbers are compared.
    alone = run({name: x[row] for name, x in whole.items()}) or {}
    mixed = mixed or [
        name
        for name, y in alone.items()
        if y.shape != together[name][row].shape
        or (dtypes.is_inexact(y.dtype) and _differs(y, together[name][row], _OTHER_SHAPE_TOLERANCE))
    ]
    if mixed:
        return (
            f"a row of its output {listing(map(repr, mixed))} depends on the other rows, which "
            "would be other clients'"
        )
    return None


def _with_several_rows(requests: Sequence[Feeds]) -> Iterator[Feeds]:
    """Requests whose rows differ. Those of three or more come first: a row has two neighbours."""
    varied = [feeds for feeds in requests if any((x != x[:1]).any() for x in feeds.values())]
    for least in (3, 2):
        yield from (feeds for feeds in varied if (_row_count(feeds) or 0) >= least)
    alike = [x for x in requests if all(x[n].shape == y.shape for n, y in requests[0].items())]
    if alike:
        yield {name: np.concatenate([x[name] for x in (alike * 2)[:3]]) for name in alike[0]}


def _differs(got: np.ndarray, wanted: np.ndarray, limit: float) -> bool:
    if got.shape != wanted.shape or not dtypes.is_inexact(got.dtype):
        return not np.array_equal(got, wanted)
    if got.dtype.itemsize < 4:
        limit = _OTHER_SHAPE_TOLERANCE
    got, wanted = got.astype(np.complex128), wanted.astype(np.complex128)
    scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
    return not np.allclose(got, wanted, 0, limit * scale, equal_nan=True)


def _row_count(feeds: Feeds) -> int | None:
    """The leading size of all inputs, if they have one."""
    sizes = {x.shape[0] if x.ndim else None for x in feeds.values()}
    return sizes.pop() if len(sizes) == 1 else None


def _cut_to_batch(feeds: Feeds, run: Run) -> Feeds:
    """Cut a request to the rows that a batch holds, if the signature takes that."""
    cut = {name: x[:_MOST_ROWS] for name, x in feeds.items()}
    return cut if (_row_count(feeds) or 0) > _MOST_ROWS and run(cut) is not None else feeds


def _cannot_batch(signature: str, obstacle: str) -> str:
    return (
        f"TF Serving cannot batch the signature {signature!r}: {obstacle}. Serve it without "
        "--enable_batching; with it, warm-up fails and the version never loads. Or make every "
        "input and output independent rows along one dynamic leading dimension, as in "
        "'float32[b,4]'."
    )


def _oversized_request(requests: Sequence[Feeds], run: Run) -> list[Feeds]:
    """A request that the batcher refuses, so that a version which mixes rows fails to load."""
    if not requests or not all(map(_row_count, requests)):
        return []
    smallest = min(requests, key=lambda feeds: sum(x[:1].size for x in feeds.values()))
    large = _repeated(smallest, _MOST_ROWS + 1)
    return [] if run(large) is None else [large]


def conditions(
    signature: str, function: ConcreteFunction, requests: Sequence[Feeds] = ()
) -> Iterator[str]:
    """Warnings of what a server has to do, to batch a signature that can be batched."""
    inputs, _ = _shapes(function)
    if ragged := [name for name, shape in inputs.items() if shape.rank and None in shape[1:]]:
        yield (
            f"TF Serving can batch the signature {signature!r} only if requests agree on the"
            f" dynamic dimensions after the first of {', '.join(ragged)}. Pad them to one size in"
            " the client, or set pad_variable_length_inputs if padding cannot change the"
            " model's answer."
        )
    if (most := max((_row_count(feeds) or 0 for feeds in requests), default=0)) > _MOST_ROWS:
        yield (
            f"a warm-up request for the signature {signature!r} has {most} rows. With"
            " --enable_batching, the version loads only if max_batch_size is at least that."
        )


def _shapes(
    function: ConcreteFunction,
) -> tuple[dict[str, tf.TensorShape], dict[str, tf.TensorShape]]:
    specs = tf.nest.flatten(function.structured_input_signature)
    inputs = {f"input {spec.name!r}": spec.shape for spec in specs}
    results: Mapping[str, tf.Tensor] = function.structured_outputs
    return inputs, {f"output {name!r}": tensor.shape for name, tensor in results.items()}


def _has_batch(shape: tf.TensorShape) -> bool:
    return shape.rank is None or (shape.rank > 0 and shape[0] is None)
