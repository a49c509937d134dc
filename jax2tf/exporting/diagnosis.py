"""Explaining a mismatch with JAX, by exporting ever shorter parts of the model."""

from jax2tf.backends.common.interface import Backend, Samples
from jax2tf.exporting import time_limits, verification
from jax2tf.exporting.samples import Script, with_state
from jax2tf.exporting.workspace import Workspace
from jax2tf.frontend.entry import Entry
from jax2tf.frontend.inputs import Feeds


def likely_cause(
    backend: Backend,
    script: Script,
    workspace: Workspace,
    calls: Samples,
    output: str,
    tolerance: float,
    runtime: str,
) -> str:
    """Returns, for an error's message, why `output` differs from JAX's in the last of `calls`."""
    sample = calls[-1]
    sizes, buckets = sample.entry.sizes_of(sample.feeds), backend.buckets.of(sample.entry)
    if padded := [name for name, listed in buckets.items() if sizes[name] not in listed]:
        return (
            f"The likely cause is that padding {' and '.join(padded)} changes the answer: mask "
            "the padding in the model, or take that dimension out of buckets."
        )
    backend.settings.progress("Looking for the first equation that diverges")
    plain = backend.for_diagnosis()

    def run(part: Entry, feeds: Feeds) -> Feeds:
        path, _ = workspace.write(plain, [part], ())
        with time_limits.runtimes(plain, path, script.time_limit) as runtimes:
            return runtimes[runtime].run(part, plain.as_stored(part, feeds))

    advice = (
        "This is the model before it is quantised, for which the tolerance is fixed."
        if backend.settings.quantize
        else "If that is only rounding, raise the tolerance."
    )
    whole = with_state(calls, script.oracles)
    return f"{verification.first_divergence(whole, output, tolerance, run)} {advice}"
