"""What the engine asks of each producer's layout."""

from typing import Protocol

from runstow.watcher.layouts.findings import Unit
from runstow.watcher.layouts.view import View


class WithdrawnError(Exception):
    """Raised by `look`: the layout claims nothing any more, so its names are free for others."""


class Layout(Protocol):
    """Knows one producer's files. It only reads: the engine decides, repairs and stores.

    A module with these two functions is a layout, and so is an object with these two methods.
    """

    def claim(self, view: View, free: set[str]) -> set[str]:
        """Which of the directory's files and folders are this producer's.

        `free` has the names that no earlier layout took. This runs at every scan, so it should
        look at names, and read little.
        """

    def look(self, view: View, names: set[str]) -> list[Unit]:
        """The units that the claimed names form, each with its findings and finished artifacts."""


def name_of(layout: Layout) -> str:
    """The name of the module that a layout is, or is defined in."""
    module: str = getattr(layout, "__name__", None) or type(layout).__module__
    return module.rpartition(".")[2]
