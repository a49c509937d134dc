"""An entry point of an export: one signature, traced, with names for its inputs and outputs."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef
from jax.typing import ArrayLike

from jax2tf import dims
from jax2tf.frontend import compat, mutation, trace_errors, trees
from jax2tf.frontend.binding import takes_keywords
from jax2tf.frontend.compat_dims import recording_comparisons
from jax2tf.frontend.importer import import_jaxpr, physical, trace_flat
from jax2tf.frontend.input_ranges import parse_ranges
from jax2tf.frontend.inputs import Feeds, Inputs
from jax2tf.frontend.parameters import Parameters
from jax2tf.frontend.sizes import Sizes, axes_of, constraints_hold
from jax2tf.frontend.state import RESET_SIGNATURE, State, checked_update, output_name
from jax2tf.frontend.trees import Function, Tree
from jax2tf.ir.builder import Builder, TensorType
from jax2tf.ir.graph import Graph, Origin, prune

DEFAULT_SIGNATURE = "serving_default"


@dataclasses.dataclass(frozen=True)
class Signature:
    """A further function of the same weights. The fields are as `export`'s arguments."""

    fn: Function
    inputs: Mapping[str, Tree]
    _: dataclasses.KW_ONLY
    constraints: Sequence[str] = ()
    examples: Sequence[Mapping[str, Tree]] = ()
    preprocess: Tree = None
    postprocess: Callable[[Tree], Tree] | None = None
    ranges: Mapping[str, tuple[float, float]] | None = None


