"""Two pretrained Flax models from the Hugging Face hub, as factories for the jax2tf command.

    pip install transformers==4.57.6  # the last release with Flax models

    jax2tf export examples/pretrained.py:resnet50 -o resnet50 \\
        --input 'pixel_values=float32[b,3,224,224]'

    jax2tf export examples/pretrained.py:minilm -o minilm --constraint 't <= 512' \\
        --input 'input_ids=int32[b,t]' --input 'attention_mask=int32[b,t]'
"""

import jax.numpy as jnp
from transformers import FlaxBertModel, FlaxResNetForImageClassification

RESNET50 = "microsoft/resnet-50"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def resnet50():
    """ImageNet logits from normalised images, channels first. The model is exported as it is."""
    return FlaxResNetForImageClassification.from_pretrained(RESNET50)


def minilm():
    """Unit-length sentence embeddings: a (function, params) pair that adds pooling to the model."""
    model = FlaxBertModel.from_pretrained(MINILM)

    def embed(params, input_ids, attention_mask):
        tokens = model(input_ids, attention_mask, params=params).last_hidden_state
        mask = attention_mask[..., None].astype(tokens.dtype)
        mean = (tokens * mask).sum(axis=1) / jnp.maximum(mask.sum(axis=1), 1)
        length = jnp.linalg.norm(mean, axis=-1, keepdims=True)
        return {"embedding": mean / jnp.maximum(length, 1e-12)}

    return embed, model.params
