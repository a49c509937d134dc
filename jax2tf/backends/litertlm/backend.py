"""The LiteRT-LM backend: TFLite's graph, packed with what the engine has to know of it."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import litert_lm_builder as builder
from litert_lm_builder.runtime.proto import executor_metadata_pb2, llm_metadata_pb2

from jax2tf.backends.common import scratch
from jax2tf.backends.common.interface import Runtime, Samples, Written
from jax2tf.backends.common.language import CARD, TOKENIZER_JSON, Card
from jax2tf.backends.litertlm import container, template
from jax2tf.backends.tflite.backend import Tflite
from jax2tf.frontend.entry import Entry
from jax2tf.quantise.result import QuantisedGraphs


class LiteRtLm(Tflite):
    def write_as(
        self, entries: Sequence[Entry], samples: Samples, path: Path, precision: QuantisedGraphs
    ) -> Written:
        attachments = self.settings.attachments
        card = Card.from_attachments(attachments)
        plain = Tflite(dataclasses.replace(self.settings, attachments={}), self.options)
        with scratch.folder(path.parent, path.name) as folder:

            def saved(name: str, data: bytes) -> str:
                (folder / name).write_bytes(data)
                return str(folder / name)

            written = plain.write_as(entries, samples, graph := folder / "graph.tflite", precision)
            file = builder.LitertLmFileBuilder()
            file.add_system_metadata(
                builder.Metadata("Authors", container.AUTHOR, builder.DType.STRING)
            )
            file.add_llm_metadata(saved("llm.pb", _llm_metadata(card)))
            file.add_executor_metadata(saved("executor.pb", _executor_metadata(card, entries[0])))
            is_json = card.text.tokenizer == TOKENIZER_JSON
            add_tokenizer = file.add_hf_tokenizer if is_json else file.add_sentencepiece_tokenizer
            add_tokenizer(saved(card.text.tokenizer, attachments[card.text.tokenizer]))
            file.add_generic_binary_data(saved(CARD, attachments[CARD]))
            file.add_tflite_model(str(graph), builder.TfLiteModelType.PREFILL_DECODE)
            with path.open("wb") as stream:
                file.build(stream)
        return dataclasses.replace(written, limits={}, min_runtime=container.OLDEST_ENGINE)

    @contextlib.contextmanager
    def runtimes(self, path: Path) -> Iterator[Mapping[str, Runtime]]:
        with (
            scratch.folder(path.parent, path.name) as folder,
            super().runtimes(container.copy_graph(path, folder / "graph.tflite")) as loaded,
        ):
            yield loaded


def _llm_metadata(card: Card) -> bytes:
    metadata = llm_metadata_pb2.LlmMetadata(
        max_num_tokens=card.context, jinja_prompt_template=template.for_engine(card.text)
    )
    # Otherwise the engine guesses a family from the tokenizer, and applies that one's rules.
    metadata.llm_model_type.generic_model.SetInParent()
    if (start := template.start_token(card.text)) is not None:
        metadata.start_token.token_ids.ids.append(start)
    # The engine wants a stop token. No model writes the one after its last.
    for token in card.text.stop_tokens or [card.vocab_size]:
        metadata.stop_tokens.add().token_ids.ids.append(token)
    return metadata.SerializeToString()


def _executor_metadata(card: Card, entry: Entry) -> bytes:
    """Lists the cache. Without this, the engine takes an array's third axis for the context."""
    metadata, kinds = executor_metadata_pb2.ExecutorMetadata(), executor_metadata_pb2.StateBuffer
    for name in card.cache:
        ports = (f"{x}_{y}_name" for x in ("prefill", "decode") for y in ("input", "output"))
        state = metadata.llm_executor_metadata.state_buffers.add(**dict.fromkeys(ports, name))
        # The engine only takes the shortest of these axes as the end that no prefill may pass.
        if axes := [(n, i) for i, n in enumerate(entry.inputs[name][0]) if int(n) >= card.context]:
            state.type, state.sequence_axis = kinds.TYPE_GLOBAL_KEY_CACHE, min(axes)[1]
        else:
            state.type = kinds.TYPE_LINEAR_ATTENTION
    return metadata.SerializeToString()
