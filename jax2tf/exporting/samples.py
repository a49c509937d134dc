"""Inputs on which to compare an export with JAX, and JAX's answers to them."""

import itertools
import random
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import tensorflow as tf

from jax2tf import dims, dtypes
from jax2tf.errors import InputError
from jax2tf.exporting.entry import Entry, Feeds
from jax2tf.frontend import compat
from jax2tf.frontend.importer import physical_array
from jax2tf.program import trace_flat
from jax2tf.sizes import Sizes, constraints_hold

Assignment = dict[str, int]
_ATTEMPTS_PER_RANGE = 200


class Sample(NamedTuple):
    label: str
    feeds: Feeds
    expected: Feeds
    # For a signature with preprocessing: what it was given, from which `feeds` came.
    raw: Feeds | None = None
    given_by_user: bool = False


def run_jax(function: Callable[..., Any], *args: Any) -> list[np.ndarray]:
    """Compiled, with what it closes over as arguments, so that no weight is copied into code."""
    with jax.default_matmul_precision("highest"):
        jaxpr, _ = trace_flat(function, args)
        results = compat.run_compiled(jaxpr, jax.tree.leaves(args))
    return [np.array(physical_array(x, aval)) for x, aval in zip(results, jaxpr.out_avals)]


def _answers(entry: Entry, feeds: Feeds) -> Feeds:
    return dict(zip(entry.outputs, run_jax(entry.call, [*feeds.values()], entry.parameters.arrays)))


def nearby_answers(entry: Entry, feeds: Feeds, distance: float, pairs: int) -> Iterator[Feeds]:
    """JAX's answers with every float input and weight moved by a fraction of about `distance`.

    The moves come in opposite pairs, so that one of each pair crosses any tie that lies close.
    """
    compiled = jax.jit(lambda *args: jax.tree.leaves(entry.call(*args)))

    def moved(x: Any, step: int, rng: np.random.Generator) -> Any:
        if compat.key_impl(x) or not dtypes.is_float(x.dtype):
            return x
        size = max(distance, float(jax.numpy.finfo(x.dtype).eps))
        noise = rng.integers(-1, 2, x.shape, np.int8) * np.float32(step * size)
        return (np.asarray(x) + np.asarray(x) * noise).astype(x.dtype)

    for seed, step in itertools.product(range(pairs), (1, -1)):
        rng = np.random.default_rng(seed)
        groups = feeds.values(), entry.parameters.arrays
        with jax.default_matmul_precision("highest"):
            results = compiled(*([moved(x, step, rng) for x in group] for group in groups))
        yield {
            n: np.array(physical_array(x, jax.typeof(x))) for n, x in zip(entry.outputs, results)
        }


def free_dims(entry: Entry) -> list[Any]:
    return [dim for shape, _ in entry.inputs.values() for dim in shape if not dims.is_static(dim)]


