"""What kind of filesystem a path is on."""

import os
import re
from typing import NamedTuple

# Any other type counts as shared between hosts. To mistake a local one costs a repair that waits;
# to mistake a shared one lets a repair cut a file that a job on another host is writing.
_LOCAL_TYPES = frozenset(
    {
        *("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "bcachefs", "f2fs", "jfs", "reiserfs"),
        *("nilfs2", "ubifs", "jffs2", "ecryptfs"),
        *("vfat", "msdos", "exfat", "ntfs", "ntfs3", "fuseblk", "hfs", "hfsplus", "wslfs"),
        *("tmpfs", "ramfs", "rootfs", "devtmpfs", "hugetlbfs"),
        *("overlay", "overlayfs", "aufs", "fuse.fuse-overlayfs"),
        *("squashfs", "erofs", "cramfs", "iso9660", "udf"),
    }
)


class Mount(NamedTuple):
    """A mounted filesystem, as /proc/self/mounts lists it."""

    type: str
    options: frozenset[str]

    @property
    def is_network(self) -> bool:
        """Whether another host may be writing here: true unless the type is known to be local."""
        return self.type not in _LOCAL_TYPES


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
