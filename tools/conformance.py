"""Scores jax2tf on the primitive test cases that ship inside the jax wheel.

    python tools/conformance.py plain xla native --output results.jsonl
    python tools/conformance.py savedmodel tfjs tflite --per-group 5
    python tools/conformance.py tflite-exact --group gather sort --shard 1/4

plain, xla and native are the modes of `convert`. savedmodel, tfjs and tflite are written with
`export`'s defaults, and tfjs-exact and tflite-exact with assume_finite=False. TF.js and TFLite get
the float32, int32 and bool cases.

A case is ok; refused (an UnsupportedError while converting); wrong (another value, shape or dtype
than JAX's); or crashed (any other error, or the death of the process). The exit status is 1 if any
case is wrong or crashed.

Results are JSON lines, so the files of several shards are merged by joining them. A run that is
given an existing --output goes on where that one stopped.
"""

import argparse
import faulthandler
import functools
import gc
import json
import multiprocessing
import os
import random
import sys
import tempfile
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

MODES: dict[str, dict[str, Any]] = {
    "plain": {"enable_xla": False},
    "xla": {},
    "native": {"native_serialization": True},
}
SMALL_RUNTIMES = ("tfjs", "tflite")
FORMATS = ("savedmodel", *SMALL_RUNTIMES)
EXACT = tuple(f"{to}-exact" for to in SMALL_RUNTIMES)
TARGETS = (*MODES, *FORMATS, *EXACT)
VERDICTS = ("ok", "refused", "wrong", "crashed")

_SMALL_DTYPES = ("float32", "int32", "bool")
_SECONDS_PER_CASE = 120
_TOLERANCES = {"bfloat16": 4e-2, "float16": 6e-3, "float32": 1e-4, "complex64": 1e-4}
# These iterate or factorise, so their rounding depends on the algorithm.
_ITERATIVE = {
    *("cholesky", "custom_linear_solve", "eig", "eigh", "lu", "qr", "svd", "triangular_solve"),
    *("igamma", "igammac", "random_gamma", "regularized_incomplete_beta"),
}
_ITERATIVE_TOLERANCE = 2e-3

Arrays = list[np.ndarray]


class Case(NamedTuple):
    name: str
    group: str
    dtype: str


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


def read_results(paths: Iterable[Path]) -> list[Result]:
    """Of several results for one case and target, the last counts."""
    lines = [line for path in paths for line in path.read_text().splitlines()]
    results = [Result(**json.loads(line)) for line in lines]
    return list({(result.target, result.name): result for result in results}.values())


def summary(results: Iterable[Result]) -> str:
    counts = Counter(result.verdict for result in results)
    judged = sum(counts[verdict] for verdict in VERDICTS)
    others = ", ".join(f"{counts[verdict]} {verdict}" for verdict in VERDICTS[1:])
    return f"{counts['ok']}/{judged} ok ({counts['ok'] / max(judged, 1):.1%}), {others}"


# Comparing with JAX.


def _adjoint(matrices: np.ndarray) -> np.ndarray:
    return matrices.conj().swapaxes(-1, -2)


def _eig_invariants(params: dict[str, Any], values: np.ndarray, *vectors: np.ndarray) -> Arrays:
    found = [np.sort(values.real), np.sort(values.imag)]
    for position, basis in enumerate(vectors):
        left = position == 0 and params["compute_left_eigenvectors"]
        scaled = basis * (values.conj() if left else values)[..., None, :]
        found.append(scaled @ np.linalg.inv(basis))
    return found


def _ties_in_order(params: dict[str, Any], operands: Arrays) -> Arrays:
    """An unstable sort fixes the order of the keys, and which other elements go with each."""
    axis = params["dimension"]
    order = np.lexsort(operands[::-1], axis)
    return operands[: params["num_keys"]] + [np.take_along_axis(x, order, axis) for x in operands]


def invariants(group: str, params: dict[str, Any], results: Arrays) -> Arrays:
    """What is unique about results that are defined only up to sign, order or ties."""
    if not all(x.size for x in results):
        return results
    if group == "cholesky":
        return [np.tril(results[0])]
    if group == "qr":
        q, r = results[:2]
        return [np.abs(r), q @ r, _adjoint(q) @ q]
    if group == "svd" and len(results) == 3:
        s, u, vh = results
        rank = s.shape[-1]
        product = (u[..., :rank] * s[..., None, :]) @ vh[..., :rank, :]
        return [s, product, _adjoint(u) @ u, vh @ _adjoint(vh)]
    if group == "eigh":
        vectors, values = results
        product = (vectors * values[..., None, :]) @ _adjoint(vectors)
        return [values, product, _adjoint(vectors) @ vectors]
    if group == "eig":
        return _eig_invariants(params, *results)
    if group == "approx_top_k":
        return results[:1]
    if group == "sort" and not params["is_stable"] and len(results) > params["num_keys"]:
        return _ties_in_order(params, results)
    return results


