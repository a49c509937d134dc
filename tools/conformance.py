"""Scores jax2tf on the primitive test cases that ship inside the jax wheel.

    python tools/conformance.py plain xla native --output results.jsonl
    python tools/conformance.py savedmodel tfjs tflite onnx --per-group 5
    python tools/conformance.py tflite-exact --group gather sort --shard 1/4

plain, xla and native are the modes of `convert`. The formats are written with `export`'s defaults,
and tfjs-exact and tflite-exact with assume_finite=False. TF.js, TFLite and Micro get the float32,
int32 and bool cases, and ONNX those of the dtypes that ONNX Runtime has.

A case is ok; refused (an UnsupportedError while converting); wrong (another value, shape or dtype
than JAX's); or crashed (any other error, or the death of the process). The exit status is 1 if any
case is wrong or crashed.

Results are JSON lines, so the files of several shards are merged by joining them. A run that is
given an existing --output goes on where that one stopped.
"""

import argparse
import faulthandler
import functools
import random
import re
import sys
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import sweep
from conformance_comparison import Arrays, difference
from sweep import FORMATS, MICRO, SMALL_RUNTIMES, Outcome, Result

import jax2tf
from jax2tf.backends.common.interface import Settings
from jax2tf.backends.selection import format_named
from jax2tf.frontend.entry import Entry
from jax2tf.frontend.parameters import Parameters

MODES: dict[str, dict[str, Any]] = {
    "plain": {"enable_xla": False},
    "xla": {},
    "native": {"native_serialization": True},
}
EXACT = tuple(f"{to}-exact" for to in SMALL_RUNTIMES)
TARGETS = (*MODES, *FORMATS, *EXACT, MICRO)

# For a target that is not tried on every case: the dtypes of those that it gets.
_DTYPES = {
    **dict.fromkeys((*SMALL_RUNTIMES, *EXACT, MICRO), re.compile("float32|int32|bool")),
    "onnx": re.compile("float(16|32|64)|u?int(8|16|32|64)|bool"),
}
_SECONDS_PER_CASE = 120


class Case(NamedTuple):
    name: str
    group: str
    dtype: str


# Running a case. This happens in a worker process, which a runtime may kill.


@functools.cache
def _harnesses() -> dict[str, Any]:
    from jax._src.internal_test_util.test_harnesses import all_harnesses

    warnings.simplefilter("ignore")
    found: dict[str, Any] = {}
    for harness in all_harnesses:
        if harness.filter(device_under_test="cpu"):
            name = harness.fullname
            while name in found:
                name += "'"
            found[name] = harness
    return found


def _cases() -> list[Case]:
    return [Case(n, h.group_name, np.dtype(h.dtype).name) for n, h in sorted(_harnesses().items())]


@functools.lru_cache(maxsize=1)
def _jax_answer(name: str) -> tuple[Arrays, Arrays]:
    harness = _harnesses()[name]
    arguments = list(map(np.asarray, harness.dyn_args_maker(np.random.RandomState(0))))
    return arguments, list(map(np.asarray, jax.tree.leaves(jax.jit(harness.dyn_fun)(*arguments))))


def _on_tensorflow(mode: str, fn: Any, arguments: Arrays) -> dict[str, Arrays]:
    import tensorflow as tf

    tensors = list(map(tf.constant, arguments))
    converted = jax2tf.convert(fn, **MODES[mode])
    traced = tf.function(converted, autograph=False, jit_compile=mode != "plain")
    function = traced.get_concrete_function(*tensors)
    if mode == "plain":
        graph = function.graph.as_graph_def()
        nodes = [*graph.node, *(node for f in graph.library.function for node in f.node_def)]
        if foreign := {n.op for n in nodes if n.op.startswith("Xla") or "PyFunc" in n.op}:
            raise RuntimeError(f"a plain graph holds {sorted(foreign)}")
    return {mode: [np.asarray(x.numpy()) for x in jax.tree.leaves(function(*tensors))]}


