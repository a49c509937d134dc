"""What a recipe means for the passes that run before quantisation."""

from jax2tf.ir.target import Arithmetic
from jax2tf.quantise.recipe import CALIBRATED, Recipe, precisions_in


def arithmetic_of(recipe: Recipe | None) -> Arithmetic:
    if recipe and recipe.integer_io:
        return Arithmetic.INTEGER_ONLY
    rounds_activations = recipe and {*precisions_in(recipe)} & {*CALIBRATED, "dynamic", "int4"}
    return Arithmetic.QUANTISED if rounds_activations else Arithmetic.FLOAT