def difference(harness: Any, got: Arrays, want: Arrays) -> str | None:
    """How `got` differs from JAX's answer, if it does."""
    types = [[f"{x.dtype}{list(x.shape)}" for x in side] for side in (got, want)]
    if types[0] != types[1]:
        return f"{types[0]} instead of {types[1]}"
    group = harness.group_name
    try:
        pairs = list(zip(*(invariants(group, harness.params, side) for side in (got, want))))
    except np.linalg.LinAlgError as error:
        return str(error)
    for a, b in pairs:
        if b.dtype.kind in "biu":
            differs = a != b
        else:
            kinds = (b.dtype.name, np.dtype(harness.dtype).name)
            limit = max(_TOLERANCES.get(kind, 1e-9) for kind in kinds)
            limit = max(limit, _ITERATIVE_TOLERANCE) if group in _ITERATIVE else limit
            a, b = (x.astype(np.complex128 if b.dtype.kind == "c" else np.float64) for x in (a, b))
            differs = ~np.isclose(a, b, limit, limit, equal_nan=True)
        if differs.any():
            share = f"{differs.sum()} of {differs.size} differ"
            return f"{share}: {a[differs][:4]} instead of {b[differs][:4]}"
    return None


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
    import jax

    harness = _harnesses()[name]
    arguments = list(map(np.asarray, harness.dyn_args_maker(np.random.RandomState(0))))
    return arguments, list(map(np.asarray, jax.tree.leaves(jax.jit(harness.dyn_fun)(*arguments))))


def _on_tensorflow(mode: str, fn: Any, arguments: Arrays) -> dict[str, Arrays]:
    import jax
    import tensorflow as tf

    import jax2tf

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


@functools.cache
def node() -> Any:
    from jax2tf.backends.tfjs.runtime import Node

    return Node(timeout=_SECONDS_PER_CASE / 2)


@functools.cache
def litert() -> Any:
    from jax2tf.backends.tflite.runtime import LiteRt

    return LiteRt()


