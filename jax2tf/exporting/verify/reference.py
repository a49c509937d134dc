"""JAX's own outputs, with which an export's are compared."""

import contextlib
import functools
import itertools
import logging
import re
import threading
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from jax2tf.errors import InputError, summary
from jax2tf.exporting.verify import edge_sizes, interpreter
from jax2tf.exporting.verify.interpreter import Arrays, Branch
from jax2tf.exporting.verify.rounding import Noise, NoisyRounding
from jax2tf.frontend import compat
from jax2tf.frontend.entry import Entry
from jax2tf.frontend.importer import physical_array
from jax2tf.frontend.inputs import Feeds
from jax2tf.frontend.random_inputs import sizes_text
from jax2tf.frontend.trees import Function, Tree, output_names

# How checkify's and Equinox's messages appear in the error of a compiled function.
_CHECK_MESSAGE = re.compile(r"(?:_EquinoxRuntimeError|JaxRuntimeError): (?!INTERNAL)(.+)")
# Limits on the iterations of while loops, which need not end on a generated input.
NO_LIMIT, _FIRST_LIMIT, _LAST_LIMIT = 2**31 - 1, 2**10, 2**22
_GROWTH, _SPARE_ITERATIONS = 8, 100
_MAX_SECONDS_TO_RETRY = 2.0
_NOT_ENDED = "a while loop has not ended in JAX after {} iterations"


class FailedCheck(InputError):
    """The model's own run-time check refuses these inputs."""


class EndlessLoop(InputError):
    """A while loop has not ended within its limit of iterations."""


class JaxRun(NamedTuple):
    """The result of one call in JAX."""

    outputs: Feeds
    reached: frozenset[Branch]
    iterations: int  # Of all while loops. At the limit that was set, the outputs are unfinished.
    seconds: float  # On the clock, or of all cores together if that is more.


def iteration_limit(usual: int) -> int:
    """The iterations to allow on inputs like one that took `usual` iterations."""
    return min(_GROWTH * usual + _SPARE_ITERATIONS, NO_LIMIT)


class Reference:
    """Runs one entry in JAX, compiling it once for each set of shapes. Feeds include the state."""

    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        self.weights: Sequence[ArrayLike] = entry.parameters.arrays
        # The most that any sample has taken, by which the limits on other runs are set.
        self.iterations, self.run_seconds, self.compile_seconds = 0, 0.0, 0.0
        self._programs: dict[tuple[tuple[int, ...], ...], _Program] = {}
        self._may_raise_limit = True

    @property
    def branches(self) -> list[Branch]:
        """All the branches of the model, at the shapes that have been run."""
        return list(dict.fromkeys(x for each in self._programs.values() for x in each.branches))

    def run(
        self,
        feeds: Feeds,
        weights: Sequence[ArrayLike] | None = None,
        max_iterations: int = NO_LIMIT,
        noise: Noise | None = None,
    ) -> JaxRun:
        """Run the entry once. With `noise`, each op makes other rounding errors than JAX's."""
        entry, (seed, extreme) = self.entry, noise or Noise(0)
        arrays = [*entry.in_order(feeds), *(weights or self.weights)]
        options = np.int32(max_iterations), np.uint32(seed * 0x9E3779B1 % 2**32), np.bool_(extreme)
        with jax.default_matmul_precision("highest"), _catching_checks():
            program, start = self._program(feeds), time.perf_counter()
            function = program.compiled(noise is not None, arrays, *options)
            self.compile_seconds = max(self.compile_seconds, time.perf_counter() - start)
            start, cpu_start = time.perf_counter(), time.process_time()
            results, (iterations, flags) = function(arrays, *options)
            pairs = zip(results, entry.jaxpr.out_avals)
            outputs = dict(zip(entry.outputs, (np.array(physical_array(*x)) for x in pairs)))
            seconds = max(time.perf_counter() - start, time.process_time() - cpu_start)
        reached = itertools.compress(program.branches, np.asarray(flags))
        return JaxRun(outputs, frozenset(reached), int(iterations), seconds)

    def run_example(self, feeds: Feeds) -> JaxRun:
        """Run a real input, with no limit on its loops."""
        self._may_raise_limit = False
        return self._record_cost(self._run_or_explain(feeds, NO_LIMIT))

    def run_random(self, feeds: Feeds) -> JaxRun:
        """Run a random input, raising the limit on its loops while a run takes little time.

        The limit is not raised once there has been a real input, or an endless loop.
        """
        limit = max(_FIRST_LIMIT, iteration_limit(self.iterations))
        while (result := self._run_or_explain(feeds, limit)).iterations >= limit:
            limit *= _GROWTH
            self._may_raise_limit &= limit <= _LAST_LIMIT and result.seconds < _MAX_SECONDS_TO_RETRY
            if not self._may_raise_limit:
                raise EndlessLoop(_NOT_ENDED.format(result.iterations))
        return self._record_cost(result)

    def run_probe(self, feeds: Feeds) -> JaxRun:
        """Run a probe, whose loops may not take much longer than those of the samples."""
        limit = iteration_limit(self.iterations)
        if (result := self._run_or_explain(feeds, limit)).iterations >= limit:
            raise EndlessLoop(_NOT_ENDED.format(limit))
        self.run_seconds = max(self.run_seconds, result.seconds)
        return result

    def _record_cost(self, result: JaxRun) -> JaxRun:
        self.iterations = max(self.iterations, result.iterations)
        self.run_seconds = max(self.run_seconds, result.seconds)
        return result

    def _run_or_explain(self, feeds: Feeds, max_iterations: int) -> JaxRun:
        """Like `run`, but say why if the user's Python code fails at these sizes."""
        try:
            return self.run(feeds, max_iterations=max_iterations)
        except FailedCheck:
            raise
        except Exception as error:  # The user's code is traced here, and may raise anything.
            sizes = self.entry.sizes_of(feeds)
            if not (cause := edge_sizes.explain_python_branch(self.entry, sizes)):
                raise
            raise InputError(
                f"with {sizes_text(sizes)}, {self.entry.name} is not the function that was traced "
                f"({summary(error):.300}). {cause}"
            ) from error

    def _program(self, feeds: Feeds) -> "_Program":
        if (shapes := tuple(x.shape for x in self.entry.in_order(feeds))) not in self._programs:
            self._programs[shapes] = _Program(_jaxpr_for(self.entry, feeds))
        return self._programs[shapes]


