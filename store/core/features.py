"""Declaring a feature of the format, before the first object that an older reader can't read.

A process reads the header only once, so one that is already running would never learn of the
feature. It would take the new objects for damage, and `verify --repair` would quarantine them. But
verify and gc read every file of the repair journal before they report or delete anything, and
refuse a record whose version they don't know. So each feature also gets a notice there.
"""

import json
import os
import re
from typing import Any

from runstow.store.core import checksums, locking, scratch
from runstow.store.core.caches import Cache
from runstow.store.core.root import FEATURES, HEADER, Root
from runstow.store.errors import ConflictError
from runstow.store.system import disk, locks

_NOTICE_NAME = re.compile(r"feature-(?P<feature>.+)\.jsonl")


def _notice_name(feature: str) -> str:
    return f"feature-{feature}.jsonl"


# The files in repairs/ that this version passes over.
NOTICES = frozenset(map(_notice_name, FEATURES))


def _notice_path(root: Root, feature: str) -> str:
    return root.at(f"repairs/{_notice_name(feature)}")


def noticed(root: Root) -> list[str]:
    """The features that have notices, known or not. A header that was lost had the same."""
    matches = map(_NOTICE_NAME.fullmatch, sorted(disk.list_names(root.at("repairs"))))
    return [match["feature"] for match in matches if match]


def declare(root: Root, feature: str) -> None:
    """Make it durable that readers need `feature`. It may have been declared before."""
    with locking.lock(root, "features"):
        root.read_header()
        with open(root.at(HEADER), "rb") as file:
            header = json.load(file)
        if feature not in header["features"]:
            _require_no_old_agent(root, feature)
        notice = _notice_path(root, feature)
        if not os.path.exists(notice):
            root.make_dirs(os.path.dirname(notice))
            _replace(root, notice, checksums.encode({"v": feature}))
        # Whoever wrote the notice or the header may have died before syncing its folder.
        disk.sync_path(os.path.dirname(notice))
        if feature not in header["features"]:
            header["features"].append(feature)
            _replace(root, root.at(HEADER), json.dumps(header).encode() + b"\n")
        disk.sync_path(root.path)


def _replace(root: Root, path: str, data: bytes) -> None:
    with (
        scratch.new_folder(root) as folder,
        disk.replacing(path, root.log_mode, temp=f"{folder.path}/new") as sink,
    ):
        sink.write(data)


def _require_no_old_agent(root: Root, feature: str) -> None:
    """The scrub of version 0.1 reads no journal. Its agents are those that state no version."""
    for name, report in Cache[dict[str, Any]](root, "agents").items():
        if "version" not in report and locks.is_locked(root.at(f"locks/agent-{name}")):
            raise ConflictError(
                f"an agent of runstow 0.1 (pid {report['pid']} on {report['host']}) uses the store"
                f" at {root.path}, and can't read the feature {feature}; upgrade and restart it"
            )
