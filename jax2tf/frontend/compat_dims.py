"""Recording where Python code compares a dynamic dimension.

JAX answers `t == 1` with False for a free `t`, so the trace holds one path of two.
"""

import contextlib
import os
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

_MACHINERY = (
    os.path.dirname(jax.__file__) + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
)
_equals, _hash = _DimExpr.__eq__, _DimExpr.__hash__
_MOST_KEYS = 16


class Comparison(NamedTuple):
    """Two sizes that were taken to differ, as text, and the line that asked."""

    left: str
    right: str
    source: str


_FOUND: ContextVar[list[Comparison] | None] = ContextVar("comparisons", default=None)
_LOCK = threading.Lock()
_recorders = 0
# Part of the key of JAX's caches, in which a `jit` would find a trace whose comparisons are lost.
_RECORDING = jax.make_user_context()


def _asker() -> FrameType | None:
    """The frame that called the hook, unless it is JAX's or ours."""
    frame = sys._getframe(2)
    is_recorded = _FOUND.get() is not None and not frame.f_code.co_filename.startswith(_MACHINERY)
    return frame if is_recorded else None


def _record(frame: FrameType, dim: Dim, other: object) -> None:
    if (found := _FOUND.get()) is not None and isinstance(other, Integral | _DimExpr):
        source = f"{frame.f_code.co_filename}:{frame.f_lineno}"
        found.append(Comparison(str(dim), str(other), source))


def _eq(dim: Dim, other: object) -> bool:
    if not (is_equal := _equals(dim, other)) and (frame := _asker()):
        _record(frame, dim, other)
    return is_equal


def _ne(dim: Dim, other: object) -> bool:
    if not (is_equal := _equals(dim, other)) and (frame := _asker()):
        _record(frame, dim, other)
    return not is_equal


def _bool(dim: Dim) -> bool:
    if frame := _asker():
        _record(frame, dim, 0)
    return True


def _hashed(dim: Dim) -> int:
    """A look-up in a set or a dict compares nothing, so the keys are read from the frame."""
    if frame := _asker():
        code = frame.f_code
        named = (frame.f_globals.get(name) for name in code.co_names)
        for value in (*code.co_consts, *named, *frame.f_locals.values()):
            if isinstance(value, dict | set | frozenset) and len(value) <= _MOST_KEYS:
                for key in (key for key in value if type(key) is int):
                    _record(frame, dim, key)
    return _hash(dim)


_HOOKS = {"__eq__": _eq, "__ne__": _ne, "__bool__": _bool, "__hash__": _hashed}
_ORIGINALS = {name: vars(_DimExpr).get(name) for name in _HOOKS}


@contextlib.contextmanager
def recording_comparisons(free: Sequence[Dim]) -> Iterator[list[Comparison]]:
    """The hooks change no answer, and are there only while some thread records."""
    global _recorders
    found: list[Comparison] = []
    if not free:
        yield found
        return
    token = _FOUND.set(found)
    with _LOCK:
        _recorders += 1
        for name, hook in _HOOKS.items():
            setattr(_DimExpr, name, hook)
    try:
        with _RECORDING(object()):
            yield found
    finally:
        _FOUND.reset(token)
        with _LOCK:
            _recorders -= 1
            for name, original in () if _recorders else _ORIGINALS.items():
                setattr(_DimExpr, name, original) if original else delattr(_DimExpr, name)
