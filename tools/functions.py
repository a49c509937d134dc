"""Exports each public function of jax.numpy, jax.nn, jax.scipy, jax.image and jax.random.

    python tools/functions.py savedmodel tfjs tflite onnx --output functions.jsonl
    python tools/functions.py tflite --match "linalg|fft" --static

Each goes through `export` with its defaults. The file is then run on other data, of another size
where a dimension is dynamic, and compared with JAX. A function is ok; refused (an UnsupportedError
or an InputError); wrong (a VerificationError, or another answer than JAX's); or crashed (any other
error, or the death of the process). The exit status is 1 if any is wrong, crashed or has no case.

Several functions share an export, which is taken apart if it fails. A run that is given an existing
--output goes on where that one stopped.
"""

import argparse
import faulthandler
import functools
import itertools
import random
import re
import sys
import tempfile
import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import sweep
from function_cases import CALLS, INPUTS, LEFT_OUT, inputs_of, public_functions
from jax.extend.core import jaxprs_in_params
from sweep import Outcome, Result

import jax2tf
from jax2tf.frontend.compat import plain_arrays_only

NO_CASE = "it has no case in tools/function_cases.py"
_SIZE, _DRAWS = 7, 3
_MOST_FUNCTIONS, _MOST_EQUATIONS = 30, 1500
_DRAWING, _EQUATIONS_IN_A_DRAW = ("random_bits", "random_split", "random_gamma"), 60
# Export's own tolerance for each value, and for values near zero a share of the largest.
_RELATIVE, _OF_THE_LARGEST, _LARGEST = 1e-3, 1e-5, 100

Arrays = dict[str, np.ndarray]
_functions = functools.cache(public_functions)


def _inputs(names: Sequence[str]) -> list[str]:
    return sorted({x for name in names for x in inputs_of(CALLS[name])})


def _label(name: str) -> str:
    return name.replace(".", "_")


def _real_parts(y: Any) -> list[Any]:
    """Splits complex numbers and unwraps keys, which only a SavedModel can return."""
    y = jax.numpy.asarray(y)
    if jax.dtypes.issubdtype(y.dtype, jax.dtypes.prng_key):
        return [jax.random.key_data(y)]
    return [y.real, y.imag] if y.dtype.kind == "c" else [y]


def _combined(names: Sequence[str]) -> Callable[..., dict[str, Any]]:
    """One model that calls each of these functions."""

    def fn(_: None, *arrays: Any) -> dict[str, Any]:
        given, outputs = dict(zip(_inputs(names), arrays)), {}
        for name in names:
            result = CALLS[name](_functions()[name], *map(given.get, inputs_of(CALLS[name])))
            parts = (part for y in jax.tree.leaves(result) for part in _real_parts(y))
            outputs |= {f"{_label(name)}__{n}": y for n, y in enumerate(parts)}
        return outputs

    return fn


def _shape(name: str, size: Any) -> tuple[Any, ...]:
    return tuple(size if n == "b" else n for n in INPUTS[name].shape)


def _random_input(name: str, draw: int) -> np.ndarray:
    rng = np.random.default_rng([draw, zlib.crc32(name.encode())])
    return np.asarray(INPUTS[name].draw(rng, _shape(name, _SIZE)), INPUTS[name].dtype)


def _size_of(jaxpr: Any) -> int:
    inner = (x for each in jaxpr.eqns for x in jaxprs_in_params(each.params))
    draws = sum(each.primitive.name in _DRAWING for each in jaxpr.eqns)
    return len(jaxpr.eqns) + _EQUATIONS_IN_A_DRAW * draws + sum(map(_size_of, inner))


def _count_equations(name: str, size: Any) -> int | Exception:
    """The number of equations in a function's call, or the error if JAX cannot trace it."""
    specs = [jax.ShapeDtypeStruct(_shape(x, size), INPUTS[x].dtype) for x in _inputs([name])]
    try:
        return _size_of(plain_arrays_only(jax.make_jaxpr(_combined([name]))(None, *specs)).jaxpr)
    except Exception as error:
        return error


