"""Rules (a node as TensorFlow ops) and decompositions (a node as other JAX primitives)."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from jax2tf.ir.graph import Node
    from jax2tf.targets import Target

    Condition = Callable[[Node, Target], bool]

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Handler:
    function: Callable[..., Any]
    when: Condition | None = None
    needs: str | None = None

    def applies(self, node: Node, target: Target) -> bool:
        return self.when is None or self.when(node, target)


# The handler registered last is tried first, so that a user's own wins over a built-in one.
RULES: defaultdict[str, list[Handler]] = defaultdict(list)
DECOMPOSITIONS: defaultdict[str, list[Handler]] = defaultdict(list)


def rule(
    primitive: str, *, needs: str | None = None, when: Condition | None = None
) -> Callable[[Function], Function]:
    """Register `function(ctx, *tensors, **params)` as the TensorFlow form of a primitive.

    `needs` names the TensorFlow op that does the work. The rule is used only for targets and
    dtypes that have that op; operands of other dtypes are widened for it.
    """

    def register(function: Function) -> Function:
        RULES[primitive].insert(0, Handler(function, when, needs))
        return function

    return register


def decomposition(
    primitive: str, *, when: Condition | None = None
) -> Callable[[Function], Function]:
    """Register `function(*arrays, **params)`, written in JAX, as a primitive's meaning.

    It is used where no rule applies, and may return `NotImplemented` to decline a case.
    """

    def register(function: Function) -> Function:
        DECOMPOSITIONS[primitive].insert(0, Handler(function, when))
        return function

    return register
