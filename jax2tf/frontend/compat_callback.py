"""JAX's private machinery for a primitive that runs Python on the host."""

from collections.abc import Sequence

from jax._src import callback, core, effects
from jax._src.interpreters import mlir

from jax2tf.frontend.compat import JaxObject
from jax2tf.frontend.trees import Function


class HostEffect(effects.Effect):
    """Keeps a call from being dropped or duplicated."""


class OrderedHostEffect(HostEffect):
    """Also keeps calls in the program's order."""


UNORDERED, ORDERED = HostEffect(), OrderedHostEffect()
effects.ordered_effects.add_type(OrderedHostEffect)
for _allowed in (
    effects.lowerable_effects,
    effects.control_flow_allowed_effects,
    effects.custom_derivatives_allowed_effects,
    effects.remat_allowed_effects,
):
    _allowed.add_type(HostEffect)


def is_eager() -> bool:
    """Whether a primitive applied now would run at once, under no transformation."""
    return core.trace_state_clean()


def lower_to_host(
    ctx: JaxObject, function: Function, operands: Sequence[JaxObject], effect: HostEffect | None
) -> Sequence[JaxObject]:
    """Lower a primitive to a StableHLO callback that runs `function` on the host."""
    ordered = effect is ORDERED
    results, token, _ = callback.emit_python_callback(
        ctx,
        function,
        ctx.tokens_in.get(ORDERED) if ordered else None,
        list(operands),
        ctx.avals_in,
        ctx.avals_out,
        has_side_effect=effect is not None,
        returns_token=ordered,
        sharding=callback._callback_op_sharding(
            ctx.module_context.axis_context, None, ctx.avals_out
        ),
    )
    if ordered:
        ctx.set_tokens_out(ctx.tokens_in.update_tokens(mlir.TokenSet({ORDERED: token})))
    return results
