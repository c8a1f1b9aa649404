"""The log of the agent and of `run`, on stderr: one line a record, and only runstow's own."""

import functools
import inspect
import logging
import os
import sys
import syslog
import threading
import warnings

from runstow.store.errors import describe
from runstow.store.system.text import printable

log = logging.getLogger("runstow")

_PRIORITIES = {
    logging.DEBUG: syslog.LOG_DEBUG,
    logging.INFO: syslog.LOG_INFO,
    logging.WARNING: syslog.LOG_WARNING,
}


class _OneLine(logging.Formatter):
    """Escapes control characters, so that no file name can break a line of the log."""

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


class _WithPriority(_OneLine):
    """Starts a line with its priority, which the journal takes off again; see sd-daemon(3)."""

    def format(self, record: logging.LogRecord) -> str:
        priority = _PRIORITIES.get(record.levelno, syslog.LOG_ERR)
        return f"<{priority}>{super().format(record)}"


def is_journal() -> bool:
    """Whether stderr is systemd's journal. The variable alone may be a desktop session's."""
    try:
        status = os.fstat(2)
    except OSError:
        return False
    return os.environ.get("JOURNAL_STREAM") == f"{status.st_dev}:{status.st_ino}"


def send_to_stderr(prefix: str) -> None:
    """`prefix` starts each line, and may use logging's fields."""
    formatter = _WithPriority if is_journal() else _OneLine
    handler = logging.StreamHandler()
    handler.setFormatter(formatter(prefix + "%(message)s", "%Y-%m-%d %H:%M:%S"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    # Without a handler here, logging would print libraries' warnings itself. What matters among
    # watchdog's is told in runstow's words.
    logging.getLogger().addHandler(logging.StreamHandler() if _is_raw() else logging.NullHandler())


def take_over_warnings() -> None:
    """Log runstow's own warnings and the errors that end threads, and drop libraries' warnings."""
    if _is_raw():
        return
    warnings.showwarning = _on_warning
    threading.excepthook = _on_error_in_thread
    sys.unraisablehook = lambda _: None


def _is_raw() -> bool:
    return bool(os.environ.get("RUNSTOW_TRACEBACK"))


def _on_warning(message: Warning | str, category: type[Warning], *_: object, **__: object) -> None:
    if issubclass(category, UserWarning) and _warning_module().startswith("runstow."):
        _warn_once(str(message))


def _warning_module() -> str:
    """The module that is calling `warn`. A warning's own file name is that of some caller."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__") in (__name__, "warnings", "_py_warnings"):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")) if frame else ""


@functools.lru_cache(maxsize=1000)
def _warn_once(text: str) -> None:
    log.warning("%s", text)


def _on_error_in_thread(failure: threading.ExceptHookArgs) -> None:
    if failure.exc_value and not isinstance(failure.exc_value, SystemExit):
        log.error("a background thread has failed: %s", describe(failure.exc_value))
