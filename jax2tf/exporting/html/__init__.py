"""Writing the HTML report to its path, without replacing a file that is not one."""

import os
from pathlib import Path

from jax2tf.backends.common import atomic, remote, scratch
from jax2tf.errors import ExportError, InputError
from jax2tf.exporting.html.page import PREAMBLE, render
from jax2tf.exporting.report import Report


def checked_path(path: str | os.PathLike[str], export: Path, overwrite: bool) -> Path:
    """Returns the report's path, or raises if the report cannot be written there."""
    page, export = (
        x if remote.is_remote(x) else x.resolve() for x in (remote.location(path), export)
    )
    if remote.is_remote(page) == remote.is_remote(export) and export in (page, *page.parents):
        raise InputError(f"the HTML report {page} would lie in the export; put it beside it")
    with remote.reaching(page):
        folders = [] if remote.is_remote(page) else filter(Path.exists, page.parents)
        if page.is_dir() or page in export.parents or not all(x.is_dir() for x in folders):
            raise InputError(f"cannot write the HTML report to {page}; name a file in a folder")
        _check_replaceable(page, overwrite)
    return page


def _check_replaceable(page: Path, overwrite: bool) -> None:
    if not page.exists():
        return
    with page.open("rb") as file:
        if file.read(len(PREAMBLE)) != PREAMBLE.encode():
            raise InputError(f"{page} is not a jax2tf report, so it is left alone; choose another")
    if not overwrite:
        raise InputError(f"{page} holds a report; replace it with overwrite=True")


def write(report: Report, path: Path, overwrite: bool = False) -> None:
    """Writes the page atomically.

    The export is in place by now, so a failure is only a warning, unless `path` was taken.
    """
    try:
        parent = None if remote.is_remote(path) else path.parent
        if parent:
            parent.mkdir(parents=True, exist_ok=True)
        with scratch.folder(parent, path.name) as folder, remote.reaching(path):
            (staged := folder / "page").write_text(render(report), "utf-8", "replace")
            if not atomic.add(staged, path):
                _check_replaceable(path, overwrite)
                atomic.replace(staged, path)
    except InputError as error:
        raise InputError(f"{report.path} is exported, but without its page: {error}") from None
    except (OSError, ExportError) as error:
        report.warnings.append(f"the HTML report could not be written: {error}")
