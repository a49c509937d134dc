"""Groups of LiteRT's builtin operators, and facts about their operands."""

from jax2tf import dims
from jax2tf.dims import Shape


def group(names: str) -> frozenset[str]:
    return frozenset(names.split())


COMPARISONS = group("EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL")
BINARY = COMPARISONS | group("ADD SUB MUL DIV FLOOR_DIV FLOOR_MOD POW MAXIMUM MINIMUM")
POOLS = group("MAX_POOL_2D AVERAGE_POOL_2D")
CONVOLUTIONS_2D = group("CONV_2D DEPTHWISE_CONV_2D TRANSPOSE_CONV")
# The attribute that holds an operator's fused activation.
ACTIVATION = "fusedActivationFunction"
# The layers, whose second input is their weights, with the index of their bias.
BIAS_INDEX = {
    "FULLY_CONNECTED": 2,
    "CONV_2D": 2,
    "DEPTHWISE_CONV_2D": 2,
    "CONV_3D": 2,
    "TRANSPOSE_CONV": 3,
}


def static_sizes(shape: Shape) -> list[int]:
    """A shape with -1 for each dynamic dimension."""
    return [int(size) if dims.is_static(size) else -1 for size in shape]


def fits_constant_reshape(shape: Shape) -> bool:
    """Whether RESHAPE can take `static_sizes(shape)`, as it infers only one dimension."""
    return static_sizes(shape).count(-1) <= 1
