"""A chat template as the engine needs it."""

from jax2tf.backends.common.language import TextFormat

_CONTINUATION = "{% for message in messages %}{{ message['content'] }}{% endfor %}"


def for_engine(text: TextFormat) -> str:
    return text.chat_template or _CONTINUATION
