"""All the signatures of an export, traced, with the state that they share."""

from collections.abc import Mapping, Sequence

from jax2tf.errors import InputError
from jax2tf.frontend import compat
from jax2tf.frontend.entry import Entry, Reset, Signature
from jax2tf.frontend.importer import import_jaxpr
from jax2tf.frontend.parameters import Parameters
from jax2tf.frontend.state import RESET_SIGNATURE, State
from jax2tf.frontend.unnamed import separated


def trace_all(
    signatures: Mapping[str, Signature], parameters: Parameters, state: State
) -> list[Entry]:
    """Only functions that change their `params`, or have unnamed dimensions, are traced twice."""
    watched = (Entry(name, s, parameters, state, watch=True) for name, s in signatures.items())
    entries = list(map(separated, watched))
    if any(entry.changed for entry in entries):
        found = _changed_and_read(entries)
        state = State(state.given, explicit=state.explicit, parameters=parameters, found=found)
        entries = [Entry(e.name, e.signature, parameters, state) for e in entries]
    if not state.held:
        return entries
    if RESET_SIGNATURE in signatures:
        raise InputError(
            f"the signature '{RESET_SIGNATURE}' restores the state; give yours another name"
        )
    return [*entries, Reset(parameters, state)]


def _changed_and_read(entries: Sequence[Entry]) -> list[int]:
    """The weights that one call changes and the outputs of a later one depend on."""
    changed = set()
    for entry in entries:
        graph = import_jaxpr(entry.jaxpr)
        old, new = graph.inputs[len(entry.inputs) :], graph.outputs[len(entry.outputs) :]
        # NNX's transformations assign every variable, changed or not.
        changed |= {place for place, x in zip(entry.changed, new) if x is not old[place]}
    live: set[int] = set()
    while True:
        read = {place for entry in entries for place in read_weights(entry, live)}
        if read & changed == live:
            return sorted(live)
        live = read & changed


def read_weights(entry: Entry, kept: set[int] | None = None) -> list[int]:
    """The places of the weights on which the outputs depend, or the new values of those `kept`."""
    wanted = [True] * len(entry.outputs) + [place in (kept or ()) for place in entry.changed]
    needed = compat.needed_inputs(entry.jaxpr, wanted)[len(entry.inputs) :]
    return [place for place, is_needed in enumerate(needed) if is_needed]
