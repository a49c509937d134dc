"""The numbered steps of a training run: which there are, which are whole, and which is best."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from jax2tf.frontend.trees import Tree

STEP_MARK = "_CHECKPOINT_METADATA"
_COMMIT_MARK, _TEMPORARY = "commit_success.txt", ".orbax-checkpoint-tmp"


class Step(NamedTuple):
    prefix: str
    number: float


def step_of(entry: Path) -> Step | None:
    """Parse a name such as 300, checkpoint-300 or gpt2_300; None if the entry is not a step."""
    match = re.fullmatch(r"(?!\.)(.*?)(\d+(?:\.\d+)?)", entry.name)
    if not match or is_temporary(entry):
        return None
    # Logs, and the arrays of an old Orbax checkpoint, have dotted names that end in a number.
    if re.search(r"(?<!\d)\.|\.(?!\d)", match[1]) and not (entry / STEP_MARK).exists():
        return None
    return Step(match[1], float(match[2]))


def is_temporary(entry: Path) -> bool:
    return _TEMPORARY in entry.name


def is_unfinished(step: Path, earlier: Sequence[Path] = ()) -> bool:
    """Whether a step is still being written, or its job was killed.

    On gs:// an Orbax step has its final name from the start, and a commit marker is written last.
    Older releases write no marker on other stores, so there it is expected only if an `earlier`
    step has one.
    """
    if is_temporary(step):
        return True
    if not step.is_dir() or (step / _COMMIT_MARK).exists():
        return False
    names = [entry.name for entry in step.iterdir()]
    if not names or any(_TEMPORARY in name for name in names):
        return True
    if STEP_MARK in names:
        record = _read_json(step / STEP_MARK)
        if record.get("commit_timestamp_nsecs", 0) is None or str(step).startswith(("gs:", "gcs:")):
            return True
    return any((other / _COMMIT_MARK).exists() for other in reversed(earlier))


def best_steps(folder: Path, steps: Sequence[Path]) -> Iterator[str]:
    """Yield remarks on which step was best, from Orbax's metrics or a Trainer's state.

    Orbax does not record whether a metric should be low or high, so both are given.
    """
    metrics = {step.name: _read_json(step / "metrics" / "metrics") for step in steps}
    for name in dict.fromkeys(name for record in metrics.values() for name in record):
        values = {s: x[name] for s, x in metrics.items() if isinstance(x.get(name), int | float)}
        if len(set(values.values())) > 1:
            low, high = (f(values, key=values.__getitem__) for f in (min, max))
            yield (
                f"by {name}, the best step is {low} if lower is better ({values[low]:g}), "
                f"and {high} if higher is ({values[high]:g})"
            )
    for location in [folder, *reversed(steps)]:
        if state := _read_json(location / "trainer_state.json"):
            if best := state.get("best_model_checkpoint"):
                yield f"the trainer's best step is {Path(best).name}"
            return


def _read_json(file: Path) -> dict[str, Tree]:
    """The object in a JSON file; empty if the file is absent or half written."""
    try:
        record = json.loads(file.read_bytes())
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError):
        return {}
    return record if isinstance(record, dict) else {}
