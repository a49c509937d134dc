"""A chat template, wrapped so that the engine gives the model the text that Hugging Face would.

The engine renders with MiniJinja. It passes a message's content as a list of parts. It knows no
`eos_token` and the like. It writes the start token itself. And it keeps its cache between turns:
it renders the conversation with and without the new message, and reads only what was added.
"""

import json
import re

from jax2tf.backends.common.language import NEXT_QUESTION, TextFormat

_CONTINUATION = "{% for message in messages %}{{ message['content'] }}{% endfor %}"
# What templates borrow from Python, and MiniJinja and the engine's own edits lack.
_SPELLINGS = {
    r"""\.get\(('\w+'|"\w+")(?:, *[Nn]one)?\)""": r"[\1]",
    r"""\.get\(('\w+'|"\w+"), *([^()]+)\)""": r"[\1] | default(\2)",
    r"\.(capitalize|lower|title|upper)\(\)": r" | \1",
    r"(?<=[a-z])\.(\d+)(?=\.[a-z])": r"[\1]",
}
# A conversation that ends in an answer is rendered as it will be once the next message has come,
# and is cut where the model stopped. So the next rendering starts with it, and adds all the rest.
_WRAPPER = """\
{% set plain = namespace(messages=[]) %}
{% for message in messages %}
  {% set parts = message.content if message.content and message.content is not string else [] %}
  {% set is_text = parts and not parts | rejectattr('type', 'eq', 'text') | list %}
  {% set content = parts | map(attribute='text') | join if is_text else message.content %}
  {% set plain.messages = plain.messages + [dict(message, content=content)] %}
{% endfor %}
{% set is_answered = not add_generation_prompt and messages and messages[-1].role == 'assistant' %}
{% set messages = plain.messages + ([{'role': 'user', 'content': NEXT}] if is_answered else []) %}
{% set add_generation_prompt = add_generation_prompt or is_answered %}
{% set whole %}
TEMPLATE{% endset %}
{% set whole = whole[START | length:] if whole[:START | length] == START else whole %}
{{ whole | split(GAP ~ NEXT) | first if is_answered else whole }}"""


def for_engine(text: TextFormat) -> str:
    names = {**text.template_variables, "GAP": after_stop(text), "NEXT": NEXT_QUESTION}
    names["START"] = "" if start_token(text) is None else text.template_variables["bos_token"]
    settings = [
        f"{{% set {x} = {json.dumps(y, ensure_ascii=False)} %}}\n" for x, y in names.items()
    ]
    # Jinja drops a template's last newline.
    template = (text.chat_template or _CONTINUATION).removesuffix("\n")
    for python, minijinja in _SPELLINGS.items():
        template = re.sub(python, minijinja, template)
    return "".join(settings) + _WRAPPER.replace("TEMPLATE", template)


def start_token(text: TextFormat) -> int | None:
    """Returns the token with which the engine is to start. A chat template may do without one."""
    starts = [
        token for piece, token in text.special_tokens.items() if text.outline.startswith(piece)
    ]
    return text.start_token if text.chat_template is None or text.start_token in starts else None


def after_stop(text: TextFormat) -> str:
    """Returns the part of the text between two turns that the model has not written itself."""
    between = text.between_turns()
    stops = (x for x, token in text.special_tokens.items() if token in text.stop_tokens)
    return next((between.partition(stop)[2] for stop in stops if stop in between), between)