def _exported(target: str, fn: Any, arguments: Arrays) -> dict[str, Arrays]:
    """Through export's own writers, without the inputs that export would make up."""
    import jax

    from jax2tf.backends.common.interface import Settings
    from jax2tf.backends.selection import format_named
    from jax2tf.errors import UnsupportedError
    from jax2tf.frontend.entry import Entry, Signature
    from jax2tf.frontend.parameters import Parameters

    feeds = {f"x{i}": x for i, x in enumerate(arguments)} or {"unused": np.zeros(1, np.float32)}
    signature = Signature(lambda _, *xs: jax.tree.leaves(fn(*xs[: len(arguments)])), feeds)
    entry = Entry("serving_default", signature, Parameters(None))
    to = target.removesuffix("-exact")
    backend = format_named(to).load(Settings() if to == target else Settings(assume_finite=False))
    if obstacles := backend.obstacles(entry):
        raise UnsupportedError(to, obstacles)
    feeds = {name: np.asarray(x, entry.inputs[name][1]) for name, x in feeds.items()}
    feeds = backend.as_stored(entry, feeds)
    with tempfile.TemporaryDirectory() as folder:
        backend.write([entry], (), path := Path(folder, "case"))
        if to == "tflite":
            runs = {"LiteRT": litert().run(path, entry.name, feeds)}
        elif to == "tfjs":
            runs = {name: node().run(path, feeds, name) for name in ("cpu", "wasm")}
        else:
            with backend.runtimes(path) as runtimes:
                runs = {name: runtime.run(entry, feeds) for name, runtime in runtimes.items()}

    def uncarried(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """In JAX's dtype, unless that would hide an integer that is out of its range."""
        narrow = x.astype(dtype)
        fits = dtype.kind not in "iu" or dtype.itemsize == 4 or np.array_equal(narrow, x)
        return narrow if fits and x.dtype == backend.target.physical(dtype) else x

    return {
        where: [uncarried(outputs[name], dtype) for name, (_, dtype) in entry.outputs.items()]
        for where, outputs in runs.items()
    }


def _judge(name: str, target: str) -> tuple[str, str]:
    from jax2tf.errors import UnsupportedError

    harness = _harnesses()[name]
    try:
        arguments, want = _jax_answer(name)
    except Exception as error:
        return "skipped", f"JAX cannot run it: {error}"
    try:
        run = _on_tensorflow if target in MODES else _exported
        answers = run(target, harness.dyn_fun, arguments)
    except UnsupportedError as error:
        return "refused", "; ".join(dict.fromkeys(each.reason for each in error.obstacles))
    except Exception as error:
        return "crashed", f"{type(error).__name__}: {error}"
    for where, got in answers.items():
        if text := difference(harness, got, want):
            return "wrong", f"on {where}, {text}"
    return "ok", ""


def _score(case: Case, target: str) -> Result:
    import jax

    faulthandler.dump_traceback_later(_SECONDS_PER_CASE, exit=True)
    verdict, detail = _judge(case.name, target)
    faulthandler.cancel_dump_traceback_later()
    # A full collection would otherwise walk all of TensorFlow and JAX, each time.
    gc.collect()
    gc.freeze()
    detail = " ".join(detail.split())[:400]
    return Result(target, case.group, case.name, verdict, detail, jax.__version__)


# Choosing the cases, and outliving the worker.


def choose(cases: Sequence[Case], target: str, options: argparse.Namespace) -> list[Case]:
    groups = defaultdict(list)
    for case in cases:
        wanted = not options.group or case.group in options.group
        if wanted and (target not in (*SMALL_RUNTIMES, *EXACT) or case.dtype in _SMALL_DTYPES):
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


def _sampling(options: argparse.Namespace) -> str:
    """The flags that drew a sample of the cases, if any did."""
    limits = {"--per-group": options.per_group, "--sample": options.sample}
    flags = [f"{flag} {limit}" for flag, limit in limits.items() if limit]
    return " ".join([*flags, f"--seed {options.seed}"]) if flags else ""


def run(options: argparse.Namespace, known: Sequence[Result]) -> Iterator[Result]:
    """The results of the chosen cases, but for those that `known` settles."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    settled = {(r.name, r.target) for r in known if r.verdict == "ok" or not options.retry}
    start = functools.partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"))
    worker = start()
    try:
        cases = worker.submit(_cases).result()
        if unknown := set(options.group or ()) - {case.group for case in cases}:
            sys.exit(f"JAX has no cases in the groups {sorted(unknown)}")
        jobs = [(c, target) for target in options.targets for c in choose(cases, target, options)]
        # By case, so that JAX's answer serves every target.
        for case, target in sorted(jobs):
            if (case.name, target) in settled:
                continue
            try:
                yield worker.submit(_score, case, target).result()
            except BrokenProcessPool:
                yield Result(target, case.group, case.name, "crashed", "the process died or hung")
                worker = start()
    finally:
        worker.shutdown()


def _shard(text: str) -> tuple[int, int]:
    shard, shards = map(int, text.split("/"))
    if not 1 <= shard <= shards:
        raise argparse.ArgumentTypeError("shards count from 1/N to N/N")
    return shard, shards


def parsed(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """The options, with those by which a run goes on where another stopped."""
    parser.add_argument("--output", type=Path, help="the file to which results are added")
    parser.add_argument("--retry", action="store_true", help="run again what is not ok in --output")
    return parser.parse_args()


def score(
    run: Callable[[list[Result]], Iterable[Result]],
    targets: Sequence[str],
    path: Path | None,
    is_fault: Callable[[Result], bool],
) -> int:
    """Adds to the results in `path`, prints faults and totals, and returns the exit status."""
    known = read_results([path]) if path and path.exists() else []
    results = {(result.target, result.name): result for result in known}
    with open(path or os.devnull, "a") as output:
        for result in run(known):
            results[result.target, result.name] = result
            print(json.dumps(result._asdict()), file=output, flush=True)
            if is_fault(result):
                text = f"{result.verdict}, {result.target}: {result.name}\n    {result.detail}"
                print(text, flush=True)
    scored = [result for result in results.values() if result.target in targets]
    for target in targets:
        print(f"{target}: {summary(result for result in scored if result.target == target)}")
    return int(any(map(is_fault, scored)))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("targets", nargs="+", choices=TARGETS)
    parser.add_argument("--group", nargs="+", help="only these groups of cases")
    parser.add_argument("--per-group", type=int, metavar="N", help="at most N cases of each group")
    parser.add_argument("--sample", type=int, metavar="N", help="at most N cases for each target")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shard", type=_shard, default=(1, 1), metavar="K/N")
    options = parsed(parser)
    mode = _sampling(options)
    return score(
        lambda known: (result._replace(mode=mode) for result in run(options, known)),
        options.targets,
        options.output,
        lambda result: result.verdict in ("wrong", "crashed"),
    )


if __name__ == "__main__":
    sys.exit(main())
