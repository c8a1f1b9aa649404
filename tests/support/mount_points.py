"""A pretended disk at mnt/ in the current directory. Renaming stands in for mounting."""

import os
import shutil


def make_hub(tmp_path):
    """Mount an empty disk, and return the path for a remote on it."""
    (tmp_path / "mnt").mkdir()
    return str(tmp_path / "mnt/hub")


def unmount():
    """Leave an empty mount point. The disk's files wait at disk/."""
    os.rename("mnt", "disk")
    os.mkdir("mnt")


def mount():
    shutil.rmtree("mnt")
    os.rename("disk", "mnt")
