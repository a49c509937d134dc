"""What the sweeps of primitives and of functions share: their results, worker and runtimes."""

import argparse
import functools
import gc
import json
import multiprocessing
import os
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import NamedTuple, Self, TypeVar

import jax

from jax2tf.backends.micro.runtime import MicroRuntime
from jax2tf.backends.onnx.runtime import OnnxRuntime
from jax2tf.backends.tfjs.runtime import TfjsRuntime
from jax2tf.backends.tflite.runtime import LiteRt

SMALL_RUNTIMES = ("tfjs", "tflite")
FORMATS = ("savedmodel", *SMALL_RUNTIMES, "onnx")
MICRO = "micro"
VERDICTS = ("ok", "refused", "wrong", "crashed")

# A verdict and its detail.
Outcome = tuple[str, str]
DIED: Outcome = ("crashed", "the process died or hung")
T = TypeVar("T")

tfjs = functools.cache(lambda: TfjsRuntime(timeout=60))
litert = functools.cache(LiteRt)
micro = functools.cache(MicroRuntime)
onnx_runtime = functools.cache(OnnxRuntime)


class Result(NamedTuple):
    target: str
    group: str
    name: str
    # One of VERDICTS, or "skipped" where JAX itself cannot run the case.
    verdict: str
    detail: str = ""
    jax: str = ""
    # How it was run or chosen, where that can differ.
    mode: str = ""


def new_result(target: str, group: str, name: str, outcome: Outcome, mode: str = "") -> Result:
    verdict, detail = outcome
    one_line = " ".join(detail.split())[:600]
    return Result(target, group, name, verdict, one_line, jax.__version__, mode)


def read_results(paths: Iterable[Path]) -> list[Result]:
    """Reads files of JSON lines. Of several results for a case and target, the last counts."""
    lines = [line for path in paths for line in path.read_text().splitlines()]
    results = [Result(**json.loads(line)) for line in lines]
    return list({(result.target, result.name): result for result in results}.values())


def summary(results: Iterable[Result]) -> str:
    counts = Counter(result.verdict for result in results)
    tried = sum(counts[verdict] for verdict in VERDICTS)
    others = ", ".join(f"{counts[verdict]} {verdict}" for verdict in VERDICTS[1:])
    return f"{counts['ok']}/{tried} ok ({counts['ok'] / max(tried, 1):.1%}), {others}"


def _call_and_collect(function: Callable[..., T], *args: object) -> T:
    result = function(*args)
    gc.collect()
    gc.freeze()  # A full collection would otherwise walk all of TensorFlow and JAX each time.
    return result


class Worker:
    """A process that runs the cases. It is replaced when a runtime kills it."""

    def __init__(self) -> None:
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
        self._start()

    def _start(self) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown()

    def call(self, function: Callable[..., T], *args: object) -> T | None:
        """Returns `function(*args)`, or None if the process dies."""
        try:
            return self._pool.submit(_call_and_collect, function, *args).result()
        except BrokenProcessPool:
            self._start()
            return None


def new_parser(description: str | None) -> argparse.ArgumentParser:
    """A parser with the options that every sweep has."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--output", type=Path, help="the file to which results are added")
    parser.add_argument("--retry", action="store_true", help="run again what is not ok in --output")
    parser.add_argument("--sample", type=int, metavar="N", help="at most N cases for each target")
    parser.add_argument("--seed", type=int, default=0)
    return parser


def score(
    run: Callable[[argparse.Namespace, set[tuple[str, str]]], Iterable[Result]],
    options: argparse.Namespace,
    is_fault: Callable[[Result], bool],
) -> int:
    """Runs a sweep, adds to `options.output`, prints faults and totals, and returns the status.

    `run` gets the options, and the pairs of target and name that an earlier run has done.
    """
    path, targets = options.output, options.targets
    known = read_results([path]) if path and path.exists() else []
    results = {(result.target, result.name): result for result in known}
    done = {case for case, result in results.items() if result.verdict == "ok" or not options.retry}
    with open(path or os.devnull, "a") as output:
        for result in run(options, done):
            results[result.target, result.name] = result
            print(json.dumps(result._asdict()), file=output, flush=True)
            if is_fault(result):
                text = f"{result.verdict}, {result.target}: {result.name}\n    {result.detail}"
                print(text, flush=True)
    scored = [result for result in results.values() if result.target in targets]
    for target in targets:
        print(f"{target}: {summary(result for result in scored if result.target == target)}")
    return int(any(map(is_fault, scored)))
