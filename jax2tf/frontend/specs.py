"""Parsing input specs: strings such as `float32[b,224,224,3]`, TensorSpecs, and example arrays."""

from __future__ import annotations

import dataclasses
import keyword
import math
import re
import tokenize
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, cast

import numpy as np

from jax2tf import dtypes
from jax2tf.errors import InputError

if TYPE_CHECKING:
    from jax.export import SymbolicScope

    from jax2tf.dims import Dim, Shape
    from jax2tf.frontend.trees import Tree

MAX_SPEC_LENGTH = 256
_MAX_POWER = 16
_MAX_EXPANDED_TERMS = 10_000
_MAX_SIZE = 2**63 - 1

_DTYPES = {x.name: x for x in sorted(dtypes.STANDARD, key=lambda x: (x.kind, x.itemsize))}
# Numbers count bits, as in jaxprs and XLA, and not bytes as in NumPy's "i8".
_KIND_ALIASES = {
    "f": "float",
    "fp": "float",
    "bf": "bfloat",
    "i": "int",
    "s": "int",
    "u": "uint",
    "ui": "uint",
    "c": "complex",
}
_NAME_ALIASES = {
    "float": "float32",
    "half": "float16",
    "double": "float64",
    "int": "int32",
    "bool_": "bool",
    "boolean": "bool",
    "pred": "bool",
}
_UNNAMED = {"None", "none", "null", "?", "-1", "_"}
_EXAMPLE = "as in float32[b,224,224,3]"
_SPEC = re.compile(r"([\w.]+)\s*(?:\[(.*)\]|\((.*)\))", re.DOTALL)
_NAME = re.compile(r"[A-Za-z_]\w*")
_PARSE_ERRORS = (
    ValueError,
    ArithmeticError,
    NotImplementedError,
    SyntaxError,
    tokenize.TokenError,
)


@dataclasses.dataclass(frozen=True)
class InputSpec:
    """One input of a model. Dynamic dimensions are JAX's symbolic ones."""

    shape: Shape
    dtype: np.dtype
    example: np.ndarray | None = dataclasses.field(default=None, compare=False, repr=False)
    # The axes whose dynamic dimensions were given no name.
    unnamed: tuple[int, ...] = dataclasses.field(default=(), compare=False, repr=False)

    def __str__(self) -> str:
        return f"{self.dtype.name}[{','.join(map(str, self.shape))}]"


def parse_inputs(
    inputs: Mapping[str, Tree], constraints: Sequence[str] = ()
) -> dict[str, InputSpec]:
    """Parse named inputs into specs whose dynamic dimensions all share one symbolic scope.

    Unnamed dimensions on the same axis of different inputs get one name. `unnamed_dims` later makes
    them independent where the model allows that.
    """
    if inputs and not constraints and all(isinstance(spec, InputSpec) for spec in inputs.values()):
        return dict(inputs)  # The command has read them already.
    constraints = (constraints,) if isinstance(constraints, str) else tuple(constraints)
    raw_specs: dict[str, InputSpec] = {}
    for name, value in inputs.items():
        check_input_name(name)
        if clashes := [other for other in raw_specs if other.lower() == name.lower()]:
            raise InputError(
                f"the inputs '{clashes[0]}' and '{name}' differ only in case, which a SavedModel "
                "cannot tell apart; rename one"
            )
        try:
            raw_specs[name] = _raw_spec(value)
        except InputError as error:
            raise InputError(f"input '{name}': {error}") from None

    dims = [dim for raw in raw_specs.values() for dim in raw.shape if dim is not None]
    taken = {word for dim in dims for word in _NAME.findall(str(dim))}
    scope = _shared_scope(dims, constraints)
    specs = {}
    for name, raw in raw_specs.items():
        shape = tuple(
            _parse_dimension(name, _default_name(axis, taken) if dim is None else dim, scope)
            for axis, dim in enumerate(raw.shape)
        )
        unnamed = tuple(axis for axis, dim in enumerate(raw.shape) if dim is None)
        specs[name] = InputSpec(shape, raw.dtype, raw.example, unnamed)
    _check_constrained_names(constraints, taken, specs)
    return specs


