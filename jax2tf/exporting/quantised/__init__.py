"""Quantising an export as far as its error budget allows."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from jax2tf.backends.common.interface import Backend
from jax2tf.backends.common.quantising import QuantisingBackend
from jax2tf.backends.common.timeouts import TimeLimit
from jax2tf.exporting import reporting, time_limits
from jax2tf.exporting.quantised.budget import Budget, Errors
from jax2tf.exporting.quantised.calibration import calibrate
from jax2tf.exporting.quantised.datasets import choose_dataset
from jax2tf.exporting.quantised.summary import Summary
from jax2tf.exporting.quantised.trials import Trials
from jax2tf.exporting.report import Report
from jax2tf.exporting.samples import Script
from jax2tf.exporting.verifier import Verifier
from jax2tf.exporting.workspace import Workspace
from jax2tf.frontend.entry import Entry
from jax2tf.quantise.planner import Planner
from jax2tf.quantise.recipe import Recipe
from jax2tf.quantise.search import Solution, search


def write_quantised(
    in_floats: Report,
    backend: Backend,
    entries: Sequence[Entry],
    script: Script,
    verifier: Verifier | None,
    workspace: Workspace,
    tolerance: float | None,
    float_tolerance: float,
) -> Report:
    """Replace the verified float export by the smallest one within the budget, and report on that.

    `tolerance` is the user's, and `float_tolerance` the one that the float export was held to.
    """
    recipe, progress, samples = backend.settings.quantize, backend.settings.progress, script.samples
    assert recipe and isinstance(backend, QuantisingBackend)
    shutil.rmtree(in_floats.path.parent)
    path, stable = workspace.new_path(), verifier.counted(samples) if verifier else samples
    budget = Budget.of(recipe, tolerance, float_tolerance)
    data = choose_dataset(entries, samples, stable)
    planner = Planner({e.name: backend.lowered(e) for e in entries}, recipe, backend.policy)
    ports = calibrate(planner, backend, entries, data)
    trials = Trials(backend, entries, samples, planner, ports, path)

    progress("Rounding the weights")
    solution, errors, measured_on = Solution(planner.first_choices(), {}), Errors(), []
    if backend.missing_runtime():
        written = trials.write(solution.precisions)
    else:
        with time_limits.runtimes(backend, path, script.time_limit) as runtimes:
            quickest, measured_on = [*runtimes.values()][-1], [*runtimes]
            solution = search(planner, trials.scorer(quickest, data, budget), progress)
            written = trials.write(solution.precisions)
            for where, runtime in runtimes.items():
                progress(f"Verifying the quantised model on {where}")
                # The made-up sizes run too, though they may not count.
                trials.measure(runtime, data._replace(calls=samples), errors)
        budget.check(errors, solution, recipe)
    report = reporting.describe(in_floats.to, backend, entries, path, written)
    Summary(recipe, budget, planner, solution, ports, data, errors, measured_on).add_to(
        report, in_floats.size_bytes
    )
    return report
