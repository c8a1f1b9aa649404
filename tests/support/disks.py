"""Loop-mounted filesystem images of the test's own, and power cuts on them."""

import os
import shutil
import subprocess
from contextlib import contextmanager

import pytest

_MAKE = {"ext4": (64, ["mkfs.ext4", "-qF", "-m0"]), "xfs": (320, ["mkfs.xfs", "-qf"])}


class Disk:
    def __init__(self, folder, kind):
        self.path, self._image = folder / "mounted", folder / "image"
        self._megabytes, self._make = _MAKE[kind]
        self.path.mkdir()

    def format(self):
        self.unmount()
        self._image.write_bytes(b"")
        os.truncate(self._image, self._megabytes << 20)
        subprocess.run([*self._make, self._image], check=True)
        self._mount()

    def _mount(self):
        subprocess.run(["mount", "-o", "loop", self._image, self.path], check=True)

    def unmount(self):
        if self.path.is_mount():
            subprocess.run(["umount", self.path], check=True)

    def settle(self):
        subprocess.run(["sync", "-f", self.path], check=True)

    def cut_power(self):
        """Go on with what had reached the disk. A copy of a mounted image lacks the page cache."""
        subprocess.run(["cp", "--sparse=always", self._image, f"{self._image}.cut"], check=True)
        self.unmount()
        os.rename(f"{self._image}.cut", self._image)
        self._mount()

    def fill(self):
        """Until not even a small file fits."""
        for number in range(100_000):
            try:
                with open(self.path / f"filler-{number}", "wb", buffering=0) as file:
                    free = shutil.disk_usage(self.path).free
                    os.posix_fallocate(file.fileno(), 0, max(1024, free // 2))
            except OSError:
                return


@contextmanager
def disk(folder, kind):
    if os.geteuid() != 0 or not shutil.which(_MAKE[kind][1][0]):
        pytest.skip(f"needs root and {_MAKE[kind][1][0]}")
    made = Disk(folder, kind)
    try:
        try:
            made.format()
        except subprocess.CalledProcessError:
            pytest.skip("needs the right to mount a loop device")
        yield made
    finally:
        made.unmount()
