"""JAX's own answers."""

import contextlib
import dataclasses
import itertools
import logging
import math
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from jax2tf import dtypes
from jax2tf.errors import InputError
from jax2tf.exporting.interpreter import Arrays, Branch, Interpreter, has_branches
from jax2tf.exporting.rounding import Rounding
from jax2tf.frontend import compat
from jax2tf.frontend.entry import Entry
from jax2tf.frontend.importer import physical_array, trace_flat
from jax2tf.frontend.inputs import Feeds
from jax2tf.frontend.trees import output_names

# How checkify's and Equinox's messages stand in the error of a compiled function.
_CHECK_MESSAGE = re.compile(r"(?:_EquinoxRuntimeError|JaxRuntimeError): (?!INTERNAL)(.+)")
NO_LIMIT = 2**31 - 1


class FailedCheck(InputError):
    """The model's own run-time check refuses these inputs."""


class Answer(NamedTuple):
    outputs: Feeds
    reached: frozenset[Branch]
    # Of all while loops together. If this is the limit that was set, the outputs are unfinished.
    turns: int
    # On the clock, or of all cores together if that is more.
    seconds: float


@dataclasses.dataclass
class _Program:
    jaxpr: compat.Jaxpr
    has_branches: bool
    interpreter: Interpreter | None
    # By whether it rounds otherwise.
    compiled: dict[bool, Callable[..., Any]] = dataclasses.field(default_factory=dict)


class Oracle:
    """For one entry, compiled once for each set of shapes. The feeds include the state."""

    def __init__(self, entry: Entry) -> None:
        self._entry = entry
        self._programs: dict[tuple[tuple[int, ...], ...], _Program] = {}
        self.branches: dict[Branch, None] = {}
        self.seconds_to_compile = 0.0

    def __call__(self, feeds: Feeds, weights: Sequence[ArrayLike] | None = None) -> Feeds:
        return self.run(feeds, weights).outputs

    def run(
        self,
        feeds: Feeds,
        weights: Sequence[ArrayLike] | None = None,
        most_turns: int = NO_LIMIT,
        rounding: tuple[int, bool] | None = None,
    ) -> Answer:
        """`rounding` gives the arguments of a `Rounding`, to get another right answer."""
        entry, (seed, extreme) = self._entry, rounding or (0, False)
        arrays = [*feeds.values(), *(weights or entry.parameters.arrays)]
        with jax.default_matmul_precision("highest"), _catching_checks():
            program = self._program(feeds)
            if rounding and not program.interpreter:
                program.interpreter = Interpreter(program.jaxpr)
            interpreter = program.interpreter if rounding or program.has_branches else None
            knobs = np.int32(most_turns), np.uint32(seed * 0x9E3779B1 % 2**32), np.bool_(extreme)
            args = list((interpreter or program).jaxpr.consts), arrays, *knobs
            if bool(rounding) not in program.compiled:
                start = time.perf_counter()
                function = _function(program.jaxpr, interpreter, bool(rounding))
                program.compiled[bool(rounding)] = jax.jit(function).lower(*args).compile()
                self.seconds_to_compile = max(self.seconds_to_compile, time.perf_counter() - start)
            clocks = time.perf_counter(), time.process_time()
            results, (turns, flags) = program.compiled[bool(rounding)](*args)
            pairs = zip(results, entry.jaxpr.out_avals)
            outputs = dict(zip(entry.outputs, (np.array(physical_array(*x)) for x in pairs)))
            seconds = max(time.perf_counter() - clocks[0], time.process_time() - clocks[1])
        reached = itertools.compress(interpreter.branches, np.asarray(flags)) if interpreter else ()
        return Answer(outputs, frozenset(reached), int(turns), seconds)

    def _program(self, feeds: Feeds) -> _Program:
        if (shapes := tuple(x.shape for x in feeds.values())) not in self._programs:
            jaxpr = self._jaxpr(feeds)
            interpreter = Interpreter(jaxpr) if has_branches(jaxpr) else None
            self.branches |= dict.fromkeys(interpreter.branches if interpreter else ())
            self._programs[shapes] = _Program(jaxpr, interpreter is not None, interpreter)
        return self._programs[shapes]

    def _jaxpr(self, feeds: Feeds) -> compat.Jaxpr:
        entry = self._entry
        # Python code can take another path for a real size than for a free one, which only a trace
        # at that size shows. And an accelerator multiplies exactly only if asked while tracing.
        if not entry.dynamic_dims and jax.default_backend() == "cpu":
            return entry.jaxpr
        specs = [[*feeds.values()], entry.parameters.arrays]
        jaxpr, (results, _) = trace_flat(entry.call, specs)
        if (names := output_names(results)) != entry.own_outputs:
            raise InputError(f"{entry.name} returns {names}, and when traced {entry.own_outputs}")
        return jaxpr

    def gradient(self, feeds: Feeds, cotangents: Feeds, places: Sequence[int]) -> list[np.ndarray]:
        """Of the weights at these places. For complex numbers, it is the conjugate of JAX's."""
        entry = self._entry

        def pulled_back(
            inputs: list[jax.Array], arrays: list[jax.Array], upstream: Feeds
        ) -> list[jax.Array]:
            def outputs(trained: list[jax.Array]) -> dict[str, jax.Array]:
                given = dict(zip(places, trained))
                results = entry.call(inputs, [given.get(i, x) for i, x in enumerate(arrays)])
                named = dict(zip(entry.outputs, jax.tree.leaves(results)))
                return {name: jax.numpy.asarray(named[name]) for name in upstream}

            return jax.vjp(outputs, [arrays[i] for i in places])[1](upstream)[0]

        upstream = {name: x.conj() for name, x in cotangents.items()}
        with jax.default_matmul_precision("highest"), compat.raising_checks():
            found = jax.jit(pulled_back)([*feeds.values()], entry.parameters.arrays, upstream)
        return [np.asarray(x).conj() for x in found]