def difference(got: np.ndarray, want: np.ndarray) -> str | None:
    """How `got` differs from JAX's answer, if it does."""
    if got.shape != want.shape:
        return f"the shape {got.shape} instead of {want.shape}"
    if want.dtype.kind in "biu":
        # TF.js holds the bits of a uint32 in an int32.
        differs = (got.astype(want.dtype) if want.dtype == np.uint32 else got) != want
    else:
        got, want = got.astype(np.float64), want.astype(np.float64)
        largest = min(np.abs(want[np.isfinite(want)]).max(initial=0), _LARGEST)
        differs = ~np.isclose(got, want, _RELATIVE, _OF_THE_LARGEST * largest, equal_nan=True)
    if not differs.any():
        return None
    share = f"{differs.sum()} of {differs.size} differ"
    return f"{share}: {got[differs][:4]} instead of {want[differs][:4]}"


def _runners(to: str, path: Path) -> dict[str, Callable[[Arrays], Arrays]]:
    if to == "tflite":
        return {"LiteRT": lambda feeds: sweep.litert().run(path, "serving_default", feeds)}
    if to == "onnx":
        return {"ONNX Runtime": functools.partial(sweep.onnx_runtime().run, path)}
    if to == sweep.MICRO:
        return {"TFLite Micro": functools.partial(sweep.micro().run, path)}
    if to == "tfjs":
        return {x: functools.partial(sweep.tfjs().run, path, backend=x) for x in ("cpu", "wasm")}
    import tensorflow as tf

    model = tf.saved_model.load(str(path))

    def run(feeds: Arrays) -> Arrays:
        results = model.signatures["serving_default"](**jax.tree.map(tf.constant, feeds))
        return {name: np.asarray(y) for name, y in results.items()}

    return {"TensorFlow": run}


def _differences(names: Sequence[str], to: str, size: int | str, seconds: float) -> dict[str, str]:
    """Exports the functions together, and describes each whose answer is not JAX's."""
    fn, inputs, found = _combined(names), _inputs(names), {}
    specs = {x: f"{INPUTS[x].dtype}[{','.join(map(str, _shape(x, size)))}]" for x in inputs}

    def restart_timeout(step: str = "") -> None:
        faulthandler.dump_traceback_later(seconds, exit=True)

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"model.{to}")
        jax2tf.export(fn, None, path, inputs=specs, to=to, progress=restart_timeout)
        restart_timeout()
        runners, oracle = _runners(to, path), jax.jit(fn)
        for draw in range(_DRAWS):
            feeds = {x: _random_input(x, draw) for x in inputs}
            wanted = jax.tree.map(np.asarray, oracle(None, *feeds.values()))
            for where, run in runners.items():
                for output, got in run(feeds).items():
                    if text := difference(np.asarray(got), wanted[output]):
                        label, _, place = output.rpartition("__")
                        found[label] = f"on {where}, in result {place}, {text}"
    return {name: found[_label(name)] for name in names if _label(name) in found}


def _outcomes(names: Sequence[str], to: str, size: int | str, seconds: float) -> dict[str, Outcome]:
    """Each function's outcome; an error counts for all of them. Runs in the worker."""
    warnings.simplefilter("ignore")
    try:
        wrong = _differences(names, to, size, seconds)
        return {name: ("wrong", wrong[name]) if name in wrong else ("ok", "") for name in names}
    except jax2tf.UnsupportedError as error:
        outcome = "refused", "; ".join(dict.fromkeys(each.reason for each in error.obstacles))
    except jax2tf.InputError as error:
        outcome = "refused", str(error)
    except jax2tf.VerificationError as error:
        outcome = "wrong", f"VerificationError: {error}"
    except Exception as error:
        outcome = "crashed", f"{type(error).__name__}: {error}"
    finally:
        faulthandler.cancel_dump_traceback_later()
    return dict.fromkeys(names, outcome)