def _assignments(entry: Entry, rng: random.Random) -> Iterator[Assignment]:
    """Sizes that meet the constraints and leave no array empty, small ones first."""
    free = free_dims(entry)
    names, constraints = dims.variables(free), compat.constraints_of(free[0])
    inner = {
        str(dim): dim
        for path in compat.equations(entry.jaxpr.jaxpr)
        for var in path[-1].outvars
        for dim in getattr(var.aval, "shape", ())
        if not dims.is_static(dim)
    }
    numbers = [int(n) for text in constraints for n in re.findall(r"\d+", text)]
    hints = {size for n in numbers for size in (n, n + 1, n - 1, 2 * n, 3 * n) if size > 0}
    leading = dims.variables(shape[0] for shape, _ in entry.inputs.values() if shape)
    for smallest_array in (1, 0):
        for limit in (3, 8, 17, 40, 80, 160, 320, 1100, 5000):
            pool = [*range(limit // 2, limit + 1), *sorted(hints), *range(1, 5)]
            for attempt in range(_ATTEMPTS_PER_RANGE):
                # A large batch only costs time, so it grows last.
                small = leading if attempt < _ATTEMPTS_PER_RANGE // 2 else ()
                sizes = {n: rng.randint(1, 3) if n in small else rng.choice(pool) for n in names}
                if limit == 3:
                    sizes |= {n: rng.randint(5, 12) for n in names if n not in leading}
                if constraints_hold(constraints, sizes) and all(
                    dims.evaluate(dim, sizes) >= smallest_array for dim in (*free, *inner.values())
                ):
                    yield sizes


def two_sizes(entry: Entry) -> list[Assignment]:
    """Two choices that differ in every free dimension, as far as the constraints allow."""
    if not free_dims(entry):
        return [{}, {}]
    found = _assignments(entry, random.Random(0))
    if (first := next(found, None)) is None:
        return []
    best = first
    for sizes in found:
        best = max(best, sizes, key=lambda other: sum(other[n] != first[n] for n in first))
        if all(best[name] != first[name] for name in first):
            break
    return [first, best]


def random_feeds(entry: Entry, sizes: Assignment, seed: int, gentle: bool = False) -> Feeds:
    """`gentle` values lie in the domain of nearly any model: positive, and indices of 0 or 1."""
    rng, feeds = np.random.default_rng(seed), {}
    for name, (shape, dtype) in entry.inputs.items():
        size = [dims.evaluate(dim, sizes) for dim in shape]
        values: Any
        if dtypes.is_inexact(dtype):
            values = rng.uniform(0.1, 0.9, size) if gentle else rng.normal(size=size)
            values = values + 1j * rng.normal(size=size) if dtype.kind == "c" else values
        else:
            limit = (
                2
                if gentle or dtype == dtypes.BOOL or seed == 0
                else 256
                if dtype == np.uint8
                else 8
            )
            values = rng.integers(0, limit, size)
        feeds[name] = np.asarray(values).astype(dtype)
    return feeds


def _checked_example(entry: Entry, example: Mapping[str, Any]) -> Feeds:
    if not isinstance(example, Mapping) or set(example) != set(entry.inputs):
        found = sorted(example) if isinstance(example, Mapping) else type(example).__name__
        raise InputError(f"an example is a dict with the keys {list(entry.inputs)}, not {found}")
    feeds = {}
    for name, (shape, dtype) in entry.inputs.items():
        value = example[name]
        array = np.asarray(jax.random.key_data(value) if compat.key_impl(value) else value)
        feeds[name] = array.astype(dtype) if array.dtype.kind in "biufcV" else array
        lossless = dtypes.is_inexact(dtype) or np.array_equal(feeds[name], array)
        if array.ndim != len(shape) or feeds[name].dtype != dtype or not lossless:
            raise InputError(
                f"the example for {name} is {array.dtype}{list(array.shape)}, which does not fit "
                f"its spec {dtype}{list(shape)}"
            )
    shapes = [shape for shape, _ in entry.inputs.values()]
    Sizes(list(feeds), shapes, [tf.TensorSpec(x.shape) for x in feeds.values()]).check(
        at_run_time=False
    )
    return feeds


def model_inputs(entry: Entry, prepared: Any) -> list[Any]:
    """What a preprocessing function returned, in the order of the model's inputs."""
    if isinstance(prepared, Mapping) and set(prepared) == set(entry.inputs):
        return [prepared[name] for name in entry.inputs]
    values = list(prepared) if isinstance(prepared, list | tuple) else [prepared]
    if len(values) != len(entry.inputs) or isinstance(prepared, Mapping):
        raise InputError(
            f"preprocess must return the model's inputs {list(entry.inputs)}, in order or as a dict"
        )
    return values


def _raw_array(name: str, value: Any, spec: tf.TensorSpec) -> np.ndarray:
    try:
        tensor = tf.ensure_shape(tf.constant(value, spec.dtype), spec.shape)
    except (TypeError, ValueError, tf.errors.InvalidArgumentError):
        raise InputError(f"the example for {name} does not fit preprocess's {spec}") from None
    return np.asarray(tensor.numpy(), spec.dtype.as_numpy_dtype)


def collect(entry: Entry, raw_names: Sequence[str] = ()) -> list[Sample]:
    samples = []
    examples = entry.signature.examples
    if not isinstance(examples, Mapping | Iterable) or hasattr(examples, "shape"):
        raise InputError(f"examples is a list of dicts with the keys {list(entry.inputs)}")
    for number, example in enumerate([examples] if isinstance(examples, Mapping) else examples, 1):
        raw = None
        if raw_names and not (
            isinstance(example, Mapping) and set(example) in (set(raw_names), set(entry.inputs))
        ):
            raise InputError(
                f"an example is a dict with the keys of preprocess, {list(raw_names)}, "
                f"or of the model, {list(entry.inputs)}"
            )
        if raw_names and set(example) == set(raw_names):
            specs = entry.signature.preprocess.input_signature
            raw = {n: _raw_array(n, example[n], spec) for n, spec in zip(raw_names, specs)}
            prepared = model_inputs(entry, entry.signature.preprocess(*raw.values()))
            example = dict(zip(entry.inputs, prepared))
        feeds = _checked_example(entry, example)
        samples.append(Sample(f"example {number}", feeds, _answers(entry, feeds), raw, True))
    assignments = two_sizes(entry)
    if not assignments and not samples:
        raise InputError(
            "found no sizes of the free dimensions that meet the constraints; check them, "
            "or give example inputs that do"
        )
    for seed, sizes in enumerate(assignments):
        given = {
            n: x.astype(entry.inputs[n][1]) for n, x in entry.given_arrays.items() if seed == 0
        }
        for gentle in (False, True):
            feeds = random_feeds(entry, sizes, seed, gentle) | given
            expected = _answers(entry, feeds)
            if not any(np.isnan(x).any() for x in expected.values()):
                break
        where = ", ".join(f"{name}={size}" for name, size in sizes.items())
        label = ("the given arrays" if given else "random inputs") + (
            f" with {where}" if where else ""
        )
        samples.append(Sample(label, feeds, expected, None, len(given) == len(feeds)))
    return samples
