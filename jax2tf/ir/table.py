"""Functions by the op that they handle: a backend's rules, or decompositions."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, KeysView
from dataclasses import dataclass
from typing import Any, TypeVar  # noqa: TID251

from jax2tf.ir.graph import Node
from jax2tf.ir.target import Condition, Target

# A rule or a decomposition, whose keyword parameters are those of its op.
AnyFunction = Callable[..., Any]
Function = TypeVar("Function", bound=AnyFunction)


@dataclass(frozen=True, eq=False)
class Handler:
    function: AnyFunction
    when: Condition | None = None


class Table:
    """Handlers by op. Of those for one op, the last that was added is tried first."""

    def __init__(self, *parts: Table) -> None:
        self._handlers: dict[str, list[Handler]] = {}
        for part in parts:
            for op, handlers in part._handlers.items():
                self._handlers[op] = handlers + self[op]

    def add(self, op: str, *, when: Condition | None = None) -> Callable[[Function], Function]:
        def register(function: Function) -> Function:
            self._handlers[op] = [Handler(function, when), *self[op]]
            return function

        return register

    @property
    def ops(self) -> KeysView[str]:
        return self._handlers.keys()

    def __getitem__(self, op: str) -> list[Handler]:
        return self._handlers.get(op, [])

    def matching(self, node: Node, target: Target) -> Iterator[AnyFunction]:
        for handler in self[node.op]:
            if handler.when is None or handler.when(node, target):
                yield handler.function


@functools.cache
def keywords(function: AnyFunction) -> frozenset[str]:
    """The names of a function's parameters."""
    return frozenset(inspect.signature(function).parameters)
