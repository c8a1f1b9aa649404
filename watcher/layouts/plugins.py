"""Layouts of other packages: finding them, and keeping a broken one from harming the rest."""

import functools
import logging
import re
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from typing import NamedTuple

from runstow.store.errors import InputError, describe
from runstow.store.system import progress
from runstow.store.system.paths import is_within
from runstow.store.system.text import printable
from runstow.watcher.layouts import api, plugin_answers
from runstow.watcher.layouts.findings import Finding, Unit
from runstow.watcher.layouts.plugin_directory import PluginDirectory
from runstow.watcher.layouts.protocol import WithdrawnError
from runstow.watcher.layouts.view import View

log = logging.getLogger("runstow")

GROUP = "runstow.layouts"
_MAX_REASON_CHARS = 400
_LOADING = threading.Lock()  # The agent's threads must not each load their own.


class Failure(NamedTuple):
    """Why a layout is disabled."""

    text: str
    directory: str  # the one that it failed in, or "" if it could not be loaded


class Plugin:
    """Another package's layout, as one of the engine's.

    Its first failure disables it for as long as the process lives.
    """

    def __init__(self, entry_point: metadata.EntryPoint) -> None:
        dist = entry_point.dist
        self.name = entry_point.name
        self.package = f"{dist.name} {dist.version}" if dist else entry_point.value
        self._top_module = re.split(r"[.:]", entry_point.value)[0]
        self.failure: Failure | None = None
        self.__name__ = f"layout-{self.name}"  # It is also the `rule` of its findings.
        self._lock = threading.Lock()
        with suppress(WithdrawnError), self._guard("loading it"):
            self._layout: api.Layout = entry_point.load()
            for function in ("claim", "look"):
                if not callable(getattr(self._layout, function, None)):
                    raise InputError(f"{entry_point.value} has no function `{function}`")

    def claim(self, view: View, free: set[str]) -> set[str]:
        directory = self._directory(view)
        # A folder that is closed to us is reported by the walk, once it is left unclaimed.
        with suppress(WithdrawnError, PermissionError), self._guard("claim", directory):
            answer = self._layout.claim(directory, set(free))
            return plugin_answers.claimed_names(answer, free)
        return set()

    def look(self, view: View, names: set[str]) -> list[Unit]:
        directory = self._directory(view)
        try:
            with self._guard("look", directory):
                answer = self._layout.look(directory, set(names))
                return plugin_answers.Answers(view, names, self.__name__).units(answer)
        except PermissionError as error:
            summary = f"can't be read: {error.strerror}"
            return [Unit([], [Finding("unreadable", str(error.filename), summary)])]

    def _directory(self, view: View) -> PluginDirectory:
        return PluginDirectory(view, view.folder, owner=f"{self.__name__} {self.package}")

    @contextmanager
    def _guard(self, doing: str, directory: PluginDirectory | None = None) -> Iterator[None]:
        """Turn any failure that is the layout's own into WithdrawnError, `sys.exit` too."""
        if self.failure:
            raise WithdrawnError
        try:
            yield
        except (KeyboardInterrupt, progress.Stopped):
            raise
        except BaseException as error:
            if directory and _is_due_to(directory, error):
                raise
            self._disable(doing, directory.path if directory else "", error)
            raise WithdrawnError from error

    def _disable(self, doing: str, path: str, error: BaseException) -> None:
        where = f" in {path}" if path else ""
        text = f"the layout {self.name} of {self.package} is disabled: {doing} failed{where}"
        reason = _reason(error, self._top_module)
        with self._lock:
            if self.failure is None:
                self.failure = Failure(printable(f"{text}: {reason}"), path)
                log.warning("%s", self.failure.text)


def installed() -> tuple[Plugin, ...]:
    """The layouts that installed packages declare, in the order of their names."""
    with _LOADING:
        return _load()


@functools.cache
def _load() -> tuple[Plugin, ...]:
    # By package and name, as a package may be on the path twice.
    found: dict[tuple[str, str], metadata.EntryPoint] = {}
    for package in metadata.distributions():
        try:
            for entry_point in package.entry_points.select(group=GROUP):
                found.setdefault((entry_point.name, package.name), entry_point)
        except Exception as error:  # Malformed metadata can raise, and of any kind.
            log.warning("the layouts of %s can't be listed: %s", package.name, describe(error))
    return tuple(Plugin(found[key]) for key in sorted(found))


def _is_due_to(directory: PluginDirectory, error: BaseException) -> bool:
    """Whether an error is no fault of the layout's: a job deleted a file, or keeps one private."""
    if isinstance(error, FileNotFoundError):
        return directory.has_changed()
    return isinstance(error, PermissionError) and is_within(str(error.filename), directory.path)


def _reason(error: BaseException, package: str) -> str:
    """An error in one line, with the last place in the layout's own `package` that led to it."""
    # Unlike str(), this survives an exception whose __str__ is broken too.
    reason = str(traceback.TracebackException.from_exception(error))[:_MAX_REASON_CHARS]
    if not isinstance(error, InputError):
        reason = f"{type(error).__name__}: {reason}".removesuffix(": ")
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if frame.f_globals.get("__name__", "").partition(".")[0] == package:
            return f"{reason} ({frame.f_code.co_filename}, line {line})"
    return reason
