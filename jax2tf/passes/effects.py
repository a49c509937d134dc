"""Prints and logging callbacks give no result. What a runtime lacks is left out.

So is a check that is known to pass.
"""

from jax2tf.frontend import notices
from jax2tf.ir.builder import Builder, Rewrites
from jax2tf.ir.extensions import USERS_DECOMPOSITIONS, USERS_RULES
from jax2tf.ir.graph import Node, Value
from jax2tf.ir.target import Target


def dropping_effects(target: Target) -> Rewrites:
    rewrites = Rewrites()

    @rewrites.on("check")
    def cannot_fail(b: Builder, node: Node) -> list[Value] | None:
        failed = node.inputs[0].const
        return [] if failed is not None and not failed else None

    @rewrites.on("debug_print", "debug_callback", "io_callback")
    def left_out(b: Builder, node: Node) -> list[Value] | None:
        is_users = USERS_RULES[node.op] or USERS_DECOMPOSITIONS[node.op]
        if node.outputs or is_users or node.op in target.kernels:
            return None
        if node.op == "debug_print":
            what, why = "jax.debug.print", f"{target.name} cannot print"
        else:
            what, why = "the callback", "a graph cannot call Python"
        notices.warn(f"{what} at {node.source} is left out: {why}")
        return []

    return rewrites
