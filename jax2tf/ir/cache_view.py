"""Where the keys or the values of attention lie in the array that caches them."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class CacheView:
    """`block.reshape(shape).transpose(order)` flattens to [heads, positions, features]."""

    # The cache's axis of positions.
    axis: int
    # The block of the cache: all of it, unless the keys and the values share one array.
    starts: tuple[int, ...]
    sizes: tuple[int, ...]
    # It has -1 for the positions, so it fits any range of them.
    shape: tuple[int, ...]
    order: tuple[int, ...]
    heads: int
    features: int
