"""Which remote a store has: $RUNSTOW_REMOTE, or else what remote.json records.

Every `resolve` asks this, so it imports little. The setting is changed through `choosing`.
"""

import json
import os
from typing import NamedTuple

from runstow.store.core.root import Root
from runstow.store.errors import DamageError
from runstow.store.system import disk, variables
from runstow.store.system.versions import FileVersion

_FILE = "remote.json"


class Setting(NamedTuple):
    """The remote that a store records."""

    url: str
    # Where an agent's `remote` key recorded it: that agent's configuration file, or "" if unknown.
    agent_config: str | None = None


def configured(root: Root) -> str | None:
    """The URL of the remote that is in force."""
    url = from_environment()
    if url:
        return url
    setting = recorded(root)
    return setting.url if setting else None


def from_environment() -> str | None:
    url = os.environ.get("RUNSTOW_REMOTE")
    return variables.expand_remote(url) if url else None


def recorded(root: Root) -> Setting | None:
    """What remote.json says, or None if there is no such file."""
    path = root.at(_FILE)
    try:
        with open(path, "rb") as file:
            fields = json.load(file)
        return Setting(str(fields["url"]), fields.get("agent_config"))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, KeyError, TypeError):
        raise DamageError(f"{path} is damaged; set it again with `runstow remote URL`") from None


def recorded_if_sound(root: Root) -> Setting | None:
    """Like `recorded`, but a damaged file counts as none."""
    try:
        return recorded(root)
    except DamageError:
        return None


def recorded_version(root: Root) -> FileVersion | None:
    """A value that changes whenever a remote is recorded, even the same one again."""
    status = disk.lstat(root.at(_FILE))
    return FileVersion.of(status) if status else None


def write(root: Root, setting: Setting) -> None:
    """Replace remote.json durably. A path is recorded as an absolute one."""
    url = variables.expand_remote(setting.url)
    if "://" not in url:
        url = os.path.abspath(url)
    fields = {"url": url}
    if setting.agent_config is not None:
        fields["agent_config"] = setting.agent_config
    with disk.replacing(root.at(_FILE), root.log_mode) as sink:
        sink.write(json.dumps(fields).encode() + b"\n")


def remove(root: Root) -> None:
    """Remove remote.json durably."""
    disk.remove(root.at(_FILE))
    disk.sync_path(root.path)
