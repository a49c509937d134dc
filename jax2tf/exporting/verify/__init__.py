"""Verification: running an export on its own runtime, and comparing it with JAX.

1. Choose inputs.
     samples        the user's examples and random inputs; they also calibrate, time and warm up
     probes         further calls that only verify, with `probe_inputs` at the model's `thresholds`
                    and at extreme magnitudes, and with dynamic dimensions at their `edge_sizes`
     size_limits    refuses sizes that would exhaust the machine
2. Get JAX's outputs for them.
     reference      compiles and runs JAX, with an `interpreter` that bounds loops and records the
                    branches taken
     cases          does steps 1 and 2, before anything is written: `make_cases`
3. Run the export.
     runner         runs every case on every runtime: `verify`; `gradients` for a trainable one
4. Compare.
     compare        the measure of error, which `tolerances` limits
     stability      excuses a difference that JAX shows too, when its `rounding` is changed
5. Report.
     explain        the error for a mismatch: the first equation that diverges, and the saved input
     result         otherwise, the largest error and what was not covered

`stored` runs the test cases that are kept with an export.
"""
