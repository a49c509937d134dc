"""A target's `translate`, for runtimes that cannot run the TensorFlow code that a user brings."""

from jax2tf.ir import ops
from jax2tf.ir.extensions import USERS_DECOMPOSITIONS, USERS_RULES
from jax2tf.ir.graph import Node
from jax2tf.ir.target import JaxFunction, Target


def translate_tensorflow(node: Node, target: Target) -> JaxFunction | None:
    """The TensorFlow code in a `call_tf` or in a user's rule, as JAX code."""
    has_rule = any(USERS_RULES.matching(node, target))
    if node.op != ops.CALL_TF and (
        not has_rule or any(USERS_DECOMPOSITIONS.matching(node, target))
    ):
        return None
    # Only a program that uses TensorFlow itself gets here.
    from jax2tf.interop.translation import in_jax

    return in_jax(node, target)
