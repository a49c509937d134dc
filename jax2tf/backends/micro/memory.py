"""The flash and the RAM that a model takes, and what takes the most of each."""

import math
from collections import Counter
from collections.abc import Mapping

from jax2tf.backends.common.reader import Footprint
from jax2tf.backends.common.subgraph import EntryPoint, Operator, Subgraph, Tensor, all_operators
from jax2tf.errors import ExportError

_ALIGNMENT, _MOST_LISTED = 16, 5
# Room for the scratch buffers and tables of kernels other than the reference ones.
_MARGIN, _FIXED_MARGIN = 0.1, 1024
_ADVICE = {
    "flash": "make those weights smaller",
    "ram": "shrink those arrays, as by taking fewer samples in each call",
}
Sizes = Counter[str]


def arena_size(measured: int) -> int:
    return _ALIGNMENT * math.ceil((measured * (1 + _MARGIN) + _FIXED_MARGIN) / _ALIGNMENT)


def footprints(model: EntryPoint, file_size: int, measured: int) -> dict[str, Footprint]:
    count = len(all_operators([model]))
    weights, arrays = _constants(model), _variables(model) + _peak(model.subgraph)
    weights[f"the graph of {count} operators, with its scales"] = file_size - weights.total()
    arrays[f"the interpreter's records of {count} operators"] = measured - arrays.total()
    return {
        "flash": _footprint(file_size, "the model, without Micro's own code", weights),
        "ram": _footprint(
            arena_size(measured),
            f"the arena, with inputs, outputs and state: {measured:,} bytes measured on a 64-bit "
            f"host, and {_MARGIN:.0%} and {_FIXED_MARGIN:,} bytes for other kernels",
            arrays,
        ),
    }


def check_caps(found: Mapping[str, Footprint], caps: Mapping[str, int], *, is_float: bool) -> None:
    """Raise for each kind of memory of which the model takes more than its cap."""
    first = 'Raise that, set quantize="int8",' if is_float else "Raise that,"
    excesses = [
        f"the model takes {found[kind]['bytes']:,} bytes of {kind.replace('ram', 'RAM')}, and "
        f"`max_{kind}` is {cap:,}. {first} or {_ADVICE[kind]}. The largest parts, in bytes:"
        + "".join(f"\n  {size:>9,}  {name}" for name, size in found[kind]["largest"].items())
        for kind, cap in caps.items()
        if found[kind]["bytes"] > cap
    ]
    if excesses:
        raise ExportError("\n".join(excesses))


def _footprint(size: int, includes: str, parts: Sizes) -> Footprint:
    return {
        "bytes": size,
        "includes": includes,
        "largest": dict((+parts).most_common(_MOST_LISTED)),
    }


def _size(x: Tensor) -> int:
    return int(math.prod(x.shape)) * x.dtype.itemsize


def _spec(x: Tensor) -> str:
    return f"{x.dtype}[{','.join(map(str, x.shape))}]"


def _place(operator: Operator) -> str:
    source = operator.node.source if operator.node else ""
    return operator.opcode + f" at {source}" * bool(str(source))


def _constants(model: EntryPoint) -> Sizes:
    """By the name of each weight, or else by its reader. The file holds equal ones once."""
    found: dict[int, tuple[str, int]] = {}
    for operator in all_operators([model]):
        for x in operator.operands:
            if x.data is not None:
                names = ", ".join(x.value.first_form.names[:2]) if x.value else ""
                label = f"{names or 'a constant'}, {_spec(x)}, for {_place(operator)}"
                found.setdefault(hash((x.dtype, x.data.tobytes())), (label, _size(x)))
    sizes = Sizes()
    for label, size in found.values():
        sizes[label] += size
    return sizes


def _variables(model: EntryPoint) -> Sizes:
    assigned = (x.operands for x in all_operators([model]) if x.opcode == "ASSIGN_VARIABLE")
    return Sizes({f"{handle.name}, {_spec(y)}": _size(y) for handle, y in assigned})


def _peak(subgraph: Subgraph) -> Sizes:
    """The arrays that are live where they take the most room together."""
    last_use = {x: operator for operator in subgraph.operators for x in operator.operands}
    live = {
        x: f"the input {x.name or 'of a loop or a branch'}, {_spec(x)}" for x in subgraph.inputs
    }
    peak = Sizes()
    for operator in subgraph.operators:
        live |= {y: f"the result of {_place(operator)}, {_spec(y)}" for y in operator.outputs}
        called = (x for x in operator.attributes.values() if isinstance(x, Subgraph))
        sizes = max(map(_peak, called), key=Sizes.total, default=Sizes())
        for x, label in live.items():
            sizes[label] += _size(x)
        peak = max(peak, sizes, key=Sizes.total)
        live = {
            x: label
            for x, label in live.items()
            if x in subgraph.outputs or last_use.get(x, operator) is not operator
        }
    return peak