def _exported(target: str, fn: Any, arguments: Arrays) -> dict[str, Arrays]:
    """The results on each runtime, of a file that `export`'s backend writes without verifying."""
    feeds = {f"x{i}": x for i, x in enumerate(arguments)} or {"unused": np.zeros(1, np.float32)}
    signature = jax2tf.Signature(lambda _, *xs: jax.tree.leaves(fn(*xs[: len(arguments)])), feeds)
    entry = Entry("serving_default", signature, Parameters(None))
    to = target.removesuffix("-exact")
    backend = format_named(to).load(Settings() if to == target else Settings(assume_finite=False))
    if obstacles := backend.obstacles(entry):
        raise jax2tf.UnsupportedError(to, obstacles)
    feeds = {name: np.asarray(x, entry.inputs[name][1]) for name, x in feeds.items()}
    feeds = backend.as_stored(entry, feeds)
    with tempfile.TemporaryDirectory() as folder:
        backend.write([entry], (), path := Path(folder, f"case.{to}"))
        if to == "tflite":
            runs = {"LiteRT": sweep.litert().run(path, entry.name, feeds)}
        elif to == "onnx":
            runs = {"ONNX Runtime": sweep.onnx_runtime().run(path, feeds)}
        elif to == MICRO:
            runs = {"TFLite Micro": sweep.micro().run(path, feeds)}
        elif to == "tfjs":
            runs = {name: sweep.tfjs().run(path, feeds, name) for name in ("cpu", "wasm")}
        else:
            with backend.runtimes(path) as runtimes:
                runs = {name: runtime.run(entry, feeds) for name, runtime in runtimes.items()}

    def in_jaxs_dtype(x: np.ndarray, name: str) -> np.ndarray:
        """Casts a stored dtype back, unless that would hide an integer that is out of its range."""
        dtype, stored = entry.outputs[name][1], backend.ports(entry).outputs[name][1]
        narrow = x.astype(dtype)
        fits = dtype.kind not in "iu" or dtype.itemsize == 4 or np.array_equal(narrow, x)
        return narrow if fits and x.dtype == stored else x

    return {
        where: [in_jaxs_dtype(outputs[name], name) for name in entry.outputs]
        for where, outputs in runs.items()
    }


def _outcome(name: str, target: str) -> Outcome:
    harness = _harnesses()[name]
    try:
        arguments, want = _jax_answer(name)
    except Exception as error:
        return "skipped", f"JAX cannot run it: {error}"
    try:
        run = _on_tensorflow if target in MODES else _exported
        answers = run(target, harness.dyn_fun, arguments)
    except jax2tf.UnsupportedError as error:
        return "refused", "; ".join(dict.fromkeys(each.reason for each in error.obstacles))
    except Exception as error:
        return "crashed", f"{type(error).__name__}: {error}"
    for where, got in answers.items():
        if text := difference(harness, got, want):
            return "wrong", f"on {where}, {text}"
    return "ok", ""


def _outcome_in_time(name: str, target: str) -> Outcome:
    faulthandler.dump_traceback_later(_SECONDS_PER_CASE, exit=True)
    outcome = _outcome(name, target)
    faulthandler.cancel_dump_traceback_later()
    return outcome


# Choosing the cases.


def choose(cases: Sequence[Case], target: str, options: argparse.Namespace) -> list[Case]:
    groups = defaultdict(list)
    for case in cases:
        wanted = not options.group or case.group in options.group
        if wanted and (target not in _DTYPES or _DTYPES[target].fullmatch(case.dtype)):
            groups[case.group].append(case)
    rng = random.Random(options.seed)
    chosen = [
        case
        for members in groups.values()
        for case in rng.sample(members, min(len(members), options.per_group or len(members)))
    ]
    chosen = rng.sample(chosen, min(len(chosen), options.sample or len(chosen)))
    shard, shards = options.shard
    return sorted(chosen)[shard - 1 :: shards]


def _sampling_flags(options: argparse.Namespace) -> str:
    """The flags that drew a sample of the cases, if any did."""
    limits = {"--per-group": options.per_group, "--sample": options.sample}
    flags = [f"{flag} {limit}" for flag, limit in limits.items() if limit]
    return " ".join([*flags, f"--seed {options.seed}"]) if flags else ""


def run(options: argparse.Namespace, done: set[tuple[str, str]]) -> Iterator[Result]:
    with sweep.Worker() as worker:
        cases = worker.call(_cases)
        if unknown := set(options.group or ()) - {case.group for case in cases}:
            sys.exit(f"JAX has no cases in the groups {sorted(unknown)}")
        jobs = [(c, target) for target in options.targets for c in choose(cases, target, options)]
        # Sorted by case, so that JAX's answer serves every target.
        for case, target in sorted(jobs):
            if (target, case.name) in done:
                continue
            outcome = worker.call(_outcome_in_time, case.name, target) or sweep.DIED
            yield sweep.new_result(target, case.group, case.name, outcome, _sampling_flags(options))


def _shard(text: str) -> tuple[int, int]:
    shard, shards = map(int, text.split("/"))
    if not 1 <= shard <= shards:
        raise argparse.ArgumentTypeError("shards count from 1/N to N/N")
    return shard, shards


def main() -> int:
    parser = sweep.new_parser(__doc__)
    parser.add_argument("targets", nargs="+", choices=TARGETS)
    parser.add_argument("--group", nargs="+", help="only these groups of cases")
    parser.add_argument("--per-group", type=int, metavar="N", help="at most N cases of each group")
    parser.add_argument("--shard", type=_shard, default=(1, 1), metavar="K/N")
    return sweep.score(run, parser.parse_args(), lambda x: x.verdict in ("wrong", "crashed"))


if __name__ == "__main__":
    sys.exit(main())
