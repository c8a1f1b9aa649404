"""The findings that the user has accepted, each for as long as its files stay the same.

A dismissal changes only how a finding is told. It is applied after all has been decided and done.
"""

import functools
import json
import os
import stat
from collections.abc import Iterable
from typing import NamedTuple

from blake3 import blake3

from runstow.store.errors import DamageError
from runstow.store.repository import Repository
from runstow.store.system import disk, progress
from runstow.store.system.paths import is_within
from runstow.store.system.versions import FileVersion
from runstow.watcher.recovery.outcomes import Outcome

_FILE = "dismissed.json"


class Subject(NamedTuple):
    """What tells one finding from another. New words about a path are a new finding."""

    path: str
    rule: str
    text: str


# For each dismissed finding, the signature that its files had.
_Signatures = dict[Subject, str]


class Dismissals:
    """The owner of the store's list of dismissed findings."""

    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._path = repository.setting_path(_FILE)

    def covers(self, subject: Subject) -> bool:
        """Whether a finding was dismissed, and its files have not changed since."""
        signature = self._readable().get(subject)
        return signature is not None and signature == self._signature_of(subject.path)

    def applied_to(self, outcome: Outcome) -> Outcome:
        """A dismissed report stays so while it waits again, because other files have changed."""
        if outcome.state not in ("attention", "waiting"):
            return outcome
        text = outcome.wait.text if outcome.wait else outcome.text
        if self.covers(Subject(outcome.path, outcome.rule, text)):
            return outcome._replace(state="dismissed", text=text)
        return outcome

    def problem(self) -> str:
        """Why the list can't be used, or ""."""
        try:
            self._read()
        except DamageError as error:
            return str(error)
        return ""

    def add(self, subjects: Iterable[Subject]) -> None:
        with self._repository.open().lock("dismissed"):
            signatures = self._standing()
            for subject in subjects:
                signatures[subject] = self._signature_of(subject.path)
            self._write(signatures)

    def remove_within(self, path: str) -> list[Subject]:
        """Take back the dismissals at or below `path`, and return them."""
        with self._repository.open().lock("dismissed"):
            signatures = self._standing()
            removed = [subject for subject in signatures if is_within(subject.path, path)]
            for subject in removed:
                del signatures[subject]
            if removed:
                self._write(signatures)
        return removed

    def _standing(self) -> _Signatures:
        """Those whose files have changed are dropped at each write, so the list stays short."""
        return {subject: each for subject, each in self._read().items() if self.covers(subject)}

    def _readable(self) -> _Signatures:
        """A damaged list dismisses nothing, and stops no pass. `status` names it."""
        try:
            return self._read()
        except DamageError:
            return {}

    def _read(self) -> _Signatures:
        version = FileVersion.at(self._path)
        return _parse(self._path, version) if version else {}

    def _write(self, signatures: _Signatures) -> None:
        rows = [subject._asdict() | {"files": each} for subject, each in signatures.items()]
        self._repository.write_setting(_FILE, json.dumps(rows, indent=1).encode() + b"\n")

    def _signature_of(self, top: str) -> str:
        """Stands for the name, size and mtime of the file at `top`, or of each file below it."""
        digest = blake3()
        todo = [top]
        while todo:
            path = todo.pop()
            progress.advance()
            try:
                status = os.lstat(path)
                if not stat.S_ISDIR(status.st_mode):
                    digest.update(ascii((path, status.st_size, status.st_mtime_ns)).encode())
                elif path != self._repository.path:
                    todo += [os.path.join(path, name) for name in sorted(disk.list_names(path))]
            except OSError as error:  # The finding may be just this: it is missing or unreadable.
                digest.update(ascii((path, error.errno)).encode())
        return digest.hexdigest(16)


@functools.lru_cache(maxsize=1)
def _parse(path: str, version: FileVersion) -> _Signatures:
    """`version` is only there to tell the cache when the file was replaced."""
    try:
        with open(path, "rb") as file:
            rows = json.load(file)
        return {Subject(row["path"], row["rule"], row["text"]): row["files"] for row in rows}
    except (OSError, ValueError, TypeError, KeyError):
        raise DamageError(
            f"{path} can't be read, so no finding counts as dismissed; delete it"
        ) from None
