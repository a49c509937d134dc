"""One function of an export, traced, with names for its inputs and outputs."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef
from jax.typing import ArrayLike

from jax2tf import dims
from jax2tf.errors import InputError, InputTypeError, Jax2TfError, summary
from jax2tf.frontend import mutation, shape_errors, untraceable
from jax2tf.frontend.binding import takes_keywords
from jax2tf.frontend.compat_dims import recording_comparisons
from jax2tf.frontend.importer import import_jaxpr, physical, trace_flat
from jax2tf.frontend.inputs import Feeds, Inputs
from jax2tf.frontend.parameters import Parameters
from jax2tf.frontend.ranges import parse_ranges
from jax2tf.frontend.sizes import Sizes, axes_of
from jax2tf.frontend.state import RESET_SIGNATURE, State, output_name
from jax2tf.frontend.trees import (
    Tree,
    check_depth,
    check_distinct,
    output_names,
    renamed_outputs,
    with_field_names,
    written_order,
)
from jax2tf.ir.builder import Builder, TensorType
from jax2tf.ir.graph import Graph, Origin, prune

DEFAULT_SIGNATURE = "serving_default"


@dataclasses.dataclass(frozen=True)
class Signature:
    """A further function of the same weights. The fields are as `export`'s arguments."""

    fn: Callable[..., Tree]
    inputs: Mapping[str, Tree]
    _: dataclasses.KW_ONLY
    constraints: Sequence[str] = ()
    examples: Sequence[Mapping[str, Tree]] = ()
    preprocess: Any = None
    postprocess: Callable[[Tree], Tree] | None = None
    ranges: Mapping[str, tuple[float, float]] | None = None


