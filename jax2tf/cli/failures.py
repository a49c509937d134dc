"""Describing an exception in a few lines: what went wrong, on which line, and what to do."""

import sysconfig
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path

from jax2tf.cli import wording
from jax2tf.cli.values import UsageError
from jax2tf.errors import InputError, Jax2TfError, Obstacle, UnsupportedError, summary

_PACKAGE = Path(__file__).resolve().parents[1]
_INFERENCE = "If the model is in training mode, turn that off: --kwarg train=False, or --build."
_STATIC = "Use jnp.where or jax.lax.cond, or make the value a constant with --kwarg."
_HINTS = {
    "InvalidRngError": _INFERENCE,
    "ModifyScopeVariableError": _INFERENCE,
    "TracerBoolConversionError": _STATIC,
    "ConcretizationTypeError": _STATIC,
    "TracerArrayConversionError": "Use jax.numpy, not NumPy, on values that depend on the inputs.",
    "InconclusiveDimensionOperation": "Give that dimension a size in --input, or a --constraint.",
}


def describe(
    error: BaseException, model_file: str | None = None, typed: Sequence[str] = ()
) -> dict[str, object]:
    """The error as JSON-ready fields. `model_file` counts as the user's even if it is installed."""
    origin = error
    if isinstance(error, Jax2TfError):
        message = str(error)
        if not isinstance(error, UsageError):
            message = wording.for_command(message, [*typed, *wording.quoted(error)])
        origin = error.__cause__ or error
    else:
        message = summary(error)
    frame = _user_frame(origin, model_file)
    hint = _HINTS.get(type(origin).__name__)
    if hint is None and not isinstance(error, Jax2TfError):
        hint = "Run with --debug for the traceback."
    # The report names public classes only.
    is_ours = isinstance(error, InputError) and not isinstance(error, UsageError)
    kind = InputError if is_ours else type(error)
    fields: dict[str, object] = {"type": kind.__name__, "message": message, "hint": hint}
    if frame:
        fields |= {"file": frame.filename, "line": frame.lineno, "code": frame.line}
    if isinstance(error, UnsupportedError):
        fields["obstacles"] = obstacle_fields(error.obstacles)
    return fields


def render(fields: Mapping[str, object]) -> str:
    """The fields that `describe` gave, as text."""
    lines = [f"error: {fields['message']}"]
    if "file" in fields:
        code = f": {fields['code']}" if fields["code"] else ""
        lines.append(f"  at {fields['file']}:{fields['line']}{code}")
    if fields["hint"]:
        lines.append(str(fields["hint"]))
    return "\n".join(lines)


def obstacle_fields(obstacles: tuple[Obstacle, ...]) -> list[dict[str, str]]:
    return [obstacle._asdict() for obstacle in reworded(obstacles)]


def reworded(obstacles: tuple[Obstacle, ...]) -> tuple[Obstacle, ...]:
    """The obstacles, with the command's flags in place of Python's arguments."""
    return tuple(x._replace(reason=wording.for_command(x.reason)) for x in obstacles)


def _user_frame(error: BaseException, model_file: str | None) -> traceback.FrameSummary | None:
    """The innermost frame of the traceback that is in the user's own code."""
    if isinstance(error, SyntaxError) and error.filename:
        return traceback.FrameSummary(error.filename, error.lineno, "")
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if frame.filename == model_file or _is_users(Path(frame.filename)):
            return frame
    return None


def _is_users(file: Path) -> bool:
    if not file.is_file() or {"site-packages", "dist-packages"} & set(file.parts):
        return False
    libraries = (_PACKAGE, Path(sysconfig.get_path("stdlib")).resolve())
    return not any(file.resolve().is_relative_to(folder) for folder in libraries)
