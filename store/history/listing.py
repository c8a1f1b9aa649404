"""Finding which refs have logs. They go by their escaped names here; see `core.names`."""

import os
from collections.abc import Iterator

from runstow.store.core.root import Root

# The folder for what was put without a ref. No ref's name escapes to it.
PINS = "%pins"
_SUFFIX = ".jsonl"


def escaped_names(root: Root, folder: str, *, pins: bool) -> list[str]:
    """The refs below `folder`, which is "" or ends in a slash, whichever store moved them."""
    found = set(_walk(root, "refs", folder, pins=pins))
    found.update(_walk(root, "peers", folder, pins=pins))
    return sorted(found)


def _walk(root: Root, area: str, top: str, *, pins: bool) -> Iterator[str]:
    # In refs/ a ref is one file. In peers/ it is a folder, with a file for each peer.
    ref_is_folder = area == "peers"
    stack = [top]
    while stack:
        folder = stack.pop()
        try:
            entries = list(os.scandir(root.at(f"{area}/{folder}")))
        except FileNotFoundError:
            continue
        for entry in entries:
            if entry.name.endswith(_SUFFIX) and entry.is_dir() == ref_is_folder:
                yield folder + entry.name.removesuffix(_SUFFIX)
            elif entry.is_dir() and (pins or entry.name != PINS):
                stack.append(f"{folder}{entry.name}/")
