"""Whose runs a directory holds. An agent can repair only its own user's."""

import os
from contextlib import suppress

# Root often owns the folders above the runs, as in /data/runs/TEAM/USER.
_LEVELS = 3
_ROOT = 0

# The topmost folders of each owner, by user id.
Owned = dict[int, list[str]]


def owners_in(folders: list[str]) -> Owned:
    """Root's empty folders count for nobody."""
    owned: Owned = {}
    for folder in folders:
        found = _below(folder, _LEVELS)
        owner = os.stat(folder).st_uid
        if not found and owner != _ROOT:
            found = [(owner, folder)]
        for uid, path in found:
            owned.setdefault(uid, []).append(path)
    return owned


def _below(folder: str, levels: int) -> list[tuple[int, str]]:
    """A folder in which all is one user's stands for all that it holds."""
    found = []
    file_owners = set()
    for entry in _entries(folder):
        with suppress(OSError):
            uid = entry.stat(follow_symlinks=False).st_uid
            if entry.is_file(follow_symlinks=False):
                file_owners.add(uid)
            elif not entry.is_dir(follow_symlinks=False):
                continue
            elif uid != _ROOT or levels == 1:
                found.append((uid, entry.path))
            else:
                found += _below(entry.path, levels - 1)
    # A file beside the runs, such as a README, says nothing about them.
    if levels == _LEVELS or len(file_owners) > 1:
        file_owners.discard(_ROOT)
    owners = {uid for uid, _ in found} or file_owners
    if len(owners) == 1 or not found:
        return [(uid, folder) for uid in sorted(owners)]
    return found


def _entries(folder: str) -> list[os.DirEntry[str]]:
    with suppress(OSError), os.scandir(folder) as entries:
        kept = [each for each in entries if each.name[0] != "." and each.name != "lost+found"]
        return sorted(kept, key=lambda entry: entry.name)
    return []