def check_input_name(name: object) -> None:
    """Refuse names that a SavedModel signature would reject or quietly change."""
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name)):
        raise InputError(
            f"{name!r:.80} cannot name an input: "
            "start with a letter, and use only letters, digits and underscores"
        )
    if keyword.iskeyword(name) or name == "self":
        raise InputError(
            f"'{name}' cannot name an input, since signatures are called with Python keyword "
            f"arguments; use '{name}_'"
        )


def check_shape_text(text: str) -> None:
    """Refuse a shape or constraint that JAX's parser would take minutes or gigabytes to read."""
    if len(text) > MAX_SPEC_LENGTH:
        raise InputError(
            f"the shape text {text[:24]!r}... has {len(text)} characters; "
            f"the limit is {MAX_SPEC_LENGTH}"
        )
    # JAX's parser skips comments and line breaks, which would hide a power from the test below.
    if hidden := re.search(r"[#\\]", text):
        raise InputError(f"the shape text {text!r} holds the character {hidden[0]!r}; remove it")
    for dimension in _split_dimensions(text.strip().lstrip("( \t\n")):
        exponents = re.findall(r"\^\s*(\d[\d_]*)", dimension)
        power = math.prod(max(int(digits.replace("_", "")), 1) for digits in exponents)
        if power > _MAX_POWER:
            raise InputError(f"the powers in {dimension!r} exceed the limit of {_MAX_POWER}")
        if _bracketed_terms(dimension) ** power > _MAX_EXPANDED_TERMS:
            raise InputError(f"the dimension {dimension!r} is too complex; simplify it")


def parse_dtype(text: str) -> np.dtype:
    """Parse `float32`, `f32`, `jnp.float32` and the like."""
    name = re.sub(r"^(jnp|np|tf|numpy|jax\.numpy)\.", "", text.strip().lower())
    if short := re.fullmatch(r"([a-z]+)(\d+)", name):
        name = _KIND_ALIASES.get(short[1], short[1]) + short[2]
    name = _NAME_ALIASES.get(name, name)
    if name not in _DTYPES:
        raise InputError(f"unknown dtype {text!r}; use one of {', '.join(_DTYPES)}")
    return _DTYPES[name]


def _split_dimensions(text: str) -> list[str]:
    """Split at the commas that are outside parentheses."""
    pieces, depth = [""], 0
    for character in text:
        depth += (character == "(") - (character == ")")
        if character == "," and depth <= 0:
            pieces.append("")
        else:
            pieces[-1] += character
    return [piece.strip() for piece in pieces]


def _bracketed_terms(text: str) -> int:
    """An upper bound on the terms that multiplying out the sums in parentheses gives."""
    bound, open_sums = 1, []
    for character in text:
        if character == "(":
            open_sums.append(1)
        elif character in "+-" and open_sums:
            open_sums[-1] += 1
        elif character == ")" and open_sums:
            bound *= open_sums.pop()
    return bound


def _raw_spec(value: Tree) -> InputSpec:
    """A spec with unparsed dimensions: each is an int, a text, a symbolic dimension or None."""
    if isinstance(value, str):
        return _parse_text(value)
    if isinstance(value, InputSpec):
        return value
    if isinstance(value, bool | int | float | complex) and not isinstance(value, np.generic):
        import jax.numpy as jnp

        value = np.asarray(value, jnp.result_type(value))
    if not (hasattr(value, "shape") and hasattr(value, "dtype")):
        raise InputError(
            f"a {type(value).__name__} is not a spec; give a string {_EXAMPLE}, "
            "a tf.TensorSpec, a jax.ShapeDtypeStruct or one example array"
            + "; register a dataclass of these with jax.tree_util.register_dataclass"
            * dataclasses.is_dataclass(value)
        )
    name = getattr(value.dtype, "name", str(value.dtype))
    dtype = parse_dtype(name)
    if hasattr(value, "__array__"):
        example = np.asarray(value)
        return InputSpec(example.shape, dtype, example)
    shape = value.shape
    if hasattr(shape, "as_list"):
        shape = None if shape.rank is None else shape.as_list()
    if shape is None:
        raise InputError("its rank is unknown; give a shape, with None for each dynamic dimension")
    return InputSpec(tuple(None if isinstance(d, int) and d == -1 else d for d in shape), dtype)


