"""What the user says of a model, for the format's own metadata."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Self

# The attachment that holds it, in a format with no metadata of its own.
FILE = "about.json"


@dataclasses.dataclass(frozen=True)
class About:
    """A model's description, its inputs' meanings and its labels. It is false if all are empty."""

    description: str = ""
    input_descriptions: Mapping[str, str] = dataclasses.field(default_factory=dict)
    # By output: a name for each place on its last axis or, if it holds integers, for each value.
    labels: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.to_dict())

    def to_dict(self) -> dict[str, object]:
        """The fields that are not empty, as JSON data."""
        return {name: value for name, value in dataclasses.asdict(self).items() if value}

    @classmethod
    def from_dict(cls, fields: Mapping[str, object]) -> Self:
        """Reads what `to_dict` gave. Other tools' fields, of any type, are left out."""

        def by_name(key: str) -> Mapping[str, object]:
            return found if isinstance(found := fields.get(key), dict) else {}

        return cls(
            str(fields.get("description") or ""),
            {name: str(text) for name, text in by_name("input_descriptions").items()},
            {name: [*map(str, x)] for name, x in by_name("labels").items() if isinstance(x, list)},
        )

    def as_attachments(self) -> dict[str, bytes]:
        return {FILE: json.dumps(self.to_dict()).encode(), **self.label_files()} if self else {}

    def label_files(self) -> dict[str, bytes]:
        """A text file with a label on each line, for each output in the order of `labels`."""
        names = [f"labels_{output}.txt" for output in self.labels]
        texts = ("".join(f"{label}\n" for label in x).encode() for x in self.labels.values())
        return dict(zip(["labels.txt"] if len(names) == 1 else names, texts))
