"""Names for a model's tensors, after the JAX scopes that computed them."""

from collections import Counter

from jax2tf.backends.common.subgraph import Tensor
from jax2tf.frontend.source import scope_of


class TensorNames:
    """Gives names such as "encoder/Dense_0/matmul/7", each once in the whole model."""

    def __init__(self) -> None:
        self._counts = Counter[str]()

    def new(self, x: Tensor, index: int) -> str:
        """A name for the tensor at `index` of its subgraph. One that it has already is kept."""
        node = x.value and x.value.node
        origin = f"{scope_of(node.source)}/{node.op}".lstrip("/") if node else "tensor"
        name = x.name or f"{origin}/{index}"
        self._counts[name] += 1
        return name if self._counts[name] == 1 else f"{name};{self._counts[name]}"