def _result(name: str, to: str, outcome: Outcome, mode: str = "") -> Result:
    return sweep.new_result(to, name.rpartition(".")[0], name, outcome, mode)


def _results(
    worker: sweep.Worker, names: list[str], to: str, mode: str, seconds: float
) -> Iterator[Result]:
    """Exports the functions together, and bisects if the export as a whole fails."""
    size = "b" if mode == "dynamic" else _SIZE
    outcomes = worker.call(_outcomes, names, to, size, seconds) or dict.fromkeys(names, sweep.DIED)
    verdict, detail = outcomes[names[0]]
    if len(names) == 1 or verdict == "ok" or len(set(outcomes.values())) > 1:
        yield from (_result(name, to, outcomes[name], mode) for name in names)
        return
    named_in_error = [name for name in names if f"{_label(name)}__" in detail][:1]
    first = named_in_error or names[: len(names) // 2]
    for part in (first, [name for name in names if name not in first]):
        yield from _results(worker, part, to, mode, seconds)


def _batches(names: Sequence[str], static: bool) -> Iterator[tuple[list[str], str]]:
    """Functions to export together, and "dynamic", "static" or why JAX cannot trace one."""
    (dynamic,) = jax.export.symbolic_shape("b")
    waiting: dict[str, dict[str, int]] = {"dynamic": {}, "static": {}}
    for name in names:
        is_dynamic = not static and any("b" in INPUTS[x].shape for x in _inputs([name]))
        mode, work = "dynamic", _count_equations(name, dynamic) if is_dynamic else None
        if not isinstance(work, int):
            mode, work = "static", _count_equations(name, _SIZE)
        if not isinstance(work, int):
            yield [name], f"JAX cannot trace its case: {work}"
            continue
        batch = waiting[mode]
        if batch and (
            len(batch) == _MOST_FUNCTIONS or sum(batch.values()) + work > _MOST_EQUATIONS
        ):
            yield list(batch), mode
            batch.clear()
        batch[name] = work
    yield from ((list(batch), mode) for mode, batch in waiting.items() if batch)


def run(options: argparse.Namespace, done: set[tuple[str, str]]) -> Iterator[Result]:
    warnings.simplefilter("ignore")
    names = [name for name in _functions() if re.search(options.match, name)]
    for name, to in itertools.product(names, options.targets):
        if name not in CALLS and (to, name) not in done:
            yield _result(name, to, ("skipped", LEFT_OUT.get(name, NO_CASE)))
    names = [name for name in names if name in CALLS]
    if options.sample:
        names = sorted(random.Random(options.seed).sample(names, min(len(names), options.sample)))
    names = [name for name in names if any((to, name) not in done for to in options.targets)]
    with sweep.Worker() as worker:
        for batch, mode in _batches(names, options.static):
            for to in options.targets:
                if not (left := [name for name in batch if (to, name) not in done]):
                    continue
                if mode in ("dynamic", "static"):
                    yield from _results(worker, left, to, mode, options.timeout)
                else:
                    yield _result(left[0], to, ("skipped", mode))


def is_fault(result: Result) -> bool:
    is_missing = result.verdict == "skipped" and result.name not in LEFT_OUT
    return is_missing or result.verdict in ("wrong", "crashed")


def main() -> int:
    parser = sweep.new_parser(__doc__)
    parser.add_argument("targets", nargs="+", choices=(*sweep.FORMATS, sweep.MICRO))
    parser.add_argument("--match", default="", metavar="REGEX", help="only these full names")
    parser.add_argument("--static", action="store_true", help="leave no dimension dynamic")
    parser.add_argument(
        "--timeout", type=float, default=120, help="seconds for a step of an export"
    )
    return sweep.score(run, parser.parse_args(), is_fault)


if __name__ == "__main__":
    sys.exit(main())
