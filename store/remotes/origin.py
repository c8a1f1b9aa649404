"""A store's configured remote, from which it fetches what it lacks."""

import json
import os
import re
import warnings
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from runstow.store.core import objects, opening
from runstow.store.core.caches import Cache
from runstow.store.core.root import Root
from runstow.store.core.trees import Node
from runstow.store.errors import DamageError, InputError, NotFoundError
from runstow.store.system import disk
from runstow.store.system.versions import FileVersion

if TYPE_CHECKING:
    from runstow.store.remotes.content import Copier
    from runstow.store.remotes.endpoints import Endpoint

_FILE = "remote.json"
_AGENTS_FILE = "the agent's configuration"


def require_no_secret(url: str) -> None:
    is_unsafe = (
        "://" in url and not url.startswith("file://") and re.search(r"\?|://[^/]*:.*@", url)
    )
    if is_unsafe:
        raise InputError("a remote's URL takes no credentials: set AWS_ACCESS_KEY_ID and its like")


class Setting(NamedTuple):
    """The remote that a store records."""

    url: str
    # Where an agent's `remote` key recorded it: that agent's configuration file, or "" if unknown.
    agent_config: str | None = None


def recorded(root: Root) -> Setting | None:
    path = root.at(_FILE)
    try:
        with open(path, "rb") as file:
            fields = json.load(file)
        return Setting(str(fields["url"]), fields.get("agent_config"))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, KeyError, TypeError):
        raise DamageError(f"{path} is damaged; set it again with `runstow remote URL`") from None


def recorded_version(root: Root) -> FileVersion | None:
    """A value that changes whenever a remote is recorded, even the same one again."""
    status = disk.lstat(root.at(_FILE))
    return FileVersion.of(status) if status else None


def configured(root: Root) -> str | None:
    if url := os.environ.get("RUNSTOW_REMOTE"):
        return url
    setting = recorded(root)
    return setting.url if setting else None


def configure(root: Root, url: str | None, agent_config: str = "") -> None:
    """Record an agent's `remote` key. Without one, take back what that same agent recorded.

    Unlike `choose`, this never accepts another store: an agent may start before a disk is mounted.
    """
    old = _recorded_if_sound(root)
    if url is not None:
        record(root, Setting(url, agent_config))
    elif old and old.agent_config == agent_config:
        record(root, None)


def choose(root: Root, url: str | None) -> None:
    """Record a person's choice of remote, or of none, and accept whatever store is there now."""
    from runstow.store.remotes import places

    old = _recorded_if_sound(root)
    if url is None:
        record(opening.open_store(root), None)
    else:
        require_no_secret(url)
        is_replaced = places.accept(opening.create(root), url)
        record(root, Setting(url))
        if is_replaced:
            disk.remove(root.at("cache/push"))
            warnings.warn(
                f"the store that was at {url} is forgotten; the next push starts anew there,"
                " and what has expired here is only in the old one",
                stacklevel=2,
            )
    if old and old.agent_config is not None and not places.is_same(old.url, url):
        warnings.warn(
            f"{old.agent_config or _AGENTS_FILE} sets remote to {old.url}; the agent follows this"
            " change only until its next start or reload, so change that key as well",
            stacklevel=2,
        )
    overriding = os.environ.get("RUNSTOW_REMOTE")
    if overriding and not places.is_same(overriding, url):
        warnings.warn(
            "$RUNSTOW_REMOTE is set, and goes before what is recorded; unset it", stacklevel=2
        )


def record(root: Root, setting: Setting | None) -> None:
    """Write or remove remote.json, and drop the state of pushes to the remote that it replaces."""
    from runstow.store.remotes import places

    url = setting.url if setting else None
    require_no_secret(url or "")
    places.carry_over(opening.create(root))
    if setting is None:
        disk.remove(root.at(_FILE))
        disk.sync_path(root.path)
    else:
        fields = {"url": setting.url}
        if "://" not in setting.url:
            fields["url"] = os.path.abspath(os.path.expanduser(setting.url))
        if setting.agent_config is not None:
            fields["agent_config"] = setting.agent_config
        with disk.replacing(root.at(_FILE), root.log_mode) as sink:
            sink.write(json.dumps(fields).encode() + b"\n")
    last_push = Cache[Any](root, "push").read() or {}
    if not places.is_same(last_push.get("url"), url):
        disk.remove(root.at("cache/push"))


def _recorded_if_sound(root: Root) -> Setting | None:
    with suppress(DamageError):
        return recorded(root)
    return None


class Origin:
    """Made for one call: it connects on first use, and what it has listed stays as listed."""

    def __init__(self, root: Root, url: str) -> None:
        self._root, self._url = root, url
        self._opened: Endpoint | None = None

    @property
    def _end(self) -> "Endpoint":
        from runstow.store.remotes import endpoints

        self._opened = self._opened or endpoints.open_source(self._root, self._url, unattended=True)
        return self._opened

    def _copier(self) -> "Copier":
        from runstow.store.remotes.content import Copier
        from runstow.store.remotes.endpoints import StoreEndpoint
        from runstow.store.remotes.results import Transferred

        return Copier(self._end, StoreEndpoint(self._root), Transferred())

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
        from runstow.store.core.batch import Batch

        with Batch(self._root) as batch:
            spare = opening.create(Root(batch.temp()))
            through_spare = Origin(spare, self._url)
            through_spare._opened = self._end  # the spare doesn't know which store to expect
            through_spare.fetch(digest, members=True)
            batch.add_stream(objects.read_blob(spare, digest))
            batch.commit()
