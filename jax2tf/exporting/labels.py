"""Reading the user's labels and descriptions, and checking them against the model."""

import codecs
import json
import os
from collections.abc import Iterable, Mapping, Sequence, Set
from numbers import Integral

from jax2tf import dims, dtypes
from jax2tf.backends.common import remote
from jax2tf.backends.common.about import About
from jax2tf.errors import InputError, listing
from jax2tf.frontend.entry import Entry, ResetEntry
from jax2tf.frontend.importer import import_jaxpr

# Names in order, names by their number, or a file of either.
LabelList = Iterable[str] | Mapping[int, str] | str | os.PathLike[str]
Labels = LabelList | Mapping[str, LabelList]
# The key of labels for which no output was named.
_UNASSIGNED = ""
_FORMS = "a list of names, a text file with one on each line, or a dict from outputs to either"


def read_about(
    labels: Labels | None, description: str, input_descriptions: Mapping[str, str] | None
) -> About:
    """Checks all that can be checked without the model. `fitted` does the rest."""
    meanings = {} if input_descriptions is None else input_descriptions
    if not isinstance(description, str):
        raise InputError(f"`description` is text, not a {type(description).__name__}")
    if not isinstance(meanings, Mapping) or not all(isinstance(x, str) for x in meanings.values()):
        raise InputError("input_descriptions has a text for each input that it names")
    by_output: dict[str, list[str]] = {}
    if isinstance(labels, Mapping) and not all(str(key).isdecimal() for key in labels):
        by_output = {str(name): _read(each) for name, each in labels.items()}
    elif labels is not None:
        by_output = {_UNASSIGNED: _read(labels)}
    return About(description, dict(meanings), by_output)


def _read(given: object) -> list[str]:
    if isinstance(given, str | os.PathLike):
        given = _read_file(given)
    if isinstance(given, Mapping):
        by_number = {str(key): name for key, name in given.items()}
        if by_number.keys() != set(numbers := [*map(str, range(len(given)))]):
            raise InputError(f"numbered `labels` count from 0 without gaps, unlike {given!r:.80}")
        given = [by_number[number] for number in numbers]
    if not isinstance(given, Iterable) or isinstance(given, Set | bytes):
        raise InputError(f"`labels` is {_FORMS}; not a {type(given).__name__}")
    if not (names := [x.decode(errors="replace") if isinstance(x, bytes) else x for x in given]):
        raise InputError("`labels` is empty; give one for each class, or leave it out")
    for number, name in enumerate(names, 1):
        if not isinstance(name, str | Integral) or len(str(name).strip().splitlines()) != 1:
            raise InputError(
                f"label {number} of {len(names)} is {name!r:.80}; each has to be one line of text, "
                "and none blank"
            )
    return [str(name).strip() for name in names]


def _read_file(path: str | os.PathLike[str]) -> object:
    """The lines of a text file, or a JSON file's list or "id2label"."""
    with remote.reaching(file := remote.location(path)):
        if not file.is_file():
            raise InputError(f"there is no file {file}; `labels` is {_FORMS}")
        data = file.read_bytes()
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_wide else "utf-8-sig")
        if file.suffix.lower() != ".json":
            return text.rstrip().splitlines()
        parsed = json.loads(text)
    except ValueError as error:
        kind = "UTF-8 text" if isinstance(error, UnicodeError) else "JSON"
        raise InputError(f"cannot read the labels in {file} ({error}); save it as {kind}") from None
    return parsed.get("id2label", parsed) if isinstance(parsed, dict) else parsed


def fitted(about: About, entries: Sequence[Entry]) -> About:
    """Returns `about` with each list of labels under its output. Raises unless all fits."""
    entries = [entry for entry in entries if not isinstance(entry, ResetEntry)]
    inputs = dict.fromkeys(name for entry in entries for name in entry.inputs)
    # The back end knows the names of a preprocessing function's inputs.
    is_raw = any(entry.signature.preprocess is not None for entry in entries)
    if not is_raw and (unknown := about.input_descriptions.keys() - inputs):
        raise InputError(
            f"input_descriptions names {listing(map(repr, unknown))}; the inputs are "
            f"{listing(inputs)}"
        )
    outputs = [(entry, name) for entry in entries for name in entry.own_outputs]
    labels = dict(_assigned(*item, outputs) for item in about.labels.items())
    return About(about.description, about.input_descriptions, labels)


def _assigned(
    named: str, labels: Sequence[str], outputs: Sequence[tuple[Entry, str]]
) -> tuple[str, Sequence[str]]:
    if not (
        candidates := [(entry, name) for entry, name in outputs if named in (_UNASSIGNED, name)]
    ):
        names = dict.fromkeys(name for _, name in outputs)
        raise InputError(f"`labels` names the output {named!r}; the outputs are {listing(names)}")
    counts = {pair: _class_count(*pair) for pair in candidates}
    is_alone = len({name for _, name in candidates}) == 1
    fitting = [x for x in counts if counts[x] == len(labels) or (is_alone and counts[x] is None)]
    # Beside scores, their argmax needs no labels of its own.
    scores = [(entry, name) for entry, name in fitting if dtypes.is_float(entry.outputs[name][1])]
    names = dict.fromkeys(name for _, name in scores or fitting)
    if len(names) > 1:
        raise InputError(
            f"the {len(labels)} labels fit several outputs, {listing(names)}; say which, as in "
            f"labels={{{next(iter(names))!r}: ...}}"
        )
    if not names or any(pair[1] in names and pair not in fitting for pair in counts):
        found = (
            f"{name} is {dims.spec_text(*entry.outputs[name])}"
            + (f", for {count}" if count and dtypes.is_integer(entry.outputs[name][1]) else "")
            for (entry, name), count in counts.items()
        )
        raise InputError(
            f"there are {len(labels)} labels, and {listing(dict.fromkeys(found))}; give one for "
            f"each class, on the output's last axis (the first label is {labels[0]!r:.40})"
        )
    return next(iter(names)), labels


def _class_count(entry: Entry, name: str) -> int | None:
    """The size of an output's last axis. For integers, that of their argmax, or else None."""
    shape, dtype = entry.outputs[name]
    if dtypes.is_integer(dtype):
        node = import_jaxpr(entry.jaxpr).outputs[list(entry.outputs).index(name)].node
        while node and node.op in (
            "convert_element_type",
            "reshape",
            "squeeze",
            "broadcast_in_dim",
        ):
            node = node.inputs[0].node
        if not node or node.op not in ("argmax", "argmin"):
            return None
        shape = node.inputs[0].shape[: node.params["axes"][0] + 1]
    return int(shape[-1]) if shape and dims.is_static(shape[-1]) else 0
