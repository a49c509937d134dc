"""Rules and decompositions that users register. They take precedence over the built-in ones."""

from collections.abc import Callable

from jax2tf.ir import ops
from jax2tf.ir.graph import Node
from jax2tf.ir.table import Function, Table
from jax2tf.ir.target import Condition, Target

USERS_RULES, USERS_DECOMPOSITIONS = Table(), Table()
# The ops of those rules that name a kernel, and so have other dtypes widened for them.
WIDENED_FOR_USERS: set[str] = set()


def rule(
    primitive: str, *, needs: str | None = None, when: Condition | None = None
) -> Callable[[Function], Function]:
    """Register `function(ctx, *tensors, **params)` as the TensorFlow form of a primitive.

    Args:
      primitive: The primitive's name.
      needs: The TensorFlow op that does the work. The rule is used only for targets and dtypes
        that have that op; operands of other dtypes are widened for it.
      when: A further condition, `when(node, target)`.
    """

    def applies(node: Node, target: Target) -> bool:
        if needs:
            dtype = ops.computation_dtype(node)
            if not any(target.supports(op, dtype) for op in _ops_written_as(needs)):
                return False
        return when is None or when(node, target)

    if needs:
        WIDENED_FOR_USERS.add(primitive)
    return USERS_RULES.add(primitive, when=applies)


def _ops_written_as(tensorflow_op: str) -> list[str]:
    # Imported now, since `decomposition` serves programs that have no TensorFlow.
    from jax2tf.backends.tensorflow.op_names import OP_NAMES

    return [op for op, names in OP_NAMES.items() if tensorflow_op.split(":")[0] in names]


def decomposition(
    primitive: str, *, when: Condition | None = None
) -> Callable[[Function], Function]:
    """Register `function(*arrays, **params)`, written in JAX, as a primitive's meaning.

    It is used where no rule applies, and may return `NotImplemented` to decline a case.

    Args:
      primitive: The primitive's name.
      when: A further condition, `when(node, target)`.
    """
    return USERS_DECOMPOSITIONS.add(primitive, when=when)
