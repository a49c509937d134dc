"""Which outputs may be given the buffer of an input, so that a cache is never copied."""

from collections import defaultdict

from jax2tf.backends.common.subgraph import Operator, Subgraph, Tensor

# Their results are copies. A Reshape's shares the buffer, and may be read at any later time.
_COPYING = ("Slice", "Gather")


def in_place_outputs(main: Subgraph) -> dict[str, str]:
    """By input, the output that updates it once every other operator has done with it."""
    producers, readers = main.producers(), defaultdict[Tensor, list[Operator]](list)
    for operator in main.operators:
        for x in operator.operands:
            readers[x].append(operator)

    def runs_after(last: Operator, others: set[Operator]) -> bool:
        pending, seen = [last], {last}
        while pending and not others <= seen:
            earlier = {producers[x] for x in pending.pop(0).operands if x in producers} - seen
            pending += earlier
            seen |= earlier
        return others <= seen

    found = {}
    for y in main.outputs:
        update = producers[y]
        if update.opcode == "ScatterND" and (x := update.operands[0]) in main.inputs:
            (others := readers[x].copy()).remove(update)
            if all(each.opcode in _COPYING for each in others) and runs_after(update, set(others)):
                found[x.name] = y.name
    return found
