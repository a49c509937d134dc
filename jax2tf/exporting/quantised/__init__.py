"""Quantising an export as far as its error budget allows, on inputs that did not calibrate it."""

import shutil
from collections.abc import Sequence

from jax2tf.backends.common.interface import Backend
from jax2tf.backends.common.quantising import QuantisingBackend
from jax2tf.exporting import reporting
from jax2tf.exporting.quantised.budget import Budget
from jax2tf.exporting.quantised.calibration import calibrate, keep_unreached_in_floats
from jax2tf.exporting.quantised.datasets import Split
from jax2tf.exporting.quantised.logits import check_logits, find_logits
from jax2tf.exporting.quantised.probes import Prober
from jax2tf.exporting.quantised.summary import Summary
from jax2tf.exporting.quantised.trials import Outcome, Trials
from jax2tf.exporting.report import Report
from jax2tf.exporting.verify.cases import Cases
from jax2tf.exporting.verify.reference import weights_on_device
from jax2tf.exporting.verify.result import Verification
from jax2tf.exporting.workspace import Workspace
from jax2tf.frontend.entry import Entry
from jax2tf.quantise.planner import Planner
from jax2tf.quantise.recipe import CALIBRATED, Recipe, check_names, precisions_in
from jax2tf.quantise.search import Solution


def check_recipe(recipe: Recipe, entries: Sequence[Entry]) -> None:
    """Raise if the recipe names a weight or an output that the model does not have."""
    check_names(recipe, entries[0].parameters.names)
    check_logits(recipe, entries)


def write_quantised(
    in_floats: Report,
    backend: Backend,
    entries: Sequence[Entry],
    cases: Cases,
    verification: Verification | None,
    workspace: Workspace,
    tolerance: float | None,
    float_tolerance: float,
) -> Report:
    """Replace the verified float export by the smallest one within the budget, and report on that.

    `tolerance` is the user's, and `float_tolerance` the one that the float export was held to.
    """
    recipe, progress = backend.settings.quantize, backend.settings.progress
    assert recipe and isinstance(backend, QuantisingBackend)
    shutil.rmtree(in_floats.path.parent)
    planner = Planner({e.name: backend.lowered(e) for e in entries}, recipe, backend.policy)

    progress("Making inputs that the examples do not show")
    stable = verification.counted(cases.samples) if verification else cases.samples
    needs_ranges = not set(precisions_in(recipe)).isdisjoint(CALIBRATED)
    size = sum(layer.size for layer in planner.layers)
    with weights_on_device(list(cases.references.values())):
        split = Split(cases, stable, needs_ranges=needs_ranges)
        probers = [Prober(cases.references[e], own, size) for e, own in split.typical.items()]
        for prober in probers:
            prober.run(needs_ranges=needs_ranges)
    probes = [probe for prober in probers for probe in prober.probes]
    missed = [case for prober in probers for case in prober.missed]

    unreached = keep_unreached_in_floats(planner, backend, [split.held_out, split.rest, *probes])
    range_probes = [probe for prober in probers for probe in prober.range_probes]
    calibrate(planner, backend, entries, split, probes + range_probes)

    progress("Rounding the weights")
    budget, path = Budget.of(recipe, tolerance, float_tolerance), workspace.new_path()
    trials = Trials(backend, recipe, cases, planner, find_logits(recipe, entries), budget, path)
    if verification:
        outcome = trials.meet_budget(split, probes)
    else:
        outcome = Outcome(
            Solution(planner.first_choices(), {}), trials.write(planner.first_choices())
        )
    report = reporting.describe(in_floats.to, backend, entries, path, outcome.written)
    missed += [
        f"{probe.description}, where float32 itself is off by more than the budget, or fails"
        for probe in probes
        if verification and probe not in outcome.last
    ]
    Summary(recipe, split, trials, outcome, unreached, missed).add_to(report, in_floats.size_bytes)
    return report
