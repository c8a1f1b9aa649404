"""The repair journal's files, and the blobs that they keep alive."""

import time
from collections.abc import Iterator
from datetime import datetime

from runstow.store.core.root import Root, path_key
from runstow.store.history import records, refs
from runstow.store.history.records import BadLine, Record
from runstow.store.system import disk

KEEP_SECONDS = 30 * 86_400


def path_for(root: Root, folder: str) -> str:
    return root.at(f"repairs/{path_key(folder)}.jsonl")


def paths(root: Root) -> list[str]:
    names = sorted(disk.list_names(root.at("repairs")))
    return [root.at(f"repairs/{name}") for name in names if name.endswith(".jsonl")]


def append(root: Root, path: str, record: Record) -> None:
    def write() -> None:
        with records.appending(root, path) as log:
            log.append(record | {"time": refs.now()})

    root.even_if_full(write)


def read(path: str) -> Iterator[Record | BadLine]:
    """Records and damaged lines, newest first, less the lines that `verify` has dealt with."""
    voided = set()
    for _, item in records.backward(path):
        if isinstance(item, BadLine):
            if item.sum not in voided:
                yield item
        elif item.get("op") == "void":
            voided.add(item["line"])
        else:
            yield item


def is_recent(record: Record) -> bool:
    return time.time() - datetime.fromisoformat(record["time"]).timestamp() < KEEP_SECONDS
