"""Makes a language model right when a caller binds one buffer as a cache's input and output."""

import numpy as np

from jax2tf.backends.common.subgraph import EntryPoint, Operator, Subgraph, Tensor, constant
from jax2tf.backends.tflite.editor import like

# The operands that each may overwrite. XNNPACK, which reorders operators, takes neither.
_WRITE_IN_PLACE = {"DYNAMIC_UPDATE_SLICE": slice(1), "SELECT_V2": slice(1, 3)}


def copy_overwritten_inputs(entry_point: EntryPoint) -> None:
    """Start with a copy of each input that its output, of the same name, may overwrite too soon."""
    subgraph, input_names, output_names = entry_point
    outputs, producers = dict(zip(output_names, subgraph.outputs)), subgraph.producers()
    copies = {
        x: like(x)
        for name, x in zip(input_names, subgraph.inputs)
        if name in outputs and not _is_read_before(x, producers[outputs[name]], subgraph)
    }
    for operator in subgraph.operators:
        operator.inputs = [x and copies.get(x, x) for x in operator.inputs]
    # An update of the whole array is a copy that XNNPACK can neither skip nor put off.
    subgraph.operators[:0] = [
        Operator("DYNAMIC_UPDATE_SLICE", [x, x, constant([0] * len(x.shape), np.int32)], [copy])
        for x, copy in copies.items()
    ]


def _is_read_before(x: Tensor, writer: Operator, subgraph: Subgraph) -> bool:
    """Whether all that reads `x` has to be done by the time that `writer` overwrites it."""
    places = _WRITE_IN_PLACE.get(writer.opcode)
    if not places or writer.operands.count(x) != writer.operands[places].count(x):
        return x not in subgraph.operands()
    needed = set(writer.outputs)
    for operator in reversed(subgraph.operators):
        if not needed.isdisjoint(operator.outputs):
            needed.update(operator.operands)
        elif x in operator.inputs:
            return False
    return True
