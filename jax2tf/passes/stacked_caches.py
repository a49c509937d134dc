"""Taking apart a stack of caches, such as one for each layer, that the graph itself has joined.

Reads and updates of the stack go to its parts, until nothing needs the stack. Each part is then
updated once, in place; an update of one layer in the stack would wait for the next layer's.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from jax2tf.decompose.common import replace_axis
from jax2tf.ir.builder import Builder, Rewrites
from jax2tf.ir.graph import Graph, Node, Value
from jax2tf.ir.pattern import scalar
from jax2tf.passes.cache_blocks import UPDATE, Block, ints, is_cache
from jax2tf.passes.loops import unrolled
from jax2tf.passes.take_early import axis_before

UNSTACK_CACHES = Rewrites()


def _stack(x: Value) -> Node | None:
    """The concatenation that makes `x` of caches, one at each index of an axis."""
    join = x.made_by("concatenate")
    is_stack = join and len(join.inputs) == x.shape[join.params["dimension"]]
    return join if is_stack and is_cache(x) else None


def _joined(b: Builder, parts: Sequence[Value], axis: int) -> Value:
    shape = replace_axis(parts[0].shape, axis, len(parts))
    return b.op("concatenate", *parts, shape=shape, dimension=axis)


def _rows(b: Builder, x: Value, axis: int, start: int, count: int = 1) -> Value:
    return b.slice(x, replace_axis([0] * x.ndim, axis, start), replace_axis(x.shape, axis, count))


@UNSTACK_CACHES.on("stack")
def stack_by_concatenating(b: Builder, node: Node) -> Value | None:
    """stack(caches) -> concatenate(reshape(cache), ...)."""
    if not is_cache(node.inputs[0]):
        return None
    shape = replace_axis(node.output.shape, axis := node.params["axis"], 1)
    return _joined(b, [b.reshape(x, shape) for x in node.inputs], axis)


@UNSTACK_CACHES.on("unstack", "split")
def unstack_by_slicing(b: Builder, node: Node) -> list[Value] | None:
    """unstack(stack), split(stack) -> slice(stack), ..."""
    (x,), axis = node.inputs, node.params["axis"]
    if not _stack(x):
        return None
    sizes = node.params.get("sizes", [1] * len(node.outputs))
    parts = (_rows(b, x, axis, sum(sizes[:i]), size) for i, size in enumerate(sizes))
    return [b.reshape(part, y.shape) for part, y in zip(parts, node.outputs)]


@UNSTACK_CACHES.on("reshape")
def reshape_parts(b: Builder, node: Node) -> Value | None:
    """reshape(stack(x, y)) -> stack(reshape(x), reshape(y))."""
    shape = node.output.shape
    for axis in range(len(shape)) if (join := _stack(node.inputs[0])) else ():
        if join and axis_before(node, axis) == join.params["dimension"]:
            own = replace_axis(shape, axis, 1)
            return _joined(b, [b.reshape(x, own) for x in join.inputs], axis)
    return None


@UNSTACK_CACHES.on(UPDATE, "dynamic_slice", "slice")
def update_parts(b: Builder, node: Node) -> Value | None:
    """update(stack(x, y), rows, (1, i)) -> stack(x, update(y, rows, (0, i))); a slice likewise."""
    if not (join := _stack(node.inputs[0])) or not (block := Block.of(b, node)):
        return None
    axis, parts = join.params["dimension"], list(join.inputs)
    count = block.shape[axis]
    if (start := 0 if count == len(parts) else scalar(block.starts[axis])) is None:
        return None
    first = min(max(int(start), 0), len(parts) - count)
    own = Block(replace_axis(block.starts, axis, *ints(b, 0)), replace_axis(block.shape, axis, 1))
    if node.op != UPDATE:
        return _joined(b, [own.read(b, x) for x in parts[first : first + count]], axis)
    for i in range(count):
        parts[first + i] = own.written(b, parts[first + i], _rows(b, node.inputs[1], axis, i))
    return _joined(b, parts, axis)


@UNSTACK_CACHES.on("scan")
def unroll_layers(b: Builder, node: Node) -> list[Value] | None:
    """scan(layer, a stack with a cache for each step) -> that many copies of the layer."""
    stacks = filter(None, map(_stack, node.inputs))
    has_layers = any(len(join.inputs) == node.params["length"] for join in stacks)
    return unrolled(b, node) if has_layers else None


def stacked_axes(graph: Graph) -> list[set[int]]:
    """For each input, the axes along which the graph takes one index at a time."""
    users = defaultdict[Value, list[Node]](list)
    for node in graph.walk():
        for x in dict.fromkeys(node.inputs):
            users[x].append(node)

    def follow(x: Value, axes: Mapping[int, int]) -> Iterator[int]:
        """`axes` has the input's axis for each axis of `x` that has not been seen taken."""
        for node in users[x] if axes else ():
            is_first, results = node.inputs[0] is x, node.outputs
            if node.op == "scan":
                place = node.inputs.index(x)
                results = [node.regions[0].inputs[place]]
                sizes = x.shape if place < node.params["num_carry"] else (1, *x.shape[1:])
            elif is_first and node.op == "gather":
                sizes = node.params["slice_sizes"]
            elif node.op == "unstack":
                sizes = replace_axis(x.shape, node.params["axis"], 1)
            elif is_first and node.op in ("slice", "dynamic_slice", "split"):
                sizes = node.output.shape
            elif is_first and node.op in ("reshape", "squeeze", UPDATE, "scatter"):
                sizes = x.shape
            else:
                continue
            yield from (own for axis, own in axes.items() if sizes[axis] == 1)
            kept = [axis for axis, size in enumerate(sizes) if size != 1]
            for y in results:
                places = [axis for axis, size in enumerate(y.shape) if size != 1]
                if [sizes[axis] for axis in kept] == [y.shape[axis] for axis in places]:
                    yield from follow(y, {j: axes[i] for i, j in zip(kept, places) if i in axes})

    return [set(follow(x, {i: i for i, n in enumerate(x.shape) if n != 1})) for x in graph.inputs]
