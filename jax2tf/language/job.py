"""Writing, verifying and quantising a language model whose step has passed the checks in JAX."""

import dataclasses
import shutil
from collections.abc import Sequence

from jax2tf.backends.common.interface import Backend
from jax2tf.backends.common.language import Card
from jax2tf.backends.common.quantising import QuantisingBackend
from jax2tf.errors import UnsupportedError, VerificationError
from jax2tf.exporting import reporting, weights
from jax2tf.exporting.report import Report
from jax2tf.exporting.workspace import Workspace
from jax2tf.frontend.entry import Entry
from jax2tf.language import agreement, calibration, engine, verification
from jax2tf.language.generation import open_model
from jax2tf.language.quantisation import Quantisation
from jax2tf.language.reference import Reference
from jax2tf.language.signatures import Signatures
from jax2tf.language.tokenizer import Tokenizer
from jax2tf.quantise.recipe import HALF, precisions_in


@dataclasses.dataclass
class Job:
    backend: Backend
    reference: Reference
    signatures: Signatures
    card: Card
    tokenizer: Tokenizer
    test_cases: int
    # The calls that become the test cases.
    conversation: Sequence[verification.Call] = ()

    def run(self, to: str, workspace: Workspace, texts: Sequence[str], tolerance: float) -> Report:
        backend, signatures, entries = self.backend, self.signatures, self._entries()
        recipe, progress = backend.settings.quantize, backend.settings.progress
        progress("Generating in JAX")
        # Only a cache that bears padding was seen to be right in blocks from any position.
        block = signatures.block if signatures.is_direct else 1
        in_jax = verification.jax_decoder(self.reference, signatures.roles, self.card, block)
        calls = verification.record(in_jax, self.reference)
        if self.test_cases:
            self.conversation = verification.converse(in_jax, self.tokenizer, self.test_cases)
        on_engine = to == "litertlm"
        turn = engine.expected_turn(in_jax, self.tokenizer) if on_engine else None
        self.reference.release()

        # A quantised model is first verified in floats, since its error budget would hide a fault.
        path, written = workspace.write(backend.unquantised(), entries, [])
        report = reporting.describe(to, backend, entries, path, written)
        count = calibration.passage_length(self.card.context, signatures.block)
        with open_model(path, isolated=True) as decoder:
            progress("Generating with the export")
            try:
                verification.verify(decoder, calls, tolerance, report)
            except VerificationError:
                for length in self.card.prefill_lengths if signatures.is_direct else ():
                    agreement.check_agreement(self.reference, signatures.roles, length, tolerance)
                raise
            if recipe:
                progress("Reading the examples" if texts else "Letting the model write")
                calibrate = precisions_in(recipe) != [HALF]
                passages = calibration.make_passages(
                    decoder, self.tokenizer, texts, count, calibrate=calibrate
                )
        if on_engine:
            progress("Chatting on LiteRT-LM's engine")
            engine.verify(path, self.tokenizer, turn, report)
        if recipe:
            assert isinstance(backend, QuantisingBackend)
            shutil.rmtree(path.parent)
            reader = dataclasses.replace(signatures, renames_outputs=False).with_logits(
                "read", count if signatures.is_direct else signatures.block
            )
            trials = Quantisation(backend, recipe, entries, reader, passages, workspace.new_path())
            report = trials.write(report, calls)
            if on_engine:
                with open_model(report.path, isolated=True) as decoder:
                    turn = engine.expected_turn(decoder, self.tokenizer, quantised=True)
                engine.verify(report.path, self.tokenizer, turn, report)
        self._list_cache_as_state(report)
        return report

    def _entries(self) -> list[Entry]:
        self.backend.settings.progress("Tracing")
        entries = [self.signatures.with_logits("decode", 1)]
        weights.check_weights(entries)
        if found := self.backend.obstacles(entries[0]):
            raise UnsupportedError(self.backend.target.name, found)
        return entries + [self.signatures.prefill(n) for n in self.card.prefill_lengths]

    def _list_cache_as_state(self, report: Report) -> None:
        """Lists the cache once, and not twice in each signature."""
        for name, output in self.card.cache.items():
            for sides in report.signatures.values():
                report.state[name] = {
                    "spec": sides["inputs"].pop(name),
                    "input": name,
                    "output": output,
                }
                del sides["outputs"][output]