@contextlib.contextmanager
def weights_on_device(references: Sequence[Reference]) -> Iterator[None]:
    """Share one copy of NumPy weights meanwhile, since JAX would make one at every call."""
    arrays = references[0].entry.parameters.arrays
    copies = [jax.device_put(x) if isinstance(x, np.ndarray) else x for x in arrays]
    for reference in references:
        reference.weights = copies
    yield
    for reference in references:
        reference.weights = arrays


def _jaxpr_for(entry: Entry, feeds: Feeds) -> compat.Jaxpr:
    # Python code can take another path for a real size than for a dynamic one, which only a trace
    # at that size shows. And an accelerator multiplies exactly only if asked while tracing.
    if not entry.dynamic_dims and jax.default_backend() == "cpu":
        return entry.jaxpr
    jaxpr, (results, _) = entry.retrace(entry.in_order(feeds))
    if (names := output_names(results)) != entry.own_outputs:
        raise InputError(f"{entry.name} returns {names}, and when traced {entry.own_outputs}")
    return jaxpr


class _Program:
    """A jaxpr of fixed shapes, compiled on first use, with and without rounding noise."""

    def __init__(self, jaxpr: compat.Jaxpr) -> None:
        self._has_branches = interpreter.has_branches(jaxpr)
        self._jaxpr = compat.plain_arrays_only(jaxpr) if self._has_branches else jaxpr
        self._compiled: dict[bool, Function] = {}
        self.branches = list(interpreter.find_branches(self._jaxpr).values())

    def compiled(self, is_noisy: bool, *args: Tree) -> Function:
        """A function from (arrays, max_iterations, seed, extreme) to outputs and `Coverage`."""
        if is_noisy in self._compiled:
            return self._compiled[is_noisy]
        jaxpr = compat.plain_arrays_only(self._jaxpr) if is_noisy else self._jaxpr

        def run(consts: Arrays, arrays: Arrays, max_iterations: jax.Array, *noise: Tree) -> Tree:
            if not (is_noisy or self._has_branches):
                return compat.evaluate_with(jaxpr, consts, arrays), (0, ())
            apply = NoisyRounding(*noise) if is_noisy else None
            return interpreter.interpret(jaxpr, consts, arrays, max_iterations, apply)

        # The constants are arguments, so that no weight is copied into code.
        consts = list(jaxpr.consts)
        function = functools.partial(jax.jit(run).lower(consts, *args).compile(), consts)
        return self._compiled.setdefault(is_noisy, function)


@contextlib.contextmanager
def _catching_checks() -> Iterator[None]:
    """Turn a model's own refusal into `FailedCheck`, without the traceback that JAX logs."""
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