class Entry:
    """The state follows the function's own inputs, and its new values follow its own outputs.

    With `watch`, the jaxpr's last results are the new values of the arrays in `changed`.
    """

    def __init__(
        self,
        name: str,
        signature: Signature,
        parameters: Parameters,
        state: State | None = None,
        *,
        watch: bool = False,
    ) -> None:
        self.name, self.signature, self.parameters = name, signature, parameters
        self.state = state = state or State()
        self.own_inputs = own = Inputs(signature.inputs, signature.constraints)
        self.ranges = parse_ranges({} if signature.ranges is None else signature.ranges, own.types)
        self._by_name = takes_keywords(signature.fn, own.trees.arguments, state.given is not None)
        check_distinct([*own.types, *state.initial], "inputs and parts of the state")
        kept = {name: (x.shape, x.dtype) for name, x in state.initial.items()}
        self.inputs: dict[str, TensorType] = own.types | kept
        # NumPy makes 64-bit arrays unasked, so only a spec can ask for more than JAX computes in.
        self.declared_dtypes = {name: dtype for name, (_, dtype) in self.inputs.items()}
        self.declared_dtypes |= {n: x.dtype for n, x in own.specs.items() if x.example is None}
        self.given_arrays = {n: x.example for n, x in own.specs.items() if x.example is not None}
        self.input_shapes = [shape for shape, _ in self.inputs.values()]
        self.dynamic_dims = [
            n for shape in self.input_shapes for n in shape if not dims.is_static(n)
        ]
        self.changed: list[int] = []
        order: list[int] = []

        def traced(inputs: Sequence[ArrayLike], arrays: Sequence[ArrayLike]) -> Tree:
            results, new_state, changed = self._run(inputs, arrays)
            order.extend(written_order(results))
            self.changed = list(changed) if watch else []
            return results, new_state, [changed[place] for place in self.changed]

        abstract = [jax.ShapeDtypeStruct(*result) for result in self.inputs.values()]
        try:
            with recording_comparisons(self.dynamic_dims) as comparisons:
                self.jaxpr, (results, *_) = trace_flat(traced, [abstract, parameters.arrays])
        except Exception as error:
            if explained := self._explained(error):
                raise explained from error
            raise
        self.comparisons = list(dict.fromkeys(comparisons))
        # In the jaxpr's order, which has a dict's keys sorted.
        self.own_outputs = output_names(results)
        self.state_outputs = list(map(output_name, kept))
        check_distinct(names := self.own_outputs + self.state_outputs, "outputs")
        self.outputs = dict(zip(names, map(physical, self.jaxpr.out_avals)))
        self.outputs_as_written = [names[place] for place in order] + self.state_outputs
        self.output_tree: PyTreeDef = jax.tree.structure(results)
        self.renamed_outputs = dict(renamed_outputs(results))

    def call(self, inputs: Sequence[ArrayLike], arrays: Sequence[ArrayLike]) -> Tree:
        return self._run(inputs, arrays)[:2]

    def _run(
        self, inputs: Sequence[Tree], arrays: Sequence[ArrayLike]
    ) -> tuple[Tree, list[ArrayLike], dict[int, jax.Array]]:
        """The outputs, the new state, and by place the weights that the call has replaced."""
        state, parameters = self.state, self.parameters
        impls = self.own_inputs.key_impls | state.key_impls
        shardings = self.own_inputs.shardings | state.shardings
        values = {
            name: jax.random.wrap_key_data(x, impl=impls[name]) if name in impls else x
            for name, x in zip(self.inputs, inputs)
        }
        values |= {name: jax.sharding.reshard(values[name], x) for name, x in shardings.items()}
        arrays = [values[state.found[i]] if i in state.found else x for i, x in enumerate(arrays)]
        params = parameters.with_arrays(arrays)
        before = mutation.snapshot(params)
        arguments = self.own_inputs.trees.nested(values[name] for name in self.own_inputs.types)
        old = state.trees.nested(values[name] for name in state.trees.leaves)
        results, new = state.split(self._call(params, old, arguments), self.name)
        by_name = mutation.changes(before, mutation.snapshot(params))
        changed = {i: by_name[name] for i, name in enumerate(parameters.names) if name in by_name}
        new |= {name: changed.get(place, values[name]) for place, name in state.found.items()}
        check_depth(results, "the function's result")
        results = with_field_names(results)
        if (new or changed) and not jax.tree.leaves(results):
            results = _done()
        return results, [state.checked(name, x, self.name) for name, x in new.items()], changed

    def _call(self, params: Tree, state: dict[str, Tree], arguments: dict[str, Tree]) -> Tree:
        args, kwargs = ((), arguments) if self._by_name else (arguments.values(), {})
        return self.signature.fn(params, *state.values(), *args, **kwargs)

    def _explained(self, error: Exception) -> InputError | None:
        if isinstance(error, Jax2TfError):
            return None
        if variable := mutation.closed_over_variable(error):
            return InputError(
                f"{self.name} changes {variable}, in a module that it closes over; pass the module "
                "as fn or as params, and what it changes is kept as state. If it is still in "
                "training mode, call its eval()"
            )

        def fits(arguments: dict[str, Tree]) -> bool:
            def run(arrays: Sequence[ArrayLike], state: Tree, values: list[Tree]) -> None:
                params = self.parameters.with_arrays(arrays)
                self._call(params, state, dict(zip(arguments, values)))

            state = self.state.trees.nested(self.state.trees.leaves.values())
            try:
                jax.eval_shape(run, self.parameters.arrays, state, list(arguments.values()))
            except Exception:
                return False
            return True

        if refusal := untraceable.explained(error, self.own_inputs.abstract(), fits):
            return refusal
        cause = shape_errors.blame(self.own_inputs.abstract(), shape_errors.sizes_in(error), fits)
        return InputTypeError(f"{cause}. As it is: {summary(error)}") if cause else None

    def sizes_of(self, feeds: Feeds) -> dict[str, int]:
        """The dynamic dimensions, from arrays that are checked against the specs."""
        inputs = self.own_inputs.types.items()
        sizes = Sizes(a for n, (shape, _) in inputs for a in axes_of(n, shape, feeds[n].shape))
        sizes.check()
        return sizes.values

    def frozen_graph(self) -> Graph:
        """The imported graph, with the parameters as constants."""
        builder = Builder()
        inputs = [builder.input(*result) for result in self.inputs.values()]
        weights = [builder.constant(array) for array in self.parameters.host_arrays()]
        for name, weight in zip(self.parameters.names, weights):
            weight.origin = Origin((name,), weight.dtype)
        outputs = builder.inline(import_jaxpr(self.jaxpr), inputs + weights)
        return prune(builder.finish(inputs, outputs))


class Reset(Entry):
    """The signature that restores the state which a file holds."""

    def __init__(self, parameters: Parameters, state: State) -> None:
        super().__init__(RESET_SIGNATURE, Signature(lambda *_: None, {}), parameters, state)

    def _run(
        self, inputs: Sequence[Tree], arrays: Sequence[ArrayLike]
    ) -> tuple[Tree, list[ArrayLike], dict[int, jax.Array]]:
        return _done(), list(map(_compact, self.state.initial.values())), {}


def _done() -> Tree:
    """Runtimes want an output of each signature, and not all of them take a boolean."""
    return {"done": np.ones(1, np.int32)}


def _compact(array: np.ndarray) -> ArrayLike:
    """An empty cache takes no room in the file."""
    bits = np.ravel(array).view(f"V{array.itemsize}")
    return jnp.full(array.shape, array.flat[0]) if array.size and (bits == bits[0]).all() else array
