"""From the user's function to our graph.

    specs, inputs, input_ranges   what the user declares about the inputs
    parameters, state, mutation   the weights, and what is kept between calls
    entry, tracing                each signature traced to a jaxpr, as an `Entry`
    importer                      a jaxpr translated to a graph
    sizes, unnamed_dims, buckets  dynamic dimensions
    trace_errors, shape_hints     why a function did not trace

Only the `compat*` modules import `jax._src`.
"""
