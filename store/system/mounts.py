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
    """The innermost mount around `path`; of several at one place, the last."""
    target = os.fsencode(os.path.realpath(path)).rstrip(b"/") + b"/"
    best = Mount("unknown", frozenset())
    best_length = 0
    with open("/proc/self/mounts", "rb") as table:
        for line in table:
            _device, escaped_point, kind, options, *_ = line.split(b" ")
            point = re.sub(rb"\\(?P<octal>[0-7]{3})", _byte_of, escaped_point).rstrip(b"/")
            if target.startswith(point + b"/") and len(point) >= best_length:
                best = Mount(os.fsdecode(kind), frozenset(os.fsdecode(options).split(",")))
                best_length = len(point)
    return best


def _byte_of(match: re.Match[bytes]) -> bytes:
    return bytes([int(match["octal"], 8)])
