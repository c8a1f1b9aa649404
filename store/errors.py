"""The errors that runstow raises. Each message is one line that names its cause."""

import errno
import os
from typing import Self

# The error numbers of a full disk.
FULL = (errno.ENOSPC, errno.EDQUOT)


class RunstowError(Exception):
    """Base of all of runstow's own errors. Failures of the system stay `OSError`."""


class InputError(RunstowError, ValueError):
    """A name, spec, option or file that can't be used as given."""


class NotFoundError(RunstowError, LookupError):
    """No such store, ref, entry or content."""


class ExpiredError(NotFoundError):
    """The entry is in the log, but its content was released."""


class DamageError(RunstowError):
    """Stored bytes are not what their hash or checksum says."""


class ObjectDamageError(DamageError):
    """Damage to one stored object. `why` is the cause alone, and `summary` also names the object.

    `of` or `missing` makes one. The constructor takes only a message, so that it can be pickled.
    """

    _prefix = ""
    why = ""
    summary = ""

    @classmethod
    def of(cls, digest: str, why: str) -> Self:
        return cls._with_summary(f"{cls._prefix}{digest[:12]} is damaged: {why}", why)

    @classmethod
    def missing(cls, digest: str) -> Self:
        return cls._with_summary(f"{cls._prefix}{digest[:12]} is missing", "it is missing")

    @classmethod
    def _with_summary(cls, summary: str, why: str) -> Self:
        error = cls(f"{summary}; run `runstow verify --repair`")
        error.why = why
        error.summary = summary
        return error


class PieceDamageError(ObjectDamageError):
    """Damage to a piece, which every packed file that shares the piece suffers from."""

    _prefix = "the piece "


class ConflictError(RunstowError):
    """Someone else changed, or is using, what this call needs."""


class NoSpaceError(RunstowError):
    """The work would not fit, or would not leave the disk its margin."""


class RemoteError(RunstowError):
    """Object storage can't be reached, or refuses."""


class FormatError(InputError):
    """A file is torn or malformed."""


class UnsupportedError(InputError):
    """A file is past a limit or of a variant that is not read. It may well be sound."""


def describe(error: BaseException) -> str:
    """Any error as one line for the user."""
    if isinstance(error, OSError) and error.strerror:
        text = error.strerror
        if isinstance(error.filename, str | bytes):
            path = os.fsdecode(error.filename) or "''"
            text = f"{path}: {text}"
        if error.errno in FULL:
            text += "; free some space, or try `runstow gc`"
        return text
    if isinstance(error, RunstowError):
        return str(error)
    return f"{type(error).__name__}: {error}"


def cause_of(error: BaseException) -> str:
    """Like `describe`, for a message that gives its own advice on a damaged object."""
    return error.summary if isinstance(error, ObjectDamageError) else describe(error)
