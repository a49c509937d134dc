"""A traced function, and what turns it into TensorFlow ops: checks, lowering and gradient."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import tensorflow as tf

from jax2tf import dtypes, gradients
from jax2tf.dims import Shape
from jax2tf.emit import Store, captured, emit, weights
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

        def run(inputs: Sequence[Tensor], sizes: Mapping[str, Any]) -> list[Tensor]:
            return emit(self.graph(target), inputs, target, sizes, self.store)

        return run_checked(self.names, shapes, tensors, target, run)

    @functools.cached_property
    def _backward(self) -> Program:
        with jax.enable_x64(self._x64):
            return Program(gradients.vjp_jaxpr(self.jaxpr), self.names, self.mode, self.store)

    def store_constants(self) -> None:
        """Hand the weights of the function and of its gradient to the store ahead of tracing."""
        graphs = [self.graph(self.mode.target)]
        with contextlib.suppress(*gradients.NO_GRADIENT):
            graphs.append(self._backward.graph(self.mode.target))
        for graph in graphs:
            for _, array in weights(graph, self.mode.target):
                self.store(array)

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
    names: Sequence[str],
    shapes: Sequence[Shape],
    tensors: Sequence[Tensor],
    target: Target,
    run: Callable[[Sequence[Tensor], Mapping[str, Any]], list[Tensor]],
) -> list[Tensor]:
    """Call `run(tensors, free dimensions)` so that it computes only on inputs that fit."""
    sizes = Sizes(names, shapes[: len(names)], tensors[: len(names)])
    values = sizes.values
    if not (checks := sizes.check(at_run_time="Assert" in target.ops)):
        return run(tensors, values)
    with tf.control_dependencies(checks):
        values = {k: n if isinstance(n, int) else tf.identity(n) for k, n in values.items()}
        tensors = [x if x.shape.is_fully_defined() else tf.identity(x) for x in tensors]
    results = run(tensors, values)
    with tf.control_dependencies(checks):
        return [tf.identity(result) for result in results]
