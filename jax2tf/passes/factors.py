"""Following the elements of a value back through views that split, merge and repeat its axes.

Each axis is a product of factors, like the letters of an einsum. Where a reshape cuts through a
factor, that is split, in every value that has it.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jax2tf import dims
from jax2tf.ir.builder import Builder
from jax2tf.ir.graph import Value


@dataclass(eq=False)
class Factor:
    size: int
    parts: tuple[Factor, ...] = ()


def leaves(factors: Iterable[Factor]) -> list[Factor]:
    """The factors, with each one that has been split replaced by its parts."""
    return [leaf for x in factors for leaf in (leaves(x.parts) if x.parts else [x])]


def size(factors: Iterable[Factor]) -> int:
    return math.prod(x.size for x in factors)


def new_axis(length: int) -> list[Factor]:
    return [Factor(length)] if length != 1 else []


def _regrouped(factors: list[Factor], shape: Sequence[int]) -> list[list[Factor]] | None:
    """The factors of each axis after a reshape. None for one such as [2, 3] -> [3, 2]."""
    axes: list[list[Factor]] = []
    for length in shape:
        axes.append([])
        while (left := length // size(axes[-1])) > 1:
            first = factors.pop(0)
            if left % first.size == 0:
                axes[-1].append(first)
            elif first.size % left == 0:
                first.parts = Factor(left), Factor(first.size // left)
                factors[:0] = first.parts
            else:
                return None
    return axes


class Factored(NamedTuple):
    """A value of static shape, and the factors of each of its axes."""

    value: Value
    axes: Sequence[list[Factor]]

    @staticmethod
    def of(value: Value) -> Factored:
        return Factored(value, list(map(new_axis, value.shape)))

    @property
    def factors(self) -> list[Factor]:
        return leaves(x for axis in self.axes for x in axis)

    def operand(self, x: Value) -> Factored:
        """An operand of the elementwise op or the broadcast that made this value."""
        return Factored(x, [axis if n != 1 else [] for axis, n in zip(self.axes, x.shape)])

    def before_views(self) -> Factored:
        """What lies before any reshapes, transposes and broadcasts."""
        found = self
        while node := found.value.made_by("reshape", "transpose", "broadcast"):
            x = node.inputs[0]
            if node.op == "broadcast":
                found = found.operand(x)
            elif node.op == "transpose":
                order = node.params["permutation"]
                found = Factored(x, [found.axes[order.index(axis)] for axis in range(x.ndim)])
            elif dims.is_static(*x.shape) and (axes := _regrouped(found.factors, x.shape)):
                found = Factored(x, axes)
            else:
                break
        return found

    def arranged(self, b: Builder, groups: Sequence[Sequence[Factor]]) -> Value:
        """The value with an axis for each group, of size 1 if it has none of that group."""
        own, x = self.factors, self.value
        order = [own.index(each) for group in groups for each in group if each in own]
        x = b.transpose(b.reshape(x, [each.size for each in own]), order)
        kept = [group if any(each in own for each in group) else [] for group in groups]
        x = b.reshape(x, [each.size if each in own else 1 for group in kept for each in group])
        x = b.broadcast(x, [each.size for group in kept for each in group])
        return b.reshape(x, list(map(size, kept)))
