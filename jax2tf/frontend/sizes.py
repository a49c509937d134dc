"""Solving for the dynamic dimensions from the inputs' sizes, and checking those against specs."""

import operator
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple  # noqa: TID251

from jax2tf import dims
from jax2tf.dims import Dim, Shape
from jax2tf.errors import InputError
from jax2tf.frontend import compat

# An int, or a scalar that the runtime will compute; it has Python's operators.
Scalar = Any

_BUT = ", but its size is"
_RELATIONS = {">=": operator.ge, "<=": operator.le, "==": operator.eq}


def shape_at(shape: Iterable[Dim], sizes: Mapping[str, int]) -> tuple[int, ...]:
    """The shape when the dynamic dimensions have these sizes."""
    return tuple(dims.evaluate(dim, sizes) for dim in shape)


def constraints_hold(constraints: Sequence[str], sizes: Mapping[str, int]) -> bool:
    """Whether the sizes meet all those constraints whose dimensions they give."""
    return all(
        _RELATIONS[relation](dims.evaluate(left, sizes), dims.evaluate(right, sizes))
        for left, relation, right in map(_sides, constraints)
        if set(dims.variables([left, right])) <= set(sizes)
    )


def _sides(constraint: str) -> list[str]:
    return re.split("(>=|<=|==)", constraint, maxsplit=1)


class Axis(NamedTuple):
    """One axis of an input: its declared dimension and its actual size."""

    label: str
    spec: Dim
    size: Scalar


class Condition(NamedTuple):
    """A requirement that a spec or a constraint puts on the inputs' sizes."""

    holds: Scalar
    message: str  # The error if it does not hold, to be followed by `size`.
    size: Scalar
    nonzero: str | None = None  # The dimension's name, if all that is required is that it is not 0.

    @property
    def fixed_message(self) -> str:
        """The error without the size, for a runtime whose messages are fixed."""
        return f"an input does not fit: {re.sub(f'{_BUT}$|: .* has size$', '', self.message)}"


class Sizes:
    """Solves for the dynamic dimensions. `values` has each as an int if known, else as a scalar.

    With `partial`, it is no error if the axes leave some of them unknown.
    """

    def __init__(
        self, axes: Iterable[Axis], functions: dims.Functions = dims.ON_INTS, partial: bool = False
    ) -> None:
        self.values: dict[str, Scalar] = {}
        self._origins: dict[str, Axis] = {}
        self._axes, self._functions = list(axes), functions
        # Known sizes first, so that as much as possible is settled while tracing.
        ordered = sorted(self._axes, key=lambda axis: not isinstance(axis.size, int))
        while any([self._solve(axis) for axis in ordered]):  # noqa: C419 (each must be tried)
            pass
        unknown = set(dims.variables(axis.spec for axis in ordered)) - set(self.values)
        if unknown and not partial:
            raise InputError(
                f"the dynamic dimensions {sorted(unknown)} cannot be worked out from the input "
                "shapes; each has to appear in some dimension as 'k*name + c', beside known names"
            )

    def _solve(self, axis: Axis) -> bool:
        """If this axis is linear in exactly one unknown dimension, solve for it and return True."""
        unknown = [name for name in dims.variables([axis.spec]) if name not in self.values]
        if len(unknown) != 1 or not dims.is_linear_in(axis.spec, name := unknown[0]):
            return False
        offset, at_one = (
            dims.evaluate(axis.spec, {**self.values, name: n}, self._functions) for n in (0, 1)
        )
        bare = str(axis.spec) == name
        self.values[name] = axis.size if bare else (axis.size - offset) // (at_one - offset)
        self._origins[name] = axis
        return True

    def _conditions(self) -> Iterator[Condition]:
        for name, axis in self._origins.items():
            text = f"{axis.label} is declared as {axis.spec}, where {name} must be at least 1"
            yield Condition(self.values[name] >= 1, text + _BUT, axis.size, name)
        for axis in self._axes:
            if (origin := self._origins.get(str(axis.spec))) is not axis:
                wanted = dims.evaluate(axis.spec, self.values, self._functions)
                same = f", the size of {origin.label}" if origin else ""
                text = f"{axis.label} is declared as {axis.spec}{same}"
                yield Condition(axis.size == wanted, text + _BUT, axis.size)
        dynamic = [axis.spec for axis in self._axes if not dims.is_static(axis.spec)]
        for text in compat.constraints_of(dynamic[0]) if dynamic else ():
            left, relation, right = _sides(text)
            if (names := dims.variables([left, right])) and set(names) <= set(self.values):
                axis = self._origins[names[0]]
                sides = (
                    dims.evaluate(side, self.values, self._functions) for side in (left, right)
                )
                message = f"the constraint {text} does not hold: {axis.label} has size"
                yield Condition(_RELATIONS[relation](*sides), message, axis.size)

    def check(self) -> list[Condition]:
        """Raise for a condition that is known to fail; return those that the runtime must check."""
        pending = []
        for condition in self._conditions():
            if not isinstance(condition.holds, bool):
                pending.append(condition)
            elif not condition.holds:
                raise InputError(f"{condition.message} {condition.size}")
        return pending

    def runtime_conditions(self, outputs: Sequence[Shape]) -> list[Condition]:
        """Like `check`, but allow an empty batch: with no rows, no output holds a wrong number."""
        leading = {str(shape[0]) if shape else "" for shape in outputs}
        batch = leading.pop() if len(leading) == 1 else ""
        if batch not in self._origins or str(self._origins[batch].spec) != batch:
            return self.check()
        return [condition for condition in self.check() if condition.nonzero != batch]


def axes_of(name: str, shape: Shape, sizes: Iterable[Scalar]) -> Iterator[Axis]:
    """Yield the axes of an input that need solving or checking, given its actual `sizes`."""
    for index, (spec, size) in enumerate(zip(shape, sizes)):
        if not (dims.is_static(spec, size) and size == spec):
            yield Axis(f"dimension {index} of {name}", spec, size)
