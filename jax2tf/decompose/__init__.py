from jax2tf.decompose import (
    bits,
    complex,
    gamma,
    generators,
    incomplete,
    random,
    rounding,
    special,
    transcendental,
)  # noqa: F401
