"""Choosing the format of an export, and refusing what that format does not offer.

Nothing heavy is imported, so that the command refuses a wrong flag before it loads the model.
"""

import difflib
import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from jax2tf.backends import FORMATS
from jax2tf.backends.common import remote
from jax2tf.backends.common.destination import Destination
from jax2tf.backends.common.format import Capability, Format
from jax2tf.backends.common.options import FormatOptions, Option
from jax2tf.errors import InputError, InputTypeError, MissingDependencyError
from jax2tf.quantise.recipe import CALIBRATED, Recipe, precisions_in

_OTHER_MODELS = (".ort", ".h5", ".keras", ".pb", ".pt", ".pth", ".mlmodel", ".mlpackage", ".gguf")


def default_format() -> Format:
    return next(iter(FORMATS.values()))


def formats_for(*, language_model: bool = False) -> dict[str, Format]:
    """Returns the formats that `export` writes, or those of `export_language_model`."""
    if language_model:
        return {name: form for name, form in FORMATS.items() if form.runner}
    return {name: form for name, form in FORMATS.items() if not form.only_language_models}


def format_named(name: str) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        raise InputError(f"cannot export to {name!r}; choose one of {', '.join(FORMATS)}")
    return FORMATS[name]


def checked_destination(
    path: str | os.PathLike[str], to: str | None, overwrite: bool, *, language_model: bool = False
) -> Destination:
    """Returns where the export goes, in the format that `to` or else the path's suffix names."""
    location = remote.location(path)
    by_suffix = (form for form in FORMATS.values() if form.suffix == location.suffix.lower())
    form = next(by_suffix, default_format()) if to is None else format_named(to)
    if form.name not in (offered := formats_for(language_model=language_model)):
        raise InputError(
            f"a {form.title} cannot hold a language model; set `to` to one of {', '.join(offered)}"
            if language_model
            else f"a {form.title} needs a cache and a tokenizer; write it with "
            "jax2tf.export_language_model, or with the command export-language-model"
        )
    destination = Destination(location, form, overwrite, replaces=[*FORMATS.values()])
    destination.check()
    return destination


def find_export(path: str | os.PathLike[str]) -> tuple[Format, Path]:
    """Returns the format of an existing model, which another tool may have written, and its path.

    For a folder of versions that is the latest one, and for a folder's main file it is the folder.
    """
    place = remote.location(path)
    with remote.reaching(place):
        if not place.exists():
            raise InputError(f"{place} does not exist; give the path of an export")
        places = [(form, _place_of_model(form, place)) for form in FORMATS.values()]
        found = [(form, at) for form, at in places if at is not None]
        ours = [(form, at) for form, at in found if form.is_export(at)]
        ours += [(form, place) for form in FORMATS.values() if form.is_export(place)]
    if not (ours or found):
        raise InputError(
            f"{place} is no model in any of the formats {', '.join(FORMATS)}; give the path that "
            "an export wrote"
        )
    return (ours or found)[0]


def _place_of_model(form: Format, path: Path) -> Path | None:
    """Where a model of this format is, to judge by the names of the files."""
    if path.is_file():
        if path.suffix.lower() == form.suffix:
            return path
        return path.parent if path.name == form.last_file else None
    if form.versioned:
        versions = [x for x in path.iterdir() if x.name.isdecimal()]
        path = max(versions, key=lambda x: int(x.name), default=path)
    return path if form.last_file and (path / form.last_file).is_file() else None


def misleading_suffix(path: Path, form: Format) -> Iterator[str]:
    """Yields a warning if the path ends like a model of another format."""
    suffixes = {*_OTHER_MODELS, *(each.suffix for each in FORMATS.values())} - {form.suffix}
    if path.suffix.lower() in suffixes:
        yield f"{path.name} is a {form.title}, whatever its suffix says; `to` chooses the format"


def all_options() -> dict[str, Option]:
    """Returns the options of every format, by name."""
    return {each.name: each for form in FORMATS.values() for each in form.options.declared()}


def formats_with(name: str) -> list[Format]:
    """Returns the formats that declare an option."""
    return [x for x in FORMATS.values() if name in (each.name for each in x.options.declared())]


def option_doc(name: str) -> str:
    """Returns what an option does, and for which formats."""
    return f"{all_options()[name].doc} For {' and '.join(x.name for x in formats_with(name))}."


def parsed_options(
    form: Format, keywords: Mapping[str, object], others: Collection[str] = ()
) -> FormatOptions:
    """Returns the format's options. Another format's may be among `keywords` if it is left off.

    `others` are the caller's own keywords, which are suggested for a misspelt one.
    """
    known, own = all_options(), {}
    for name, value in keywords.items():
        if name not in known:
            nearest = difflib.get_close_matches(name, [*known, *others], 1)
            advice = f"did you mean {nearest[0]!r}?" if nearest else "see help(jax2tf.export)"
            raise InputTypeError(f"export got an unexpected keyword argument {name!r}; {advice}")
        if form in formats_with(name):
            own[name] = value
        elif value and value != known[name].default:
            raise _not_offered(form, f"`{name}`", formats_with(name))
    return form.options(**own)


def check_capability(form: Format, capability: Capability) -> None:
    if capability in form.capabilities:
        return
    if capability == "state":
        raise InputError(
            f"a {form.title} cannot hold state between calls; set explicit_state=True, "
            "and pass each call the state that the last one returned"
        )
    what = "more than one signature" if capability == "signatures" else f"`{capability}`"
    raise _not_offered(form, what, [x for x in FORMATS.values() if capability in x.capabilities])


def _not_offered(form: Format, what: str, offering: list[Format]) -> InputError:
    titles = " or a ".join(dict.fromkeys(each.title for each in offering))
    return InputError(f"only a {titles} can have {what}; leave it out for {form.name}")


def quantization_choices() -> str:
    offering = (each for each in formats_for().values() if each.quantizations)
    return "; ".join(f"{each.name} takes {' or '.join(each.quantizations)}" for each in offering)


def check_quantization(form: Format, recipe: Recipe | None, *, has_examples: bool) -> None:
    for name in precisions_in(recipe) if recipe else ():
        if name not in form.quantizations:
            raise InputError(
                f"cannot quantize to {name!r} for {form.name}: {quantization_choices()}"
            )
        if name in CALIBRATED and not has_examples:
            others = " or ".join(repr(q) for q in form.quantizations if q not in CALIBRATED)
            raise InputError(
                f"{name} quantization measures the activations on typical inputs: give example "
                f"inputs for every signature (an array of zeros only gives a shape), or set "
                f"`quantize` to {others}, which need none"
            )


def check_installed(form: Format) -> None:
    if reason := form.missing():
        raise MissingDependencyError(reason)
