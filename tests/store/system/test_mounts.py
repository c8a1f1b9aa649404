import pytest

from runstow.store.system import holds, mounts


@pytest.mark.parametrize(
    "kind", ["nfs4", "lustre", "fuse.sshfs", "fuse", "dvs", "orangefs", "vboxsf", "unknown"]
)
def test_a_filesystem_is_shared_unless_it_is_known_to_be_local(run, monkeypatch, kind):
    monkeypatch.setattr(mounts, "mount_of", lambda _: mounts.Mount(kind, frozenset()))
    with holds.gate(str(run)):
        assert (run / holds.GATE_FILE).exists()


@pytest.mark.parametrize(
    "kind", ["ext4", "xfs", "btrfs", "zfs", "tmpfs", "overlay", "fuse.fuse-overlayfs", "fuseblk"]
)
def test_a_local_filesystem_gets_no_lock_files(run, monkeypatch, kind):
    monkeypatch.setattr(mounts, "mount_of", lambda _: mounts.Mount(kind, frozenset()))
    with holds.gate(str(run)):
        assert not list(run.iterdir())
