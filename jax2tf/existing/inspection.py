"""`inspect`: what an export holds, read from its files alone."""

import dataclasses
import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from jax2tf.backends.common import remote, stored_cases
from jax2tf.backends.common.destination import size_on_disk
from jax2tf.backends.common.source_text import formula
from jax2tf.errors import listing
from jax2tf.existing.opening import opened
from jax2tf.exporting.report import (
    CodeReport,
    PortReport,
    about_lines,
    code_lines,
    loading_code,
    signature_lines,
    size_text,
    state_lines,
)


@dataclasses.dataclass
class Inspection:
    """What an export holds. `str()` gives the text for people, `to_dict()` JSON data.

    Attributes:
      path: Where the export is.
      to: Its format.
      size_bytes: Its size on disk.
      signatures: By signature, its "inputs" and "outputs", each a mapping from name to spec.
      state: For a language model, its cache, as in `Report`.
      codes: The "scale" and "zero_point" of each quantised input and output.
      op_counts: The ops in the file, by type.
      precisions: By dtype, the bytes of the "weights" and, where the file says, the number of "ops"
        that give it.
      min_runtime: The oldest runtime for it, if the file says.
      description: As given to `export`, or by another tool.
      input_descriptions: Likewise.
      labels: Likewise, by output.
      test_cases: The path of its test cases, if it has any.
      code: As in `Report`.
    """

    path: Path
    to: str
    size_bytes: int
    signatures: dict[str, dict[str, dict[str, str]]]
    state: dict[str, dict[str, str]]
    codes: list[PortReport]
    op_counts: dict[str, int]
    precisions: dict[str, dict[str, int]]
    min_runtime: str | None
    description: str
    input_descriptions: dict[str, str]
    labels: dict[str, list[str]]
    test_cases: str | None
    code: list[CodeReport]

    def to_dict(self) -> dict[str, object]:
        return vars(self) | {"path": str(self.path)}

    def __str__(self) -> str:
        sizes = self.precisions["weights"].items()
        weights = [f"{dtype} {size_text(n) if n > 999 else f'{n} bytes'}" for dtype, n in sizes]
        results = [f"{dtype} {count}" for dtype, count in self.precisions["ops"].items()]
        codes = (f"{x['name']} = {formula(x['scale'], x['zero_point'])}" for x in self.codes)
        lines = [
            *signature_lines(self.signatures),
            *state_lines(self.state),
            *[f"quantised: {listing(dict.fromkeys(codes))}"] * bool(self.codes),
            *about_lines(self.description, self.input_descriptions, self.labels),
            f"ops: {', '.join(f'{op} {n}' for op, n in self.op_counts.items()) or 'none'}",
            f"precision of the weights: {', '.join(weights) or 'it has none'}",
            *[f"precision of the ops' results: {', '.join(results)}"] * bool(results),
            f"oldest runtime: {self.min_runtime or 'the file does not say'}",
            f"test cases: {self.test_cases or 'none'}",
            *code_lines(self.code),
        ]
        title = f"{self.path} ({self.to}, {size_text(self.size_bytes)})"
        # A file's text must not steer the terminal.
        printable = ("".join(c if c.isprintable() else " " for c in line) for line in lines)
        return "\n".join([title, *(f"  {line}" for line in printable)])


def inspect(path: str | os.PathLike[str]) -> Inspection:
    """Read an export's signatures, ops, precisions, oldest runtime and metadata. Nothing is run.

    Args:
      path: An export of any format, local or at an address; or such a model from another tool.
    """
    with opened(path) as found, remote.reaching(found.path):
        form, local, contents = found.form, found.local, found.contents()
        parts = [local, *map(local.with_name, form.sidecars(local))]
        signatures = contents.signatures
        return Inspection(
            found.path,
            form.name,
            sum(map(size_on_disk, parts)),
            {
                name: {side: {n: str(x[n]) for n in x} for side, x in sides._asdict().items()}
                for name, sides in signatures.items()
            },
            dict(contents.state),
            [
                PortReport(
                    signature=name, name=n, dtype=x.dtype, scale=x.scale, zero_point=x.zero_point
                )
                for name, sides in signatures.items()
                for side in sides
                for n, x in side.items()
                if x.scale
            ],
            _largest_first(contents.op_counts),
            {
                "weights": _largest_first(contents.weight_bytes),
                "ops": _largest_first(contents.op_dtypes),
            },
            contents.min_runtime or None,
            contents.about.description,
            dict(contents.about.input_descriptions),
            {name: list(labels) for name, labels in contents.about.labels.items()},
            str(found.cases_path) if stored_cases.is_ours(found.cases_path) else None,
            loading_code(
                found.reader, found.path, form.sidecars(local), signatures, contents.state
            ),
        )


def _largest_first(counts: Mapping[str, int]) -> dict[str, int]:
    return dict(Counter(counts).most_common())
