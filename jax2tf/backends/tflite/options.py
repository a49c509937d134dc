"""The options of `export` that only a TFLite model has."""

import dataclasses

from jax2tf.backends.common.options import FormatOptions, option


@dataclasses.dataclass(frozen=True, kw_only=True)
class TfliteOptions(FormatOptions):
    delegate: str | None = option(
        None,
        '"gpu" keeps to the ops of a phone\'s GPU delegate, and reports those that it cannot run.',
        choices=("gpu",),
    )
