"""A store's configured remote, from which it fetches what it lacks."""

import json
import os
import re
from typing import TYPE_CHECKING

from runstow.store import disk, objects
from runstow.store.errors import DamageError, InputError, NotFoundError
from runstow.store.root import Root
from runstow.store.trees import Node

if TYPE_CHECKING:
    from runstow.store.remotes.content import Copier
    from runstow.store.remotes.ends import End

_FILE = "remote.json"


def require_no_secret(url: str) -> None:
    is_unsafe = (
        "://" in url and not url.startswith("file://") and re.search(r"\?|://[^/]*:.*@", url)
    )
    if is_unsafe:
        raise InputError("a remote's URL takes no credentials: set AWS_ACCESS_KEY_ID and its like")


def configured(root: Root) -> str | None:
    if url := os.environ.get("RUNSTOW_REMOTE"):
        return url
    if not os.path.exists(path := root.at(_FILE)):
        return None
    try:
        with open(path, "rb") as file:
            return str(json.load(file)["url"])
    except (ValueError, KeyError, TypeError):
        raise DamageError(f"{path} is damaged; set it again with `runstow remote URL`") from None


def configure(root: Root, url: str | None) -> None:
    if url is None:
        for name in (_FILE, "cache/push"):
            disk.remove(root.open().at(name))
        return
    require_no_secret(url)
    with disk.replacing(root.create().at(_FILE), root.log_mode) as sink:
        sink.write(
            json.dumps({"url": url if "://" in url else os.path.abspath(url)}).encode() + b"\n"
        )


class Origin:
    """Made for one call: it connects on first use, and what it has listed stays as listed."""

    def __init__(self, root: Root, url: str) -> None:
        self._root, self._url = root, url
        self._opened: End | None = None

    @property
    def _end(self) -> "End":
        from runstow.store.remotes import ends

        self._opened = self._opened or ends.open_end(self._url, create=False)
        return self._opened

    def _copier(self) -> "Copier":
        from runstow.store.remotes.content import Copier, Transferred
        from runstow.store.remotes.ends import StoreEnd

        return Copier(self._end, StoreEnd(self._root), Transferred())

    def hashes(self, prefix: str) -> set[str]:
        return {digest for area in objects.AREAS for digest in self._end.hashes(area, prefix)}

    def fetch_ref(self, name: str) -> None:
        from runstow.store.remotes import transfer

        transfer.pull(self._root, self._end, name, refs_only=True, exact=True)

    def fetch(self, digest: str, members: bool) -> None:
        kind = objects.kind_of(self._root, digest)
        if kind == "file" or (kind and not members):
            return
        copier, is_tree = self._copier(), kind or self._end.has("trees", digest)
        if is_tree and not members:
            copier.copy_one("trees", digest)
        else:
            copier.copy([Node("", "tree" if is_tree else "file", digest)])
        if why := copier.failed.get(digest):
            raise (DamageError if "damaged" in why else NotFoundError)(why)

    def fetch_plain(self, digest: str) -> None:
        """By way of an empty store: a pack from the remote must not lean on damaged pieces here."""
        from runstow.store.batch import Batch

        with Batch(self._root) as batch:
            spare = Root(batch.temp()).create()
            Origin(spare, self._url).fetch(digest, members=True)
            batch.add_stream(objects.read_blob(spare, digest))
            batch.commit()
