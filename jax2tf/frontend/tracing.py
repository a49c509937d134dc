"""Tracing all the signatures of an export, and finding the state that they share."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial

from jax2tf.errors import InputError
from jax2tf.frontend import compat
from jax2tf.frontend.entry import Entry, ResetEntry, Signature
from jax2tf.frontend.importer import import_jaxpr
from jax2tf.frontend.parameters import Parameters
from jax2tf.frontend.state import RESET_SIGNATURE, State
from jax2tf.frontend.unnamed_dims import separate_unnamed_dims


def trace_all(
    signatures: Mapping[str, Signature], parameters: Parameters, state: State
) -> list[Entry]:
    """Trace each signature, and add one to reset the state if the export holds any.

    Weights that a call changes become state, for which the functions are traced a second time.
    """
    entries = [
        separate_unnamed_dims(Entry(name, signature, parameters, state, track_changes=True))
        for name, signature in signatures.items()
    ]
    if any(entry.changed for entry in entries):
        found = _stateful_weights(entries)
        with_found = partial(State, explicit=state.explicit, parameters=parameters, found=found)
        entries = [
            Entry(e.name, e.signature, parameters, with_found(e.state.given)) for e in entries
        ]
        state = entries[0].state
    if not state.held:
        return entries
    if RESET_SIGNATURE in signatures:
        raise InputError(
            f"the signature '{RESET_SIGNATURE}' restores the state; give yours another name"
        )
    return [*entries, ResetEntry(parameters, state)]


def _stateful_weights(entries: Sequence[Entry]) -> list[int]:
    """The indices of the weights that one call changes and a later call's outputs depend on."""
    changed = set()
    for entry in entries:
        graph = import_jaxpr(entry.jaxpr)
        old, new = graph.inputs[len(entry.inputs) :], graph.outputs[len(entry.outputs) :]
        # NNX's transformations assign every variable, changed or not.
        changed |= {index for index, x in zip(entry.changed, new) if x is not old[index]}
    live: set[int] = set()
    while True:
        read = {index for entry in entries for index in read_weights(entry, live)}
        if read & changed == live:
            return sorted(live)
        live = read & changed


def read_weights(entry: Entry, state_indices: Collection[int] = ()) -> list[int]:
    """The indices of the weights that the outputs, or those weights' new values, depend on."""
    wanted = [True] * len(entry.outputs) + [index in state_indices for index in entry.changed]
    needed = compat.needed_inputs(entry.jaxpr, wanted)[len(entry.inputs) :]
    return [index for index, is_needed in enumerate(needed) if is_needed]
