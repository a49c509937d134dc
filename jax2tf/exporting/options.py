"""Refusing options of `export` that are malformed or do not go together."""

import re
from collections.abc import Mapping
from numbers import Real
from typing import Any

from jax2tf.errors import InputError
from jax2tf.exporting.entry import DEFAULT_SIGNATURE, Signature
from jax2tf.exporting.plan import Settings

_QUANTIZATIONS = {"tfjs": ("float16", "uint8"), "tflite": ("float16", "dynamic", "int8")}


def all_signatures(default: Signature, others: Mapping[str, Signature]) -> dict[str, Signature]:
    if not isinstance(others, Mapping):
        raise InputError("signatures is a dict from names to jax2tf.Signature(fn, inputs)")
    for name, signature in others.items():
        if name == DEFAULT_SIGNATURE or not re.fullmatch(r"[A-Za-z][\w.-]*", str(name), re.ASCII):
            raise InputError(
                f"{name!r} cannot name a further signature; use letters, digits and '_', "
                f"and leave '{DEFAULT_SIGNATURE}' to fn"
            )
        if not isinstance(signature, Signature):
            raise InputError(f"signatures[{name!r}] must be a jax2tf.Signature(fn, inputs)")
    return {DEFAULT_SIGNATURE: default, **others}


def check_options(settings: Settings, signatures: Mapping[str, Signature], tolerance: Any) -> None:
    to = settings.to
    if settings.jit_compile != "auto" and not isinstance(settings.jit_compile, bool):
        raise InputError(f"jit_compile is True, False or 'auto', not {settings.jit_compile!r}")
    if tolerance is not None and not (isinstance(tolerance, Real) and float(tolerance) >= 0):
        raise InputError(f"tolerance is a number, 0 or more, not {tolerance!r}")
    if settings.quantize is not None and settings.quantize not in _QUANTIZATIONS.get(to, ()):
        choices = "; ".join(f"{k} takes {' or '.join(v)}" for k, v in _QUANTIZATIONS.items())
        raise InputError(f"cannot quantize a {to} export to {settings.quantize!r}: {choices}")
    if any(s.postprocess is not None and not callable(s.postprocess) for s in signatures.values()):
        raise InputError("postprocess is a function from the model's outputs to the signature's")
    if to not in _QUANTIZATIONS:
        return
    processing = any(
        s.preprocess is not None or s.postprocess is not None for s in signatures.values()
    )
    for option, used in (
        ("jit_compile", settings.jit_compile),
        ("trainable", settings.trainable),
        ("preprocess and postprocess", processing),
    ):
        if used:
            raise InputError(f"only a SavedModel can have {option}; leave it out for {to}")
    if to == "tfjs" and len(signatures) > 1:
        raise InputError("a TF.js model has one signature; export each function by itself")