def _function(
    jaxpr: compat.Jaxpr, interpreter: Interpreter | None, rounds: bool
) -> Callable[..., tuple[Arrays, tuple[Any, Any]]]:
    """The jaxpr's constants are passed in, so that no weight is copied into code."""

    def run(
        consts: Arrays, args: Arrays, most_turns: jax.Array, seed: jax.Array, extreme: jax.Array
    ) -> tuple[Arrays, tuple[Any, Any]]:
        if interpreter is None:
            return compat.evaluate_with(jaxpr, consts, args), (0, ())
        return interpreter(consts, args, most_turns, Rounding(seed, extreme) if rounds else None)

    return run


@contextlib.contextmanager
def _catching_checks() -> Iterator[None]:
    """Turns a model's own refusal into `FailedCheck`, without the traceback that JAX logs."""
    thread, logger = threading.get_ident(), logging.getLogger(compat.CALLBACK_LOGGER)

    def is_shown(record: logging.LogRecord) -> bool:
        return threading.get_ident() != thread

    logger.addFilter(is_shown)
    try:
        with compat.raising_checks():
            yield
    except (RuntimeError, ValueError) as error:
        if not (messages := _CHECK_MESSAGE.findall(str(error))):
            raise
        compat.forget_failed_effects()
        raise FailedCheck(messages[-1]) from None
    finally:
        logger.removeFilter(is_shown)


def moved(x: Any, distance: float, rng: np.random.Generator) -> Any:
    """Floats, each moved by a fraction of about `distance` or left as it is."""
    if compat.key_impl(x) or not dtypes.is_inexact(x.dtype):
        return x
    size = math.copysign(max(abs(distance), float(jax.numpy.finfo(x.dtype).eps)), distance)
    noise = rng.integers(-1, 2, x.shape, np.int8) * np.float32(size)
    with np.errstate(invalid="ignore", over="ignore"):
        return np.asarray(np.asarray(x) + np.asarray(x) * noise).astype(x.dtype)
