"""Recording where Python code compares a dynamic dimension.

JAX answers `t == 1` with False for a dynamic `t`, so the trace holds one path of two. Verification
then runs the export at sizes that make each recorded comparison true.
"""

import contextlib
import sys
import threading
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from numbers import Integral
from types import FrameType
from typing import NamedTuple

import jax
from jax._src.export.shape_poly import _DimExpr

from jax2tf.dims import Dim
from jax2tf.frontend.source import JAX_FOLDER, OUR_FOLDER

_equals, _hash = _DimExpr.__eq__, _DimExpr.__hash__
_MAX_KEYS = 16


class Comparison(NamedTuple):
    """Two sizes that compared unequal while tracing, as text, and the line that compared them."""

    left: str
    right: str
    source: str


_COMPARISONS: ContextVar[list[Comparison] | None] = ContextVar("comparisons", default=None)
_LOCK = threading.Lock()
_recorders = 0
# Part of the key of JAX's caches, so that a `jit` is traced again and its comparisons are seen.
_RECORDING = jax.make_user_context()


def _user_frame() -> FrameType | None:
    """The frame that called the hook, if it is being recorded and is neither JAX's nor ours."""
    frame = sys._getframe(2)
    is_internal = frame.f_code.co_filename.startswith((JAX_FOLDER, OUR_FOLDER))
    return None if is_internal or _COMPARISONS.get() is None else frame


def _record(frame: FrameType, dim: Dim, other: object) -> None:
    if (found := _COMPARISONS.get()) is not None and isinstance(other, Integral | _DimExpr):
        source = f"{frame.f_code.co_filename}:{frame.f_lineno}"
        found.append(Comparison(str(dim), str(other), source))


def _recording_eq(dim: Dim, other: object) -> bool:
    if not (is_equal := _equals(dim, other)) and (frame := _user_frame()):
        _record(frame, dim, other)
    return is_equal


def _recording_ne(dim: Dim, other: object) -> bool:
    if not (is_equal := _equals(dim, other)) and (frame := _user_frame()):
        _record(frame, dim, other)
    return not is_equal


def _recording_bool(dim: Dim) -> bool:
    if frame := _user_frame():
        _record(frame, dim, 0)
    return True


def _recording_hash(dim: Dim) -> int:
    """Record the frame's integer keys, since a look-up in a set or a dict calls no `__eq__`."""
    if frame := _user_frame():
        code = frame.f_code
        named = (frame.f_globals.get(name) for name in code.co_names)
        for value in (*code.co_consts, *named, *frame.f_locals.values()):
            if isinstance(value, dict | set | frozenset) and len(value) <= _MAX_KEYS:
                for key in (key for key in value if type(key) is int):
                    _record(frame, dim, key)
    return int(_hash(dim))


_HOOKS = {
    "__eq__": _recording_eq,
    "__ne__": _recording_ne,
    "__bool__": _recording_bool,
    "__hash__": _recording_hash,
}
_ORIGINALS = {name: vars(_DimExpr).get(name) for name in _HOOKS}


@contextlib.contextmanager
def recording_comparisons(dynamic_dims: Sequence[Dim]) -> Iterator[list[Comparison]]:
    """Yield a list that fills with this thread's comparisons of dynamic dimensions.

    The hooks change no result, and are installed only while some thread records.
    """
    global _recorders
    found: list[Comparison] = []
    if not dynamic_dims:
        yield found
        return
    token = _COMPARISONS.set(found)
    with _LOCK:
        _recorders += 1
        for name, hook in _HOOKS.items():
            setattr(_DimExpr, name, hook)
    try:
        with _RECORDING(object()):
            yield found
    finally:
        _COMPARISONS.reset(token)
        with _LOCK:
            _recorders -= 1
            for name, original in () if _recorders else _ORIGINALS.items():
                setattr(_DimExpr, name, original) if original else delattr(_DimExpr, name)