def _parse_text(text: str) -> InputSpec:
    if len(text) > MAX_SPEC_LENGTH:
        raise InputError(f"the spec has {len(text)} characters; the limit is {MAX_SPEC_LENGTH}")
    match = _SPEC.fullmatch(text.strip())
    if not match:
        raise InputError(
            f"cannot read the spec {text!r}; write a dtype and a shape, {_EXAMPLE}, "
            "or int32[] for a scalar"
        )
    dtype = parse_dtype(match[1])
    body = (match[2] or match[3] or "").strip()
    if body.startswith("(") and body.endswith(")"):
        body = body[1:-1]
    check_shape_text(body)
    pieces = _split_dimensions(body)
    if not pieces[-1]:
        pieces.pop()
    return InputSpec(tuple(None if p.replace(" ", "") in _UNNAMED else p for p in pieces), dtype)


def _default_name(axis: int, taken: set[str]) -> str:
    name = "batch" if axis == 0 else f"axis{axis}"
    while name in taken:
        name += "_"
    return name


def _shared_scope(dims: Sequence[Dim], constraints: Sequence[str]) -> SymbolicScope:
    """The scope of the symbolic dimensions that were given, or a new one with the constraints."""
    from jax import export

    given = {id(dim.scope): dim.scope for dim in dims if hasattr(dim, "scope")}
    if len(given) == 1 and not constraints:
        return cast("SymbolicScope", next(iter(given.values())))
    # A scope shows its constraints only when printed, and a new scope would drop them.
    if any("constraints" in str(scope) for scope in given.values()):
        raise InputError(
            "the constraints come from several places; put all of them in one "
            "jax.export.SymbolicScope, or all of them in constraints="
        )
    for constraint in constraints:
        if not isinstance(constraint, str):
            raise InputError(f"a constraint is a string such as 'b >= 2', not {constraint!r:.80}")
        check_shape_text(constraint)
    try:
        return export.SymbolicScope(tuple(constraints))
    except _PARSE_ERRORS as error:
        raise InputError(
            f"cannot use the constraints {list(constraints)}: {str(error).strip()}\n"
            "Write them as in 'b >= 2', 't <= 512' or 'mod(h, 8) == 0'."
        ) from None


def _parse_dimension(name: str, dim: Dim, scope: SymbolicScope) -> Dim:
    from jax import export

    if getattr(dim, "scope", None) is scope:
        return dim
    text = str(dim)
    unreadable = InputError(
        f"input '{name}': cannot read the dimension {text!r}; write a size, a name such as b, "
        "? or an expression such as 16*t, b+1 or floordiv(h,2), with commas between dimensions"
    )
    # JAX would take the "None" in "2*None" for a name.
    if not text.isascii() or _UNNAMED & set(_NAME.findall(text)):
        raise unreadable
    try:
        (size,) = export.symbolic_shape(text, scope=scope)
    except _PARSE_ERRORS:
        raise unreadable from None
    if re.search(r"(floordiv|mod)\([^()]*, 0\)", str(size)):
        raise unreadable
    if not export.is_symbolic_dim(size) and not 0 <= size <= _MAX_SIZE:
        raise InputError(
            f"input '{name}': {text} is not a possible size; "
            "write ? or a name for a dynamic dimension"
        )
    return size


def _check_constrained_names(
    constraints: Sequence[str], written: set[str], specs: Mapping[str, InputSpec]
) -> None:
    """Refuse a constraint on a name that no input has, which JAX would silently ignore."""
    known = written | {
        word for spec in specs.values() for dim in spec.shape for word in _NAME.findall(str(dim))
    }
    functions = {"floordiv", "mod", "max", "min"}
    for constraint in constraints:
        if unknown := sorted(set(_NAME.findall(constraint)) - known - functions):
            raise InputError(
                f"the constraint {constraint!r} names {', '.join(unknown)}, which no input's shape "
                f"has; the dynamic dimensions are: {', '.join(sorted(known - functions)) or 'none'}"
            )
