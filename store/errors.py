"""The errors that runstow raises. Each message is one line that names its cause."""

import errno
import os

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
    if isinstance(error, OSError) and error.strerror:
        where = (
            f"{os.fsdecode(error.filename)}: " if isinstance(error.filename, str | bytes) else ""
        )
        where = "'': " if where == ": " else where
        advice = "; free some space, or try `runstow gc`" if error.errno in FULL else ""
        return f"{where}{error.strerror}{advice}"
    if isinstance(error, RunstowError):
        return str(error)
    return f"{type(error).__name__}: {error}"
