from jax2tf.decompose import (  # noqa: F401
    bits,
    complex,
    gamma,
    generators,
    incomplete,
    random,
    rounding,
    special,
    transcendental,
)
