"""Finding the user's line behind an equation."""

from __future__ import annotations

import functools
import os
import re
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType
from typing import Any  # noqa: TID251

import jax
from jax.extend.core import JaxprEqn

JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep
OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_CALL_TF = os.path.join(OUR_FOLDER, "interop", "calling_tf.py")
_Traceback = Any
_LIBRARIES = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib"))


@dataclass(slots=True)
class Source:
    """Where an equation came from. `str()` gives the user's "file:line", and is costly."""

    traceback: _Traceback
    caller: Source | None
    name_stack: object = ""

    @classmethod
    def of(cls, equation: JaxprEqn, caller: Source | None = None) -> Source:
        return cls(equation.source_info.traceback, caller, equation.source_info.name_stack)

    def _frames(self) -> Iterator[tuple[str, int]]:
        """Yield (file, line) for the frames outside JAX, innermost first."""
        for frame in self.traceback.frames if self.traceback else ():
            if frame.file_name == _CALL_TF:
                continue
            if frame.file_name.startswith(OUR_FOLDER):
                break  # What lies beyond called the converter, not the primitive.
            if not frame.file_name.startswith((JAX_FOLDER, "<frozen")):
                yield frame.file_name, frame.line_num
        if self.caller:
            yield from self.caller._frames()

    def scope(self) -> str:
        """JAX's named scopes around the equation, as in "encoder/Dense_0"; or NNX's classes."""
        own = str(self.name_stack) or "/".join(self._nnx_classes())
        return "/".join(filter(None, [self.caller.scope() if self.caller else "", own]))

    def _nnx_classes(self) -> list[str]:
        if self.caller or not self.traceback or "flax.nnx" not in sys.modules:
            return []
        called = (x for x in self.traceback.raw_frames()[0] if x.co_name == "__call__")
        return [*filter(None, map(_nnx_class, called))][::-1]

    def __str__(self) -> str:
        frames = list(self._frames())
        users = [(file, line) for file, line in frames if not file.startswith(_LIBRARIES)]
        return next((f"{file}:{line}" for file, line in users + frames), "")


@functools.lru_cache(1024)
def _nnx_class(method: CodeType) -> str:
    """The name of the NNX module that has this method, or "" if it is another class's."""
    owner = method.co_qualname.rpartition(".")[0].rpartition(".")[2]
    return owner if owner in _class_names(sys.modules["flax.nnx"].Module) else ""


def _class_names(base: type) -> set[str]:
    return {base.__name__}.union(*map(_class_names, base.__subclasses__()))


def scope_of(source: object) -> str:
    """The named scope of a node's source, in the characters that every format allows in a name."""
    scope = source.scope() if isinstance(source, Source) else ""
    return re.sub(r"[^A-Za-z0-9_./-]+", "_", scope).lstrip("_-/")
