"""A traced function, and what turns it into TensorFlow ops: checks, lowering and gradient."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import tensorflow as tf

from jax2tf import dtypes, gradients
from jax2tf.emit import Store, captured, emit
from jax2tf.frontend import compat
from jax2tf.frontend.importer import import_jaxpr, physical
from jax2tf.ir.graph import Graph
from jax2tf.native import NativeOptions, native_graph
from jax2tf.passes.pipeline import lower
from jax2tf.rules.checks import being_compiled
from jax2tf.rules.context import Tensor
from jax2tf.sizes import Sizes
from jax2tf.targets import COMPILED, TENSORFLOW, Target


@dataclass(frozen=True)
class Mode:
    target: Target
    native: NativeOptions | None = None
    with_gradient: bool = True
    optimise: bool = True


def trace_flat(function: Callable[..., Any], specs: Any) -> tuple[compat.Jaxpr, Any]:
    """Trace `function(*specs)` afresh, and return its jaxpr with the shapes of its results."""
    # JAX would otherwise reuse an earlier trace, with what the function closed over back then.
    return jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*specs)


class Program:
    """A jaxpr as a function of flat tensors. `names` label its leading inputs in messages."""

    def __init__(
        self, jaxpr: compat.Jaxpr, names: Sequence[str], mode: Mode, store: Store = captured
    ) -> None:
        self.jaxpr, self.names, self.mode, self.store = jaxpr, names, mode, store
        self._x64 = jax.config.jax_enable_x64
        self._graphs: dict[Target, Graph] = {}
        self._eager = tf.function(self._forward, autograph=False)

    def graph(self, target: Target) -> Graph:
        if target not in self._graphs:
            with jax.enable_x64(self._x64):
                if self.mode.native:
                    graph = native_graph(self.jaxpr, self.mode.native)
                else:
                    graph = lower(import_jaxpr(self.jaxpr), target, optimise=self.mode.optimise)
            self._graphs[target] = graph
        return self._graphs[target]

    def _forward(self, *tensors: Tensor) -> list[Tensor]:
        target = self.mode.target
        target = COMPILED if target == TENSORFLOW and being_compiled() else target
        shapes = [physical(aval)[0] for aval in self.jaxpr.in_avals]
        return run_checked(self.graph(target), self.names, shapes, tensors, target, self.store)

    @functools.cached_property
    def _backward(self) -> Program:
        with jax.enable_x64(self._x64):
            return Program(gradients.vjp_jaxpr(self.jaxpr), self.names, self.mode, self.store)

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        forward = self._forward
        if tf.executing_eagerly():
            self.graph(self.mode.target)  # Outside tf.function, which would garble a refusal.
            forward = self._eager
        if not any(dtypes.is_inexact(physical(aval)[1]) for aval in self.jaxpr.out_avals):
            return forward(*tensors)
        if not self.mode.with_gradient:
            return gradients.forbidden(forward, tensors)
        return gradients.attach(forward, lambda: self._backward, self.jaxpr, tensors)


def run_checked(
    graph: Graph,
    names: Sequence[str],
    shapes: Sequence[Any],
    tensors: Sequence[Tensor],
    target: Target,
    store: Store,
) -> list[Tensor]:
    """Emit `graph` so that it runs only on inputs that fit their specs."""
    sizes = Sizes(names, shapes[: len(names)], tensors[: len(names)])
    values = sizes.values
    if checks := sizes.check(at_run_time="Assert" in target.ops):
        with tf.control_dependencies(checks):
            values = {k: n if isinstance(n, int) else tf.identity(n) for k, n in values.items()}
            tensors = [x if x.shape.is_fully_defined() else tf.identity(x) for x in tensors]
    results = emit(graph, tensors, target, values, store)
    if not checks:
        return results
    with tf.control_dependencies(checks):
        return [tf.identity(result) for result in results]
