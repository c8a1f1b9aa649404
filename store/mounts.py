"""What kind of filesystem a path is on."""

import os
import re
from typing import NamedTuple

_NETWORK = re.compile(
    r"nfs\d?|cifs|smb\d?|lustre|gpfs|beegfs|ceph|glusterfs|wekafs|panfs|afs|9p|virtiofs|ocfs2|gfs2"
    r"|fuse(\.(?!fuse-overlayfs).*)?"
)


class Mount(NamedTuple):
    type: str
    options: frozenset[str]

    @property
    def is_network(self) -> bool:
        return bool(_NETWORK.fullmatch(self.type))


def mount_of(path: str) -> Mount:
    target = os.fsencode(os.path.realpath(path)).rstrip(b"/") + b"/"
    best, longest = Mount("unknown", frozenset()), -1
    with open("/proc/self/mounts", "rb") as table:
        for line in table:
            _, point, kind, options = line.split(b" ")[:4]
            point = re.sub(rb"\\([0-7]{3})", lambda m: bytes([int(m[1], 8)]), point).rstrip(b"/")
            if target.startswith(point + b"/") and len(point) >= longest:
                best = Mount(os.fsdecode(kind), frozenset(os.fsdecode(options).split(",")))
                longest = len(point)
    return best
