"""Time the two ways of keeping NaN: the default's guard, and the exact kernels.

    python -m tools.benchmark guard

The exact kernels are those of `assume_finite=False`. Each time is printed as its ratio to that of
the fast kernels with no guard.
"""

from unittest import mock

from .models.networks import NETWORKS
from .runners import in_own_runtime
from .tables import print_header, print_row
from .timing import race_runtimes

# No option of `export` leaves the guard out.
ADDS_THE_GUARD = "jax2tf.passes.guard._add_guards"


def three_exports(model, folder, to):
    with mock.patch(ADDS_THE_GUARD, lambda graph, guards: graph):
        unguarded = model.export(folder / "unguarded", to=to)
    return {
        "unguarded": in_own_runtime(unguarded),
        "default": in_own_runtime(model.export(folder / "default", to=to)),
        "exact": in_own_runtime(model.export(folder / "exact", to=to, assume_finite=False)),
    }


def add_arguments(parser):
    parser.add_argument("--model", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--batch", nargs="+", type=int, default=[1, 8])
    parser.add_argument("--seconds", type=float, default=6, help="at least this long for each race")


def run(options, folder):
    print_header("SavedModel", "exact", "LiteRT", "exact")
    for name in options.model:
        model, rows = NETWORKS[name](), {batch: [] for batch in options.batch}
        for to in ("savedmodel", "tflite"):
            contenders = three_exports(model, folder / name / to, to)
            for batch, row in rows.items():
                times = race_runtimes(contenders, model.input(batch), options.seconds)
                row += [f"{times[x] / times['unguarded']:.2f}" for x in ("default", "exact")]
        for batch, row in rows.items():
            print_row(f"{name}, batch {batch}", *row)
