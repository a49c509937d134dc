"""Dynamic dimensions: comparing them, and evaluating JAX's symbolic expressions on real sizes."""

import ast
import functools
import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any  # noqa: TID251

import numpy as np
from jax.errors import InconclusiveDimensionOperation

from jax2tf.errors import InputError

# An int, or one of JAX's symbolic expressions, which have no public type.
Dim = Any
# An int, or a runtime's scalar tensor with Python's arithmetic operators.
RuntimeSize = Any
Shape = tuple[Dim, ...]
Functions = Mapping[str, Callable[[RuntimeSize, RuntimeSize], RuntimeSize]]

ON_INTS: Functions = {"floordiv": operator.floordiv, "mod": operator.mod, "max": max, "min": min}
_MOST_FACTORS = 6  # Every subset of them is multiplied out.
_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}


def is_static(*dims: Dim) -> bool:
    return all(isinstance(dim, int | np.integer) for dim in dims)


def at_least(a: Dim, b: Dim) -> bool:
    """Whether `a >= b` holds for every size of the dynamic dimensions."""
    try:
        return bool(a >= b)
    # JAX 0.10 fails an assertion of its own on the bounds of some products of quotients.
    except (InconclusiveDimensionOperation, AssertionError):
        return False


def is_empty(shape: Shape) -> bool:
    return any(is_static(dim) and dim == 0 for dim in shape)


def may_be_empty(shape: Shape) -> bool:
    """Whether the shape is empty at some size, as that of `x[1:]` is where `x` has one row."""
    return not all(at_least(dim, 1) for dim in shape)


def unproven_sizes(shapes: Iterable[Shape]) -> list[Dim]:
    """Returns the products of dimensions that JAX cannot prove non-negative: `b * (t - 1)`."""
    dynamic: Counter[Dim] = Counter()
    for shape in shapes:
        dynamic |= Counter(dim for dim in shape if not is_static(dim))
    sizes = list(dynamic.elements())[:_MOST_FACTORS]
    choices = (x for n in range(len(sizes)) for x in itertools.combinations(sizes, n + 1))
    return [size for size in dict.fromkeys(map(math.prod, choices)) if not at_least(size, 0)]


def static_size(shape: Shape) -> float:
    """Returns the number of elements, or infinity where it depends on a dynamic dimension."""
    return math.prod(shape) if is_static(*shape) else math.inf


@functools.lru_cache(maxsize=4096)
def _parse(text: str) -> ast.expr:
    # Names get a prefix because JAX allows Python's keywords, such as `in`, as names.
    marked, previous = [], " "
    for character in text:
        if (character.isalpha() or character == "_") and not (previous + "x").isidentifier():
            marked.append("" if previous.isdigit() else "_")
        marked.append("**" if character == "^" else character)
        previous = character
    return ast.parse("".join(marked).strip(), mode="eval").body


def _names(tree: ast.expr) -> list[str]:
    functions = {id(node.func) for node in ast.walk(tree) if isinstance(node, ast.Call)}
    names = (n for n in ast.walk(tree) if isinstance(n, ast.Name) and id(n) not in functions)
    return [name.id[1:] for name in names]


def variables(dims: Iterable[Dim]) -> list[str]:
    """Returns the names of the dynamic dimensions that appear in `dims`, sorted."""
    return sorted({name for dim in dims if not is_static(dim) for name in _names(_parse(str(dim)))})


def is_linear_in(dim: Dim, name: str) -> bool:
    """Whether `dim` is `slope * name + offset`, with neither part depending on `name`."""

    def degree(tree: ast.expr) -> float:
        match tree:
            case ast.BinOp(left, ast.Add() | ast.Sub(), right):
                return max(degree(left), degree(right))
            case ast.BinOp(left, ast.Mult(), right):
                return degree(left) + degree(right)
            case ast.UnaryOp(_, operand):
                return degree(operand)
            case ast.Name(identifier):
                return identifier[1:] == name
        return math.inf if name in _names(tree) else 0

    return degree(_parse(str(dim))) == 1


def evaluate(
    dim: Dim, sizes: Mapping[str, RuntimeSize], functions: Functions = ON_INTS
) -> RuntimeSize:
    """Computes `dim` from a size for each name: ints, or tensors with `functions` for them."""

    def walk(tree: ast.expr) -> RuntimeSize:
        match tree:
            case ast.Constant(int() as value):
                return value
            case ast.Name(identifier) if identifier[1:] in sizes:
                return sizes[identifier[1:]]
            case ast.Name(identifier):
                raise InputError(
                    f"the dynamic dimension '{identifier[1:]}' is not the size of any input; "
                    "use it in an input's shape"
                )
            case ast.UnaryOp(ast.USub(), operand):
                return 0 - walk(operand)
            case ast.BinOp(left, ast.Pow(), ast.Constant(int() as exponent)):
                return functools.reduce(operator.mul, [walk(left)] * exponent)
            case ast.BinOp(left, operation, right) if type(operation) in _OPERATORS:
                return _OPERATORS[type(operation)](walk(left), walk(right))
            case ast.Call(ast.Name(identifier), [left, right]) if identifier[1:] in functions:
                a, b = walk(left), walk(right)
                return (ON_INTS if is_static(a, b) else functions)[identifier[1:]](a, b)
        raise InputError(f"cannot read the dimension expression '{dim}'")

    return int(dim) if is_static(dim) else walk(_parse(str(dim)))


def for_one_example(dim: Dim) -> float:
    """Estimates a size: its value when each dynamic dimension is 1, or infinity if undefined."""
    try:
        return float(evaluate(dim, dict.fromkeys(variables([dim]), 1)))
    except ZeroDivisionError:
        return math.inf


def spec_text(shape: Shape, dtype: np.dtype) -> str:
    return f"{dtype.name}[{','.join(map(str, shape))}]"
