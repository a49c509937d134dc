"""One folder for each format. Adding a format is adding a folder, and its line here."""

from collections.abc import Mapping

from jax2tf.backends.common.format import Format, Option
from jax2tf.backends.savedmodel import SAVED_MODEL, SERVING
from jax2tf.backends.tfjs import TFJS
from jax2tf.backends.tflite import TFLITE
from jax2tf.errors import InputError, MissingDependencyError
from jax2tf.quantise.recipe import CALIBRATED, Recipe, precisions_in

FORMATS = {each.name: each for each in (SAVED_MODEL, SERVING, TFJS, TFLITE)}
DEFAULT_FORMAT = SAVED_MODEL.name


def format_named(name: str) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        raise InputError(f"cannot export to {name!r}; choose one of {', '.join(FORMATS)}")
    return FORMATS[name]


def quantization_choices() -> str:
    offering = (each for each in FORMATS.values() if each.quantizations)
    return "; ".join(f"{each.name} takes {' or '.join(each.quantizations)}" for each in offering)


def check_choices(
    form: Format, used: Mapping[Option, object], quantize: Recipe | None, has_examples: bool
) -> None:
    """Raises unless the format has these options, and can be written here."""
    for option in used:
        if used[option] and option not in form.options:
            titles = {each.title: None for each in FORMATS.values() if option in each.options}
            if option == "state":
                raise InputError(
                    f"a {form.title} cannot hold state between calls; set explicit_state=True, "
                    "and pass each call the state that the last one returned"
                )
            what = "more than one signature" if option == "signatures" else f"`{option}`"
            raise InputError(
                f"only a {' or a '.join(titles)} can have {what}; leave it out for {form.name}"
            )
    if (delegate := used.get("delegate")) is not None and delegate not in form.delegates:
        raise InputError(f"delegate is None or one of {list(form.delegates)}, not {delegate!r}")
    for name in precisions_in(quantize) if quantize else ():
        if name not in form.quantizations:
            raise InputError(
                f"cannot quantize a {form.name} export to {name!r}: {quantization_choices()}"
            )
        if name in CALIBRATED and not has_examples:
            others = " or ".join(repr(q) for q in form.quantizations if q not in CALIBRATED)
            raise InputError(
                f"{name} quantization measures the activations on typical inputs: give example "
                f"inputs for every signature, or set `quantize` to {others}, which need none"
            )
    if reason := form.missing():
        raise MissingDependencyError(reason)
