"""Files that belong to no producer."""

import os

import numpy as np
import scenes
from aftermath import recover_unchanged
from helpers import artifacts, recover, write


def test_no_pickle_is_run(run, store):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(run / "sprung"),)

    write(run / "model.pt", scenes.torch_bytes({"step": 1, "trap": Trap()}))
    assert not recover_unchanged(run)
    fields = store.show("run/model.pt", check=True)["fields"]
    assert fields["step"] == 1 and fields["trap"].startswith("<mkdir ")
    assert not (run / "sprung").exists()


def test_a_rescan_does_not_bring_back_a_removed_ref(run, store):
    write(run / "w.safetensors", scenes.weights(0))
    recover(run)
    store.rm("run/w.safetensors")
    (run / "w.safetensors").touch()
    recover(run)
    assert artifacts(store) == []


def test_loose_files_are_stored_when_whole_and_closed(run, store):
    write(run / "a/good.npy", scenes.npy(np.arange(3)))
    write(run / "a/config.yaml", "lr: 1")
    write(run / ".git/x.npy", b"")
    write(run / "bad.safetensors", (1 << 40).to_bytes(8, "little") + b"{}")
    (run / "link.npy").symlink_to("a/good.npy")
    filling = np.lib.format.open_memmap(run / "mapped.npy", "w+", shape=(9,))
    assert [outcome.rule for outcome in recover_unchanged(run)] == ["damaged-file"]
    assert [entry.ref for entry in artifacts(store)] == ["run/a/config.yaml", "run/a/good.npy"]
    del filling
    assert "run/mapped.npy" in [outcome.ref for outcome in recover(run)]
