"""An existing export of a language model, as `inspect` and `verify` see it: its cache is state."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping

from jax2tf.backends.common.language import Card
from jax2tf.backends.common.protocol import Arrays
from jax2tf.backends.common.reader import Contents, Reader, Run, SignaturePorts, Snippet, Usage
from jax2tf.language.generation import open_model


class LanguageReader(Reader):
    """Runs the export as `jax2tf chat` does, with its cache updated in place."""

    def __init__(self, plain: Reader, card: Card) -> None:
        super().__init__(plain.path)
        self._plain, self._card = plain, card

    def contents(self) -> Contents:
        contents, cache = self._plain.contents(), self._card.cache
        taken = contents.signatures["decode"].inputs
        signatures = {
            name: SignaturePorts(
                {n: x for n, x in inputs.items() if n not in cache},
                {n: y for n, y in outputs.items() if n not in cache.values()},
            )
            for name, (inputs, outputs) in contents.signatures.items()
        }
        state = {n: {"spec": str(taken[n]), "input": n, "output": cache[n]} for n in cache}
        return dataclasses.replace(contents, signatures=signatures, state=state)

    @contextlib.contextmanager
    def runtimes(self) -> Iterator[Mapping[str, Run]]:
        def run(signature: str, inputs: Arrays) -> Arrays:
            logits = decoder.run(signature, inputs["tokens"], inputs["input_pos"])
            return {} if logits is None else {"logits": logits.reshape(1, 1, -1)}

        with open_model(self.path, isolated=True) as decoder:
            yield {self._plain.runtime: run}

    def snippets(self, usage: Usage) -> Iterator[Snippet]:
        return self._plain.snippets(usage)
