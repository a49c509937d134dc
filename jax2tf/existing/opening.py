"""Opening an export that is already on a disk or in a store."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from jax2tf.backends import selection
from jax2tf.backends.common import remote, scratch, stored_cases
from jax2tf.backends.common.format import Format
from jax2tf.backends.common.language import CARD, Card
from jax2tf.backends.common.reader import Contents, Reader
from jax2tf.errors import InputError, Jax2TfError, summary
from jax2tf.language.stored import LanguageReader


class Existing(NamedTuple):
    form: Format
    path: Path
    # The same path, or for an export in a store its copy.
    local: Path
    reader: Reader

    @property
    def cases_path(self) -> Path:
        return stored_cases.path_for(self.path, is_file=self.local.is_file())

    def contents(self) -> Contents:
        try:
            return self.reader.contents()
        except Jax2TfError:
            raise
        except Exception as error:  # Each format's parser fails in its own ways.
            raise InputError(
                f"cannot read {self.path} as a {self.form.title} ({summary(error)}); if it is "
                "damaged or cut short, copy or export it again"
            ) from error


@contextlib.contextmanager
def opened(path: str | os.PathLike[str]) -> Iterator[Existing]:
    form, place = selection.find_export(path)
    with contextlib.ExitStack() as stack:
        local = place
        if remote.is_remote(place):
            local = stack.enter_context(scratch.folder(None, place.name)) / place.name
            with remote.reaching(place):
                parts = [place, *map(place.with_name, form.sidecars(place))]
                for part in filter(remote.is_remote, parts):
                    remote.download(part, local.with_name(part.name))
        try:
            attachments = form.attachments(local)
        except OSError as error:
            raise InputError(f"cannot read {place} ({error}); copy or export it again") from None
        reader = form.read(local)
        if CARD in attachments:
            reader = LanguageReader(reader, Card.from_attachments(attachments))
        yield Existing(form, place, local, reader)
