"""Removing checks that cannot fail, and the prints and callbacks that a runtime lacks."""

from jax2tf.frontend import notices
from jax2tf.ir.builder import Builder, Rewrites
from jax2tf.ir.extensions import USERS_DECOMPOSITIONS, USERS_RULES
from jax2tf.ir.graph import Node, Value
from jax2tf.ir.target import Target


def dropping_effects(target: Target) -> Rewrites:
    rewrites = Rewrites()

    @rewrites.on("check")
    def remove_passing_check(b: Builder, node: Node) -> list[Value] | None:
        """check(False) -> nothing."""
        failed = node.inputs[0].const
        return [] if failed is not None and not failed else None

    @rewrites.on("debug_print", "debug_callback", "io_callback")
    def remove_callback(b: Builder, node: Node) -> list[Value] | None:
        """A print or a callback with no result -> nothing, with a warning."""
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
