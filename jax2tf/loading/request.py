"""What the user asks of a model (`Request`), and the result of loading it (`Model`)."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import jax

from jax2tf.errors import InputError, InputTypeError, listing
from jax2tf.frontend import compat, mutation, shape_hints
from jax2tf.frontend.trees import Function, Tree, in_order_of, path_name
from jax2tf.loading.checkpoints import Checkpoint, Note, read_checkpoint
from jax2tf.loading.weights import SavedWeights, describe_array

# Arguments by which models choose between training and inference, with the value for inference.
INFERENCE_FLAGS = {
    "train": False,
    "training": False,
    "is_training": False,
    "deterministic": True,
    "use_running_average": True,
    "inference": True,
}


@dataclasses.dataclass(frozen=True)
class Request:
    """How to load a model and call it."""

    name: str
    inputs: Mapping[str, Tree]  # By argument, a pytree of objects with a shape and a dtype.
    note: Note
    checkpoint: Checkpoint | None = None
    build: Mapping[str, object] = dataclasses.field(default_factory=dict)  # For a factory.
    constants: Mapping[str, object] = dataclasses.field(default_factory=dict)  # For each call.
    method: str | None = None
    vmap: bool = False
    other_methods: Sequence[Request] = ()
    # Whether the user's own functions get the model too, and so may read any of its weights.
    is_shared: bool = False

    def silent(self) -> Request:
        return dataclasses.replace(self, note=lambda text: None)

    def saved(self, own_params: Tree = None) -> SavedWeights | None:
        """The weights to load: the checkpoint's, or else those that came with the model."""
        if (given := self.checkpoint) is not None:
            tree, label = read_checkpoint(given.path, self.note), str(given.path)
            options = given.key, given.ignore_extra, given.ignore_missing
            return SavedWeights(tree, label, self.note, *options)
        if own_params is None:
            return None
        return SavedWeights(own_params, f"the tree of parameters for {self.name}", self.note)

    def needs_weights(self, because: str) -> InputError:
        return InputError(f"{self.name} {because}; give its checkpoint with `params`")

    def abstract_inputs(self) -> list[Tree]:
        """The inputs as the model sees them, which under `vmap` is one example of each."""

        def abstract(spec: Tree) -> jax.ShapeDtypeStruct:
            if self.vmap and not spec.shape:
                raise InputError(
                    "--vmap maps over the first axis of every input, so none can be a scalar"
                )
            dtype = jax.dtypes.canonicalize_dtype(spec.dtype, allow_extended_dtype=True)
            return jax.ShapeDtypeStruct(spec.shape[self.vmap :], dtype)

        return [in_order_of(tree, jax.tree.map(abstract, tree)) for tree in self.inputs.values()]

    def describe_inputs(self) -> str:
        leaves = jax.tree.leaves_with_path(dict(self.inputs))
        return listing(f"'{path_name(path, '_')}': {describe_array(x)}" for path, x in leaves)

    def check_input_shapes(
        self, sizes: Iterable[int], attempt: Callable[[Request], object]
    ) -> None:
        """After `attempt` has failed, raise if it succeeds once an input has another shape.

        `sizes` are the numbers in its error, from which those shapes are guessed.
        """

        def succeeds(inputs: dict[str, Tree]) -> bool:
            try:
                attempt(dataclasses.replace(self.silent(), inputs=inputs))
            except Exception:
                return False
            return True

        batched = dict(zip(self.inputs, dataclasses.replace(self, vmap=False).abstract_inputs()))
        if suggestion := shape_hints.suggest_shape(batched, sizes, succeeds):
            raise InputTypeError(suggestion) from None


class Model(NamedTuple):
    """A model as `export` takes it: `fn(params, *inputs)`, and its params."""

    fn: Function
    params: Tree

    def trace(self, request: Request) -> compat.Jaxpr:
        arguments = [self.params, *request.abstract_inputs()]
        return jax.make_jaxpr(lambda values: self.fn(*in_order_of(arguments, values)))(arguments)

    def tracing_error(self, request: Request) -> Exception | None:
        try:
            self.trace(request)
        except Exception as error:
            return error
        return None

    def vmapped(self) -> Model:
        """The model, mapped over the first axis of every input."""

        def batched(params: Tree, *inputs: Tree) -> Tree:
            before = mutation.snapshot(params)
            outputs = jax.vmap(lambda *example: self.fn(params, *example))(*inputs)
            if changed := mutation.changes(before, mutation.snapshot(params)):
                raise InputError(
                    f"each example would change {listing(changed)}, so the model cannot be mapped "
                    "over a batch; give the inputs of one example"
                )
            return outputs

        return Model(batched, self.params)
