"""What is asked of a model, and what loading it gives."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from jax2tf.errors import InputError, InputTypeError, listing
from jax2tf.frontend import mutation, shape_errors
from jax2tf.frontend.trees import Tree, in_order_of, path_name
from jax2tf.loading.checkpoints import Checkpoint, Note, read_checkpoint
from jax2tf.loading.weights import Saved, describe_array

INFERENCE_FLAGS = {
    "train": False,
    "training": False,
    "is_training": False,
    "deterministic": True,
    "use_running_average": True,
    "inference": True,
}


class Model(NamedTuple):
    fn: Callable[..., Tree]
    params: Tree


@dataclasses.dataclass(frozen=True)
class Request:
    name: str
    # By argument, a pytree of objects with a shape and a dtype.
    inputs: Mapping[str, Tree]
    note: Note
    checkpoint: Checkpoint | None = None
    build: Mapping[str, object] = dataclasses.field(default_factory=dict)
    constants: Mapping[str, object] = dataclasses.field(default_factory=dict)
    method: str | None = None
    vmap: bool = False
    # For further methods of the model, and whether functions that we cannot see into use it too.
    others: Sequence["Request"] = ()
    shared: bool = False

    def saved(self, own_params: Tree = None) -> Saved | None:
        """A model's weights: those of the checkpoint, or else those that came with it."""
        if (given := self.checkpoint) is not None:
            tree, label = read_checkpoint(given.path, self.note), str(given.path)
            return Saved(
                tree, label, self.note, given.key, given.ignore_extra, given.ignore_missing
            )
        if own_params is None:
            return None
        return Saved(own_params, f"the tree of parameters for {self.name}", self.note)


def needs_weights(request: Request, because: str) -> InputError:
    return InputError(f"{request.name} {because}; give its checkpoint with `params`")


def abstract_inputs(request: Request) -> list[Tree]:
    """The inputs as the model sees them, which under --vmap is one example of each."""

    def abstract(spec: Any) -> jax.ShapeDtypeStruct:
        if request.vmap and not spec.shape:
            raise InputError(
                "--vmap maps over the first axis of every input, so none can be a scalar"
            )
        dtype = jax.dtypes.canonicalize_dtype(spec.dtype, allow_extended_dtype=True)
        return jax.ShapeDtypeStruct(spec.shape[request.vmap :], dtype)

    return [in_order_of(tree, jax.tree.map(abstract, tree)) for tree in request.inputs.values()]


def declared(request: Request) -> str:
    leaves = jax.tree.leaves_with_path(dict(request.inputs))
    return listing(f"'{path_name(path, '_')}': {describe_array(x)}" for path, x in leaves)


def traced(model: Model, request: Request) -> Tree:
    """The jaxpr, from dicts in the user's order."""
    arguments = [model.params, *abstract_inputs(request)]
    return jax.make_jaxpr(lambda values: model.fn(*in_order_of(arguments, values)))(arguments)


def trace_error(model: Model, request: Request) -> Exception | None:
    try:
        traced(model, request)
    except Exception as error:
        return error
    return None


def blame_input(
    request: Request, sizes: Iterable[int], attempt: Callable[[Request], object]
) -> None:
    """Raises if `attempt`, which has failed, succeeds once an input has another shape."""

    def fits(inputs: dict[str, Tree]) -> bool:
        try:
            attempt(dataclasses.replace(request, inputs=inputs, note=lambda text: None))
        except Exception:
            return False
        return True

    whole = abstract_inputs(dataclasses.replace(request, vmap=False))
    if cause := shape_errors.fitting_shape(dict(zip(request.inputs, whole)), sizes, fits):
        raise InputTypeError(cause) from None


def vmapped(model: Model) -> Model:
    def batched(params: Tree, *inputs: Tree) -> Tree:
        before = mutation.snapshot(params)
        outputs = jax.vmap(lambda *example: model.fn(params, *example))(*inputs)
        if changed := mutation.changes(before, mutation.snapshot(params)):
            raise InputError(
                f"each example would change {listing(changed)}, so the model cannot be mapped "
                "over a batch; give the inputs of one example"
            )
        return outputs

    return Model(batched, model.params)
