"""A module for each producer. Each has two functions, and changes nothing.

`claim(site, free)` picks, from the names in the site's directory that are still `free`, those
that are its producer's. `look(site, names)` returns the units that they form. A finding's summary
is an imperative where it has actions ("cut a torn tail"), and a statement where it is a report.
"""

import os
import re

from runstow.watcher.layouts import (
    census,
    checkpoints,
    distributed,
    lightning,
    logs,
    loose,
    predictor,
    tokens,
    trainer,
)
from runstow.watcher.layouts.findings import Unit, unchecked
from runstow.watcher.layouts.view import Site

LAYOUTS = (census, tokens, predictor, checkpoints, trainer, distributed, lightning, logs, loose)


def claim(site: Site) -> None:
    free = site.folder.dirs | site.folder.files.keys()
    for layout in (census,) if site.mode.finalize else LAYOUTS:
        try:
            names = layout.claim(site, free)
        except FileNotFoundError:  # the job has deleted it, which shows in the next look
            continue
        except Exception as error:
            site.failures.append(unchecked(site.path, error))
            continue
        if names:
            site.claims[layout] = names
            free = free - names


def links(site: Site) -> list[str]:
    """Symlinks where a layout would have looked."""
    paths = (folder.at(name) for folder in site.folders for name in folder.others)
    known = (p for p in paths if logs.is_log(site, p) or re.search(r"/checkpoint(s|-[0-9]+)$", p))
    return [] if site.mode.finalize else list(filter(os.path.islink, known))


def look(site: Site) -> list[Unit]:
    """The units of each layout. One that fails is reported, and stops no other."""
    units = [Unit([], [failure]) for failure in site.failures]
    for layout, names in site.claims.items():
        try:
            units += layout.look(site, names)
        except FileNotFoundError:
            raise
        except Exception as error:
            units.append(Unit([], [unchecked(site.path, error)]))
    return units
