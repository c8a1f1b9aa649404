import io
import shutil

import numpy as np
import pytest
from helpers import contents, put, read, write
from safetensors.numpy import save
from stored_runs import artifact, snapshot

from runstow.store import ConflictError, ExpiredError, InputError, NotFoundError, Store
from runstow.store.writers import CensusWriter

OLD, NEW = (save({"w": np.full(3, value, "f4")}) for value in (1, 2))


@pytest.fixture
def entry(store, run):
    """Its ref has moved on, and its bytes have been stored again under another name."""
    store.put(write("run/old.safetensors", OLD), "r", meta={"step": 1})
    (first,) = store.ls()
    store.put(write("run/new.safetensors", NEW), "r", meta={"step": 2})
    store.put(OLD, "r", name="again.safetensors", meta={"step": 3})
    store.put(NEW, "r")
    return first


def test_every_reader_gets_that_very_entry(store, entry):
    assert store.hash(entry) == entry.hash
    assert store.resolve(entry).name == store.resolve(entry.spec).name == "old.safetensors"
    assert read(store, entry) == store.open(entry).read() == OLD
    assert store.get(entry, "copies/").name == "old.safetensors"
    assert store.tensor(entry, "w").tolist() == [1, 1, 1]
    assert store.show(entry) == store.show("r@{3}")
    assert store.diff(entry, store.ls()[0]) == store.diff("r@{3}", "r") != []
    assert [holder.spec for holder in store.which(entry)] == ["r@{1}", "r@{3}"]
    assert store.log(entry) == store.log("r")


def test_tag_inherits_its_name_and_meta_and_takes_one_as_name_and_expectation(store, entry):
    store.tag("best", entry)
    (best,) = store.log("best")
    assert (best.name, best.meta) == ("old.safetensors", {"step": 1})
    store.tag(best, "r", expect=best)
    with pytest.raises(ConflictError):
        store.tag(best, entry, expect=best)
    store.put(b"x", best)
    assert len(store.log("best")) == 3


def test_lineage_records_a_spec_that_lasts(store, entry, run):
    store.put(b"x", "one", made_from=entry)
    store.put(b"y", "two", made_from=[entry])
    with CensusWriter(run / "census", 0, ref="three", store=store, made_from=[entry]) as writer:
        writer.append([{}, {}], {"x": np.ones((2, 2), "f4")})
        writer.finish()
    for made in store.ls("one") + store.ls("t"):
        (origin,) = made.to_json()["from"]
        assert origin["hash"] == store.hash(origin["spec"]) == entry.hash
    assert len(store.ls("t")) == 2


@pytest.mark.filterwarnings("error")
def test_restore_of_a_snapshot_has_the_runs_inside_it(store, run):
    write(run / "inner/w", b"w")
    snapshot(run / "inner", "run/inner")
    snapshot(run, "run", scope="run", apart=["inner"])
    assert contents(store.restore(store.log("run")[0], "copy").path) == contents(run)


def test_rm_takes_only_the_head(store, entry):
    with pytest.raises(ConflictError, match="not the head"):
        store.rm(entry)
    put(store, b"x", "r/below")
    store.rm(store.ls()[0], recursive=True)
    assert not store.ls() and read(store, entry) == OLD
    with pytest.raises(NotFoundError, match="removal"):
        store.resolve(store.log("r")[0])


def test_an_entry_that_has_expired_since_it_was_read_says_so(store, entry):
    store.gc(keep_last=1, grace=0)
    with pytest.raises(ExpiredError):
        store.resolve(entry)
    assert len(store.which(entry)) == 2


def test_an_entry_without_a_ref(store):
    store.put(io.BytesIO(b"x"), name="x.txt")
    (pin,) = store.ls(unnamed=True)
    assert store.resolve(pin).name == "x.txt" and read(store, pin.spec) == b"x"
    assert store.log(pin) == [pin]
    assert store.restore(pin, "out/").path.read_bytes() == b"x"
    with pytest.raises(InputError, match="without a ref"):
        store.tag(pin, pin)
    store.rm(pin)
    assert not store.ls(unnamed=True)


def test_an_entry_of_another_store_never_means_this_ones_ref(store, entry, tmp_path):
    other = Store(tmp_path / "other")
    put(other, b"unrelated", "r")
    with pytest.raises(NotFoundError):
        other.resolve(entry)
    put(other, OLD)
    assert other.resolve(entry).name == "old.safetensors"


def test_restore_brings_a_file_back_to_where_it_was(store, entry, run):
    shutil.rmtree(run)
    store.restore(entry)
    assert contents(run) == {"old.safetensors": OLD}
    assert store.restore(entry, "elsewhere/").path.name == "old.safetensors"
    with pytest.raises(InputError, match="not both"):
        store.restore(entry, at="1h ago")


def test_restore_brings_back_one_checkpoint_or_the_run_of_a_snapshot(store, run):
    for step in (1, 2):
        write(run / f"checkpoint-{step}/w", str(step))
        artifact(run / f"checkpoint-{step}", "run/checkpoints", step=step)
        snapshot(run, "run")
    shutil.rmtree(run)
    store.restore(store.log("run/checkpoints")[0])
    assert contents(run) == {"checkpoint-2": None, "checkpoint-2/w": b"2"}
    restored = store.restore(store.log("run")[1], "then")
    assert contents(restored.path) == {"checkpoint-1": None, "checkpoint-1/w": b"1"}


def test_restore_with_a_selector_gives_what_cat_gives(store, run):
    for step, loss in enumerate((3, 1, 2)):
        write(run / "ckpt.pt", str(step))
        write(run / f"checkpoint-{step}/sub/w", str(step))
        if loss != 1:
            snapshot(run, "run")
        artifact(run / "ckpt.pt", "run/ckpt.pt", loss=loss)
        artifact(run / f"checkpoint-{step}", "run/checkpoints", loss=loss, step=step)
    assert store.restore("run/ckpt.pt@{min:loss}", force=True).path == run / "ckpt.pt"
    assert (run / "ckpt.pt").read_text() == "1"
    best = "run/checkpoints@{min:loss}"
    assert contents(store.restore(best, "model").path) == {"sub": None, "sub/w": b"1"}
    shutil.rmtree(run)
    store.restore(f"{best}//sub/w")
    assert (run / "checkpoint-1/sub/w").read_text() == "1"
    with pytest.raises(NotFoundError, match="has no 'su'"):
        store.restore(f"{best}//su")
