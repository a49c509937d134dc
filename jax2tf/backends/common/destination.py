"""Where an export goes: written beside its destination, and renamed into place when whole."""

import contextlib
import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from jax2tf.backends.common import atomic, remote, scratch, stored_cases, upload
from jax2tf.backends.common.format import Format
from jax2tf.errors import ExportError, InputError, listing


@dataclasses.dataclass(frozen=True)
class Destination:
    """A local path or an address, and the format of the export that is to go there."""

    path: Path
    form: Format
    overwrite: bool = False
    # The further formats whose exports `overwrite` replaces.
    replaces: Sequence[Format] = ()

    def check(self) -> None:
        """Raises unless the export can go there without loss."""
        with self._wording_errors(), remote.reaching(self.path):
            path = self._resolved()
            if not remote.is_remote(path):
                _check_parents(path)
            self.form.check_path(path)
            if not self.form.versioned:
                self._check_contents(path)
            if not self.overwrite and (left := _cases_beside(path)):
                raise InputError(
                    f"{path.with_name(*left)} holds the test cases of an earlier export; move it, "
                    "or replace it with overwrite=True"
                )

    def check_signatures(self, count: int) -> None:
        """Raises if they need the format's folder, and the path names a file."""
        if count > 1 and self.is_file and self.form.last_file:
            raise InputError(
                f"{self.path.name} can hold only one signature; export to a folder such as "
                f"{self.path.stem}, with to={self.form.name!r}, for a file each over shared weights"
            )

    @contextlib.contextmanager
    def staging(self) -> Iterator[Path]:
        """Gives a hidden folder on the destination's file system, removed whatever happens."""
        with self._wording_errors():
            path, parent = self._resolved(), None
            if not remote.is_remote(path):
                parent = path.parent
                if self.form.versioned and path.is_dir():
                    scratch.sweep(parent)  # Where the first version was written.
                    parent = path
                parent.mkdir(parents=True, exist_ok=True)
            with scratch.folder(parent, path.name) as folder:
                yield folder

    @property
    def staged_name(self) -> str:
        """The name to write the export under. A file has its own, which its sidecars' follow."""
        if not self.is_file:
            return "export"
        return (path if self.form.is_file(path := self._resolved()) else self.path).name

    @property
    def is_file(self) -> bool:
        return self.form.is_file(self.path)

    def put(self, staged: Path) -> Path:
        """Moves a finished export into place. Returns its path, which has a version if any."""
        if remote.is_remote(self.path):
            self.check()  # Again: an export can take minutes.
            with remote.reaching(self.path):
                return self._upload_folder(staged) if staged.is_dir() else self._put_once(staged)
        sidecars = (staged.with_name(name) for name in self._sidecars(staged))
        for part in [*sidecars, *staged.rglob("*"), staged]:
            atomic.sync(part)
        self.check()
        if self.form.versioned:
            self.path.mkdir(parents=True, exist_ok=True)
            path = next(version for version in self._versions() if atomic.add(staged, version))
        else:
            path = self._put_once(staged)
        with contextlib.suppress(OSError):  # The export is in place, which no error may deny.
            atomic.sync(path.resolve().parent)
        return path

    def _put_once(self, staged: Path) -> Path:
        """Puts an export that has no versions at the path itself, with its sidecars beside it."""
        path, sidecars = self._resolved(), self._sidecars(staged)
        if not sidecars and not _cases_beside(path) and atomic.add(staged, path):
            return self.path
        self.check()  # Another export may have come just now.
        held = self._format_at(path) if path.exists() else None
        beside = [*(held.sidecars(path) if held else ()), *_cases_beside(path)]
        if sidecars or beside:
            earlier = [path] * bool(held) + list(map(path.with_name, beside))
            new = {staged.with_name(name): path.with_name(name) for name in sidecars}
            atomic.replace_all([x for x in earlier if x.exists()], new | {staged: path})
        else:
            atomic.replace(staged, path)
        return self.path

    def _sidecars(self, staged: Path) -> list[str]:
        return [*self.form.sidecars(staged), *_cases_beside(staged)]

    def _upload_folder(self, staged: Path) -> Path:
        form = self.form
        assert form.last_file is not None
        guarded = dataclasses.replace(self, overwrite=self.overwrite and not form.versioned)

        def targets() -> Iterator["remote.Address"]:
            return filter(remote.is_remote, self._versions() if form.versioned else [self.path])

        target = upload.put_folder(staged, targets, guarded._check_contents, form.last_file)
        upload.sweep(target, form.last_file, is_version=form.versioned)
        return target

    def _versions(self) -> Iterator[Path]:
        """Returns the paths of the next version, and of those after it."""
        with remote.reaching(self.path):
            names = [entry.name for entry in self.path.iterdir()] if self.path.exists() else []
        latest = max((int(name) for name in names if re.fullmatch("[0-9]+", name)), default=0)
        return (self.path / str(number) for number in itertools.count(latest + 1))

    def _check_contents(self, path: Path) -> None:
        """Raises unless all that `path` holds may be replaced."""
        if not path.exists() or (path.is_dir() and self._is_vacant(path)):
            return
        if (held := self._format_at(path)) is None:
            raise InputError(
                f"{path} exists and holds something other than an export of jax2tf's, so it is "
                "left alone even with overwrite; move it, or choose another destination"
            )
        names = remote.entries(path) if path.is_dir() else []
        names = [x for x in names if Path(x).name != ".DS_Store" and not upload.is_hidden(x)]
        if stored_cases.NAME in names and stored_cases.is_ours(path / stored_cases.NAME):
            names.remove(stored_cases.NAME)
        if added := held.added_files(path, names):
            raise InputError(
                f"{path} holds something other than an export: {listing(added)}. So it is left "
                "alone even with overwrite; move that out, or choose another destination"
            )
        if not self.overwrite:
            raise InputError(f"{path} holds an export; replace it with overwrite=True")
        if remote.is_remote(path) and path.is_dir() == self.is_file:
            raise InputError(
                f"{path} holds a {held.title}, and a store cannot swap a file and a folder; delete "
                "it, or choose another destination"
            )

    def _is_vacant(self, folder: Path) -> bool:
        """Whether a folder is empty, or holds only what a killed upload left."""
        if self.form.last_file is None or self.is_file:
            return False
        if not remote.is_remote(folder):
            return not any(folder.iterdir())
        names = {name for name in remote.entries(folder) if not upload.is_hidden(name)}
        return not names or names <= upload.half_written(folder, self.form.last_file)

    def _format_at(self, path: Path) -> Format | None:
        return next((x for x in (*self.replaces, self.form) if x.is_export(path)), None)

    def _resolved(self) -> Path:
        return self.path if remote.is_remote(self.path) else self.path.resolve()

    @contextlib.contextmanager
    def _wording_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            message = f"cannot write {self.path}: {error}; what was there is unchanged"
            raise ExportError(message) from error


def _cases_beside(path: Path) -> list[str]:
    """The name of the test cases of a file at `path`, if there are any."""
    file = stored_cases.path_for(path, is_file=True) if path.name else path
    return [file.name] * stored_cases.is_ours(file)


def _check_parents(path: Path) -> None:
    nearest = next((folder for folder in path.parents if folder.exists()), path)
    if not nearest.is_dir():
        raise InputError(f"cannot write {path}: {nearest} is a file; choose another destination")


def size_on_disk(path: Path) -> int:
    return sum(file.stat().st_size for file in [path, *path.rglob("*")] if file.is_file())