class Entry:
    """A signature traced to a jaxpr.

    The jaxpr takes `inputs` and then the weights, and returns `outputs`. Both end with the state;
    `own_outputs` are without it, and `own_inputs` have only the parts that are given as specs. With
    `track_changes`, the jaxpr also returns the new values of the weights whose indices are in
    `changed`.
    """

    def __init__(
        self,
        name: str,
        signature: Signature,
        parameters: Parameters,
        state: State | None = None,
        *,
        track_changes: bool = False,
    ) -> None:
        self.name, self.signature, self.parameters = name, signature, parameters
        self.state = state or State()
        self._read_inputs()
        self._trace(track_changes)

    def _read_inputs(self) -> None:
        signature, state = self.signature, self.state
        self.own_inputs = own = Inputs(signature.inputs, signature.constraints, state.specs)
        self.ranges = parse_ranges({} if signature.ranges is None else signature.ranges, own.types)
        self._by_name = takes_keywords(signature.fn, own.trees.arguments, state.given is not None)
        trees.check_distinct(
            names := [*own.trees.leaves, *state.names], "inputs and parts of the state"
        )
        types = own.types | {name: (x.shape, x.dtype) for name, x in state.initial.items()}
        self.inputs: dict[str, TensorType] = {name: types[name] for name in names}
        # NumPy makes 64-bit arrays unasked, so only a spec can ask for more than JAX computes in.
        # State cannot, since it has to come in as it goes out.
        self.declared_dtypes = {name: dtype for name, (_, dtype) in self.inputs.items()}
        specs = {name: own.specs[name] for name in own.trees.leaves}
        self.declared_dtypes |= {n: x.dtype for n, x in specs.items() if x.example is None}
        self.given_arrays = {n: x.example for n, x in own.specs.items() if x.example is not None}
        self.input_shapes = [shape for shape, _ in self.inputs.values()]
        self.dynamic_dims = [n for s in self.input_shapes for n in s if not dims.is_static(n)]
        self.constraints = compat.constraints_of(self.dynamic_dims[0]) if self.dynamic_dims else []

    def _trace(self, track_changes: bool) -> None:
        self.changed: list[int] = []
        order: list[int] = []

        def traced(inputs: Sequence[ArrayLike], arrays: Sequence[ArrayLike]) -> Tree:
            results, new_state, changed = self._run(inputs, arrays)
            order.extend(trees.written_order(results))
            self.changed = list(changed) if track_changes else []
            return results, new_state, [changed[index] for index in self.changed]

        abstract = [jax.ShapeDtypeStruct(*result) for result in self.inputs.values()]
        try:
            with recording_comparisons(self.dynamic_dims) as comparisons:
                self.jaxpr, (results, *_) = trace_flat(traced, [abstract, self.parameters.arrays])
        except Exception as error:
            leaves = self.own_inputs.abstract_leaves()
            arguments = self.own_inputs.abstract() | {n: leaves[n] for n in self.state.specs}
            if explained := trace_errors.explain(error, self.name, arguments, self._traces):
                raise explained from error
            raise
        self.comparisons = list(dict.fromkeys(comparisons))
        # In the jaxpr's order, which has a dict's keys sorted.
        self.own_outputs = trees.output_names(results)
        self.state_outputs = list(map(output_name, self.state.names))
        trees.check_distinct(names := self.own_outputs + self.state_outputs, "outputs")
        self.outputs = dict(zip(names, map(physical, self.jaxpr.out_avals)))
        self.outputs_as_written = [names[index] for index in order] + self.state_outputs
        self.output_tree: PyTreeDef = jax.tree.structure(results)
        self.renamed_outputs = dict(trees.renamed_outputs(results))

    def call(self, inputs: Sequence[ArrayLike], arrays: Sequence[ArrayLike]) -> Tree:
        """Call the user's function on flat inputs and weights; return (outputs, new state)."""
        return self._run(inputs, arrays)[:2]

    def retrace(self, inputs: Iterable[Tree]) -> tuple[compat.Jaxpr, Tree]:
        """Trace `call` on inputs of other shapes; return the jaxpr and its results' shapes."""
        return trace_flat(self.call, [list(inputs), self.parameters.arrays])

    def _run(
        self, inputs: Sequence[Tree], arrays: Sequence[ArrayLike]
    ) -> tuple[Tree, list[ArrayLike], dict[int, jax.Array]]:
        """Return the outputs, the new state, and by index the weights that the call replaced."""
        state, parameters = self.state, self.parameters
        # From the graph's arrays to the function's: typed keys, shardings, and nested trees.
        impls = self.own_inputs.key_impls | state.key_impls
        shardings = self.own_inputs.shardings | state.shardings
        values = {
            name: jax.random.wrap_key_data(x, impl=impls[name]) if name in impls else x
            for name, x in zip(self.inputs, inputs)
        }
        values |= {name: jax.sharding.reshard(values[name], x) for name, x in shardings.items()}
        arrays = [values[state.found[i]] if i in state.found else x for i, x in enumerate(arrays)]
        params = parameters.with_arrays(arrays)
        arguments = self.own_inputs.trees.nested(
            values[name] for name in self.own_inputs.trees.leaves
        )
        old = state.trees.nested(values[name] for name in state.trees.leaves)

        before = mutation.snapshot(params)
        results, new = state.split(self._call(params, old, arguments), self.name)
        by_name = mutation.changes(before, mutation.snapshot(params))
        changed = {i: by_name[name] for i, name in enumerate(parameters.names) if name in by_name}
        new |= {name: changed.get(index, values[name]) for index, name in state.found.items()}

        trees.check_depth(results, "the function's result")
        results = trees.with_field_names(results)
        if (new or changed) and not jax.tree.leaves(results):
            results = _placeholder_output()
        updates = [checked_update(name, values[name], x, self.name) for name, x in new.items()]
        return results, updates, changed

    def _call(self, params: Tree, state: dict[str, Tree], arguments: dict[str, Tree]) -> Tree:
        args, kwargs = ((), arguments) if self._by_name else (arguments.values(), {})
        return self.signature.fn(params, *state.values(), *args, **kwargs)

    def _traces(self, arguments: dict[str, Tree]) -> bool:
        """Whether the function traces on these abstract arguments, and specs of the state."""
        specs = {name: arguments[name] for name in self.state.specs}
        arguments = {name: arguments[name] for name in self.own_inputs.trees.arguments}

        def run(arrays: Sequence[ArrayLike], state: Tree, values: list[Tree]) -> None:
            self._call(self.parameters.with_arrays(arrays), state, dict(zip(arguments, values)))

        state = self.state.nested(specs)
        try:
            jax.eval_shape(run, self.parameters.arrays, state, list(arguments.values()))
        except Exception:
            return False
        return True

    def in_order(self, feeds: Feeds) -> list[np.ndarray]:
        """The inputs and the state of one call, in the order in which the jaxpr takes them."""
        return [feeds[name] for name in self.inputs]

    def meets_constraints(self, sizes: Mapping[str, int]) -> bool:
        return constraints_hold(self.constraints, sizes)

    def sizes_of(self, feeds: Feeds) -> dict[str, int]:
        """The size of each dynamic dimension in `feeds`. Raises if they do not fit the specs."""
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


class ResetEntry(Entry):
    """The entry point that restores the initial value of the state that an export holds."""

    def __init__(self, parameters: Parameters, state: State) -> None:
        super().__init__(RESET_SIGNATURE, Signature(lambda *_: None, {}), parameters, state)

    def _run(
        self, inputs: Sequence[Tree], arrays: Sequence[ArrayLike]
    ) -> tuple[Tree, list[ArrayLike], dict[int, jax.Array]]:
        return _placeholder_output(), list(map(_fill_if_uniform, self.state.initial.values())), {}


def _placeholder_output() -> Tree:
    """An output for a signature that has none: runtimes need one, and not all take a boolean."""
    return {"done": np.ones(1, np.int32)}


def _fill_if_uniform(array: np.ndarray) -> ArrayLike:
    """The array as a fill if all its elements are equal, so that an empty cache takes no room."""
    bits = np.ravel(array).view(f"V{array.itemsize}")
    return jnp.full(array.shape, array.flat[0]) if array.size and (bits == bits[0]).all() else array
