"""The worker that chats on LiteRT-LM's engine. Its argument is a folder for the engine's files."""

import json
import sys
import time

import litert_lm
import numpy as np

from jax2tf.backends.common import protocol
from jax2tf.backends.common.language import NEXT_QUESTION


def load(path: str) -> protocol.LoadedModel:
    # By default the engine leaves its packed weights beside the model.
    engine = litert_lm.Engine(path, cache_dir=sys.argv[1])
    start = [] if engine.bos_token_id is None else [engine.bos_token_id]

    def talk(_: protocol.Arrays, message: str, expected: list[int], count: int) -> protocol.Arrays:
        with engine.create_conversation(
            max_output_tokens=count,
            sampler_config=litert_lm.SamplerConfig(top_k=1),
            # For a template that writes the date: the engine's is in UTC, and ours is local.
            extra_context={"now": int(time.time()) + time.localtime().tm_gmtoff},
        ) as chat:
            prompt = start + engine.tokenize(chat.render_message_to_string(message))
            answer = "".join(part["text"] for part in chat.send_message(message).get("content", ()))
            follow_up = chat.render_message_to_string(NEXT_QUESTION)
        # The engine gives only text, so the expected tokens become text in the same way.
        texts = [engine.detokenize(expected[:n]) for n in range(len(expected) + 1)]
        found = [prompt, answer, texts, follow_up, engine.tokenize(follow_up)]
        return {"json": np.frombuffer(json.dumps(found).encode(), np.uint8)}

    return talk


if __name__ == "__main__":
    protocol.serve(load)
