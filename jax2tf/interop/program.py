"""A jaxpr as a TensorFlow function: it is lowered on first use, and carries JAX's gradient."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import jax
import numpy as np
import tensorflow as tf

from jax2tf.backends.tensorflow.checks import assert_checks
from jax2tf.backends.tensorflow.compat import being_compiled, in_save_context, stop_recording
from jax2tf.backends.tensorflow.context import (
    ConcreteFunction,
    FlatFunction,
    Tensor,
    TensorFlowTarget,
)
from jax2tf.backends.tensorflow.emit import (
    GraphAndMessages,
    Store,
    captured,
    checks_as_output,
    emit_without_assertions,
    tensor_spec,
    weights,
)
from jax2tf.backends.tensorflow.native import NativeOptions, calls_tensorflow, native_graph
from jax2tf.backends.tensorflow.sizes import run_checked
from jax2tf.backends.tensorflow.targets import COMPILED
from jax2tf.frontend import compat
from jax2tf.frontend.importer import import_jaxpr, physical
from jax2tf.interop import gradients
from jax2tf.ir.arrays import ArrayKey
from jax2tf.passes.empty_arrays import guard_small_inputs
from jax2tf.passes.pipeline import lower

# A second derivative is several times its function's size, and slows every save and load.
_MOST_EQUATIONS_FOR_SECOND_ORDER = 100
_WITHOUT_GRADIENT = "this function was converted with with_gradient=False; convert it with True"
_ORDER_NOT_SAVED = (
    "derivatives of this order were not saved; apply jax.grad before converting the function"
)


@dataclass(frozen=True)
class Mode:
    """How to convert: for which target, whether as StableHLO, and whether with a gradient."""

    target: TensorFlowTarget
    native: NativeOptions | None = None
    with_gradient: bool = True
    optimise: bool = True


class _SharedConstants:
    """One tensor for each constant of a function, which all its traces and gradients use."""

    def __init__(self) -> None:
        self._tensors: dict[ArrayKey, Tensor] = {}

    def forward(self, array: np.ndarray) -> Tensor:
        if not tf.compat.v1.executing_eagerly_outside_functions():
            return tf.constant(array)  # A tensor of one `tf.Graph` cannot be used in another.
        if (key := ArrayKey(array)) not in self._tensors:
            with tf.init_scope():
                self._tensors[key] = tf.constant(array)
        return tf.convert_to_tensor(self._tensors[key])

    def backward(self, array: np.ndarray) -> Tensor:
        if ArrayKey(array) in self._tensors:
            return self.forward(array)
        # A saved gradient may capture only what its function does.
        return tf.constant(array) if in_save_context() else captured(array)


class Program:
    """A jaxpr as a function of flat tensors.

    Args:
      names: Those of the leading inputs, for messages.
      store: Makes the tensor for a large constant. By default all traces share one.
      reports_failure: Return the failure of the checks last, for the caller to enforce.
    """

    def __init__(
        self,
        jaxpr: compat.Jaxpr,
        names: Sequence[str],
        mode: Mode,
        store: Store | None = None,
        *,
        reports_failure: bool = False,
    ) -> None:
        self._reports_failure = reports_failure
        self.jaxpr, self.names, self.mode = jaxpr, names, mode
        shared = _SharedConstants()
        self.store, self._gradient_store = store or shared.forward, store or shared.backward
        self._saves_second_order = store is None
        self._x64 = compat.x64_is_on()
        self._graphs: dict[TensorFlowTarget, GraphAndMessages] = {}
        self._by_shapes: dict[Hashable, ConcreteFunction] = {}

    def checked(self, target: TensorFlowTarget) -> GraphAndMessages:
        """The graph lowered for `target`, with its checks gathered into one result."""
        if target not in self._graphs:
            with jax.enable_x64(self._x64):
                if self.mode.native and not calls_tensorflow(self.jaxpr):
                    graph = native_graph(self.jaxpr, self.mode.native)
                else:
                    graph = lower(import_jaxpr(self.jaxpr), target, optimise=self.mode.optimise)
                    graph = guard_small_inputs(graph)
            self._graphs[target] = checks_as_output(graph)
        return self._graphs[target]

    def _forward(self, *tensors: Tensor) -> list[Tensor]:
        target = self.mode.target
        if not target.compiled and being_compiled():
            target = COMPILED
        shapes = [physical(aval)[0] for aval in self.jaxpr.in_avals]

        def run(inputs: Sequence[Tensor], sizes: Mapping[str, int | Tensor]) -> list[Tensor]:
            graph, messages = self.checked(target)
            results = emit_without_assertions(graph, inputs, target, sizes, self.store)
            return results if self._reports_failure else assert_checks(results, messages)

        return run_checked(self.names, shapes, tensors, run)

    def _forward_eagerly(self, *tensors: Tensor) -> list[Tensor]:
        if (shapes := tuple(x.shape for x in tensors)) not in self._by_shapes:
            function = tf.function(lambda *inputs: self._forward(*inputs), autograph=False)
            self._by_shapes[shapes] = function.get_concrete_function(*tensors)
        # A tape would have TensorFlow build a gradient of its own as soon as this is called.
        with stop_recording():
            return self._by_shapes[shapes](*tensors)

    @functools.cached_property
    def _backward(self) -> Program:
        with jax.enable_x64(self._x64):
            jaxpr = gradients.vjp_jaxpr(self.jaxpr)
            return Program(jaxpr, self.names, self.mode, self._gradient_store)

    def store_constants(self) -> None:
        """Hand the weights of the function and of its gradient to the store ahead of tracing."""
        graphs = [self.checked(self.mode.target).graph]
        with contextlib.suppress(*gradients.NO_GRADIENT):
            graphs.append(self._backward.checked(self.mode.target).graph)
        for graph in graphs:
            for _, array in weights(graph, self.mode.target):
                self.store(array)

    def _backward_in_library(self, tensors: Sequence[Tensor]) -> FlatFunction | None:
        """Add the gradient to the graph's library, so that its own gradient is saved too."""
        equations = sum(1 for _ in compat.equations(self.jaxpr))
        has_sources = gradients.inexact_indices(self.jaxpr.in_avals)
        if equations > _MOST_EQUATIONS_FOR_SECOND_ORDER or not has_sources:
            return None
        try:
            backward = self._backward
            results = map(physical, backward.jaxpr.in_avals[len(tensors) :])
            function = tf.function(lambda *xs: backward(*xs), autograph=False)
            specs = [*map(tf.TensorSpec.from_tensor, tensors), *(tensor_spec(*y) for y in results)]
            in_library = function.get_concrete_function(*specs)
        except gradients.NO_GRADIENT:
            return None
        in_library.add_to_graph(tf.compat.v1.get_default_graph())
        return lambda *xs: in_library(*xs) if gradients.in_saved_gradient() else backward(*xs)

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        forward = self._forward_eagerly if tf.executing_eagerly() else self._forward
        if not gradients.inexact_indices(self.jaxpr.out_avals):
            return forward(*tensors)
        if not self.mode.with_gradient:
            return gradients.without_gradient(forward, tensors, _WITHOUT_GRADIENT)
        if gradients.in_saved_gradient():
            return gradients.without_gradient(forward, tensors, _ORDER_NOT_SAVED)
        in_library = None

        def run(*inputs: Tensor) -> list[Tensor]:
            nonlocal in_library
            outputs = forward(*inputs)  # First, so that the gradient can share its constants.
            if self._saves_second_order and in_save_context():
                in_library = self._backward_in_library(tensors)
            return outputs

        return gradients.call_with_gradient(
            run, lambda: in_library or self._backward, self.jaxpr, tensors
        )
