"""`verify`: replaying an export's stored test cases on the runtime that is installed."""

import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TypedDict

from jax2tf import dtypes
from jax2tf.backends.common import remote, stored_cases, timeouts
from jax2tf.backends.common.reader import Port, SignaturePorts
from jax2tf.backends.common.stored_cases import Call
from jax2tf.errors import InputError, VerificationError, listing
from jax2tf.existing.opening import opened
from jax2tf.exporting.verify.stored import as_called, measure

_MOST_FAILURES_NAMED = 5


class OutputCheck(TypedDict):
    signature: str
    name: str
    measure: str
    error: float
    limit: float


@dataclasses.dataclass
class Replay:
    """The test cases that an export has passed. `str()` gives text, `to_dict()` JSON data.

    Attributes:
      path: Where the export is.
      to: Its format.
      test_cases: The file that was replayed.
      runtimes: Those on which it ran.
      calls: The number of calls whose outputs were compared with JAX's.
      outputs: For each output, the "error" that came nearest its "limit", and their "measure".
      changed: The files that are not as they were exported; only with `allow_changed`.
    """

    path: Path
    to: str
    test_cases: str
    runtimes: list[str]
    calls: int
    outputs: list[OutputCheck]
    changed: list[str]

    def to_dict(self) -> dict[str, object]:
        return vars(self) | {"path": str(self.path), "verified": True}

    def __str__(self) -> str:
        lines = [
            f"Verified {self.path} ({self.to}) on {' and '.join(self.runtimes)}, against JAX's "
            f"answers to {self.calls} call{'s' * (self.calls != 1)}",
            *(
                "  {name} of {signature}: error {error:.2g} (limit {limit:.2g})".format(**output)
                for output in self.outputs
            ),
        ]
        return "\n".join(lines + [f"  changed since the export: {x}" for x in self.changed])


def verify(
    path: str | os.PathLike[str],
    *,
    cases: str | os.PathLike[str] | None = None,
    allow_changed: bool = False,
    time_limit: float | None = None,
    progress: Callable[[str], None] | None = None,
) -> Replay:
    """Run an export on the test cases that it was given, and compare it with JAX's stored answers.

    It needs neither the model's code nor its checkpoint. A wrong answer raises `VerificationError`.

    Args:
      path: An export that was made with `test_cases`, local or at an address.
      cases: Its test cases, if they have been moved.
      allow_changed: Also run an export whose bytes have changed, as by another tool.
      time_limit: The seconds that each call may take; by default as at the export.
      progress: Called with a line of text as each step begins.
    """
    timeouts.check_seconds(time_limit)
    progress = progress or (lambda step: None)
    with opened(path) as found:
        file = found.cases_path if cases is None else remote.location(cases)
        with remote.reaching(file):
            if not file.is_file():
                raise InputError(
                    f"{found.path} has no test cases at {file}; export it again with "
                    "test_cases=True, or name the file in `cases` if it has been moved"
                )
            calls, digests, limit = stored_cases.read(file)
        now = stored_cases.digests(found.local, digests)
        changed = [name or found.path.name for name in digests if now.get(name) != digests[name]]
        if changed and not allow_changed:
            raise InputError(
                f"the test cases in {file} are for another model, or {listing(changed)} has "
                "changed since they were made. Give the model's own cases, or copy it again; if "
                "it was changed on purpose, set allow_changed=True"
            )
        progress("Reading the export")
        signatures = as_called(found.contents().signatures, calls)
        if misfit := next((x for call in calls for x in _misfits(call, signatures)), None):
            raise InputError(f"the test cases in {file} are for another model: {misfit}")
        progress("Running the test cases")
        limit = limit if time_limit is None else timeouts.TimeLimit(float(time_limit))
        measured = list(measure(found.reader, signatures, calls, limit))
    checks = [(x, calls[x.place], calls[x.place].expected[x.output]) for x in measured]
    if not checks:
        raise InputError(f"{file} holds no answers; export again with test_cases=True")
    if wrong := [(x, call, y) for x, call, y in checks if not x.error <= y.limit]:
        lines = "".join(
            f"\n  - {x.output} of {call.signature}, in call {x.place + 1} on {x.runtime}: error "
            f"{x.error:.2g}, limit {y.limit:.2g}"
            for x, call, y in wrong[:_MOST_FAILURES_NAMED]
        )
        cause = (
            f"Since the export, {listing(changed)} has changed; or these are another model's cases."
            if changed
            else "The export is unchanged, so this runtime or machine computes it otherwise; try "
            "another release of the runtime."
        )
        raise VerificationError(
            f"{found.path} does not give JAX's answers in {len(wrong)} of {len(checks)} "
            f"comparisons:{lines}\n{cause}"
        )
    nearest = {
        (call.signature, x.output): OutputCheck(
            signature=call.signature, name=x.output, measure=y.measure, error=x.error, limit=y.limit
        )
        for x, call, y in sorted(checks, key=lambda check: check[0].error / (check[2].limit or 1))
    }
    return Replay(
        found.path,
        found.form.name,
        str(file),
        list(dict.fromkeys(x.runtime for x in measured)),
        len({x.place for x in measured}),
        [nearest[key] for key in sorted(nearest)],
        changed,
    )


def _misfits(call: Call, signatures: Mapping[str, SignaturePorts]) -> Iterator[str]:
    if call.signature not in signatures:
        yield f"they call {call.signature}, and this one has {listing(signatures)}"
        return
    inputs, outputs = signatures[call.signature]
    if (given := {*call.inputs, *call.carried}) != inputs.keys():
        yield f"they give {listing(sorted(given))}, and this one takes {listing(inputs)}"
    if not call.expected.keys() <= outputs.keys():
        yield f"they expect {listing(call.expected)}, and this one gives {listing(outputs)}"
    for name, x in call.inputs.items():
        port, dtype = inputs[name], "string" if x.dtype == object else x.dtype.name
        sizes = zip(x.shape, port.shape)
        fits = x.ndim == len(port.shape) and all(n == m or isinstance(m, str) for n, m in sizes)
        is_lossy = dtypes.is_float(x.dtype) and not (port.scale or "float" in port.dtype)
        if (
            is_lossy
            or (dtype == "string") != (port.dtype == "string")
            or not (fits or "..." in port.shape)
        ):
            yield f"their {name} is {Port(dtype, x.shape)}, and this one's {port}"
