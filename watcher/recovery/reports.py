"""What each pass and each agent last saw, left in the store's cache for `status`."""

import os
import time
from collections.abc import Iterator
from typing import Any

from runstow.store.repository import Repository
from runstow.store.system import disk
from runstow.store.system.paths import path_key
from runstow.watcher.layouts.findings import Artifact, Outcome, Unit
from runstow.watcher.layouts.view import Site
from runstow.watcher.recovery import storing
from runstow.watcher.settings import Watch

Report = dict[str, Any]


def of_site(site: Site, units: list[Unit], outcomes: list[Outcome]) -> None:
    def finished_ns(artifact: Artifact) -> int:
        members = storing.members(artifact.path, artifact.plan)
        return max((member.status.st_mtime_ns for _, member in members), default=0)

    results = [a for unit in units for a in unit.artifacts if not a.is_context]
    newest = max(results, key=lambda a: (a.step is not None, finished_ns(a)), default=None)
    written = max((status.st_mtime for status in site.files.values()), default=0)
    facts: Report = {"written": written} | ({"ref": newest.ref} if newest else {})
    write(site.root, site.watch, site.path, outcomes, facts)
    if site.root.exists():
        for name in site.claimed & site.folder.dirs:  # it may have been a site of its own
            disk.remove(site.root.at(f"cache/runs/{path_key(site.folder.at(name))}"))


def after_finalize(site: Site, outcomes: list[Outcome]) -> None:
    """It has looked at the census layers alone, so the rest of a report stands."""
    name = f"runs/{path_key(site.path)}"
    if site.root.exists() and (report := site.root.open().cache(name).read()):
        others = [item for item in report["left"] if not item["rule"].startswith("census")]
        left = others + [outcome.to_json() for outcome in outcomes if outcome.is_left]
        site.root.cache(name).write(report | {"left": left})


def write(
    root: Repository, watch: Watch, path: str, outcomes: list[Outcome], facts: Report
) -> None:
    if not root.exists():
        return
    name = f"runs/{path_key(path)}"
    earlier = root.open().cache(name).read() or {}
    left = [outcome.to_json() for outcome in outcomes if outcome.is_left]
    if left or earlier or "ref" in facts or any(o.state == "repaired" for o in outcomes):
        own = {"path": path, "name": watch.ref(path), "stall_after": watch.stall_after}
        root.cache(name).write(earlier | facts | own | {"checked": time.time(), "left": left[:100]})


def each(root: Repository, kind: str) -> Iterator[tuple[str, Report]]:
    for name in sorted(disk.list_names(root.at(f"cache/{kind}"))):
        if not name.startswith(".") and (report := root.cache(f"{kind}/{name}").read()):
            yield name, report


def of_runs(root: Repository) -> list[Report]:
    found = (report for _, report in each(root, "runs") if os.path.isdir(report["path"]))
    return sorted(found, key=lambda report: report["name"])
