import os
import pickle
import subprocess
import sys
import tomllib
from pathlib import Path

import fsspec
import pandas as pd
import pyarrow.dataset
import pyarrow.parquet
import pytest
from fsspec.tests import abstract
from helpers import IS_LONG, TESTS, contents, object_path, put, rot, write
from stored_runs import artifact, snapshot

from runstow.store import ConflictError, DamageError, NotFoundError, Store
from runstow.store.filesystem import RunstowFileSystem


@pytest.fixture
def fs(store):
    """As its entry point gives it."""
    project = tomllib.loads((TESTS.parent / "pyproject.toml").read_text())["project"]
    ((protocol, target),) = project["entry-points"]["fsspec.specs"].items()
    fsspec.register_implementation(protocol, target, clobber=True)
    store.init()
    return fsspec.filesystem("runstow")


class _Scenarios(abstract.AbstractFixtures):
    """fsspec builds its scenarios by writing. Here it writes to disk, and that is then stored."""

    @pytest.fixture
    def store(self, in_memory):
        return Store(in_memory / "store")

    @pytest.fixture
    def fs(self, store):
        return RunstowFileSystem(store)

    @pytest.fixture(params=["snapshot", "refs", *(["tree", "selector"] if IS_LONG else [])])
    def stored(self, request, store, local_fs, tmp_path):
        def stored(build):
            source = Path(build(local_fs, os.path.join, str(tmp_path / "built")))
            if request.param == "tree":
                store.put(source, "a/source")
            elif request.param == "refs":
                for file in filter(Path.is_file, source.rglob("*")):
                    store.put(file, f"a/{file.relative_to(source.parent)}")
            else:
                snapshot(source.parent, "a", store)
            return "a@{0}//source" if request.param == "selector" else "a/source"

        return stored

    @pytest.fixture
    def fs_bulk_operations_scenario_0(self, stored):
        return stored(self._bulk_operations_scenario_0)

    @pytest.fixture
    def fs_glob_edge_cases_files(self, stored):
        return stored(self._glob_edge_cases_files)

    @pytest.fixture
    def fs_dir_and_file_with_same_name_prefix(self, stored):
        return stored(self._dir_and_file_with_same_name_prefix)

    @pytest.fixture
    def fs_10_files_with_hashed_names(self, stored):
        return stored(self._10_files_with_hashed_names)


class TestGet(abstract.AbstractGetTests, _Scenarios):
    """fsspec's other suites all write."""

    test_get_directory_recursive = None  # So does this test.


def _table(*losses):
    return pd.DataFrame({"loss": losses})


@pytest.fixture
def sweep(fs):
    for number, name in enumerate("ab"):
        write(f"sweep/{name}/metrics.csv", f"loss\n{number}\n")
        _table(number).to_parquet(f"sweep/{name}/eval.parquet")
        snapshot(Path(f"sweep/{name}").absolute(), f"sweep/{name}", meta={"step": 1})


def test_pandas_and_pyarrow_read_files(fs, sweep):
    url = "runstow://sweep/b/eval.parquet"
    assert pd.read_parquet(url).equals(_table(1))
    assert pd.read_csv("runstow://sweep/b/metrics.csv").equals(_table(1))
    assert pyarrow.parquet.read_table(f"fsspec+{url}").to_pydict() == {"loss": [1]}
    assert pyarrow.parquet.read_table(Store().open("sweep/b/eval.parquet")).num_rows == 1
    dataset = pyarrow.dataset.dataset(fs.glob("sweep/*/eval.parquet"), filesystem=fs)
    assert dataset.to_table().to_pydict() == {"loss": [0, 1]}


@pytest.mark.parametrize("path", ["data/t", "data/t/", "data//t", "data@{0}/t", "data@{0}//t"])
def test_pandas_and_pyarrow_read_a_partitioned_directory(fs, store, path):
    table = pd.DataFrame({"loss": range(9000), "seed": [1, 2, 3] * 3000})
    table.to_parquet("data/t", partition_cols=["seed"])
    store.put("data", "data")
    store.pack(everything=True)
    assert pd.read_parquet(f"runstow://{path}").equals(pd.read_parquet("data/t"))
    dataset = pyarrow.dataset.dataset(path, filesystem=fs, partitioning="hive")
    assert dataset.count_rows(filter=pyarrow.dataset.field("seed") == 2) == 3000


def test_lightning_loads_a_checkpoint(fs, torch, run):
    lightning = pytest.importorskip("lightning")

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 2)

    saved = Model()
    state = {"state_dict": saved.state_dict(), "pytorch-lightning_version": lightning.__version__}
    torch.save(state, write(run / "checkpoints/step=1.ckpt", b""))
    artifact(run / "checkpoints/step=1.ckpt", "run/checkpoints", step=1)
    snapshot(run, "run")
    for path in ("run/checkpoints/step=1.ckpt", "run/checkpoints", "run/checkpoints@{step=1}"):
        loaded = Model.load_from_checkpoint(f"runstow://{path}")
        assert torch.equal(loaded.layer.weight, saved.layer.weight)


def test_selectors_hashes_and_double_slashes(fs, store, sweep):
    digest = store.hash("sweep/a")
    write("sweep/a/metrics.csv", "newer")
    snapshot(Path("sweep/a").absolute(), "sweep/a", meta={"step": 2})
    assert fs.cat("sweep/a/metrics.csv") == fs.cat("/sweep/a//metrics.csv") == b"newer"
    entry = store.log("sweep/a")[1]
    for top in ("sweep/a@{1}", "sweep/a@{step=1}", entry.spec, digest[:8], f"blake3:{digest}"):
        for slashes in ("/", "//"):
            assert fs.glob(f"runstow://{top}{slashes}*.csv") == [f"{top}{slashes}metrics.csv"]
            assert fs.cat(f"{top}{slashes}metrics.csv") == b"loss\n0\n"
    assert fs.cat_file("sweep/a/metrics.csv@{1}", -4, -1) == b"s\n0"
    assert fs.info("sweep/a/metrics.csv")["hash"] == store.hash("sweep/a/metrics.csv")


def test_a_run_is_listed_as_it_last_was(fs, store, run):
    for name in ("deleted.npy", "log.csv", "checkpoints/1.pt"):
        write(run / name, name)
    artifact(run / "deleted.npy", "run/deleted.npy")
    artifact(run / "log.csv", "run/log.csv")
    (run / "deleted.npy").unlink()
    write(run / "log.csv", "longer")
    write(run / "inner/x@{1}", "x")
    snapshot(run / "inner", "run/inner/.snapshot")
    snapshot(run, "run", scope="run", apart=["inner"])
    artifact(run / "checkpoints/1.pt", "run/checkpoints", step=1)
    artifact(write(run / "late.npy", "late"), "run/late.npy")
    store.put(write(run / "notes/mine", "mine"), "run/notes/mine")
    put(store, b"x", "run/removed/x")
    store.rm("run/removed/x")
    fs.get("run", "copy", recursive=True)
    assert contents("copy") == contents(run)
    assert fs.cat("run/deleted.npy") == b"deleted.npy"
    assert fs.ls("", detail=False) == ["run"]
    assert next(fs.walk("run")) == (
        "run",
        ["checkpoints", "inner", "notes"],
        ["late.npy", "log.csv"],
    )


def test_symlinks_are_followed_or_named(fs, store, run):
    write(run / "a/x", b"x")
    write(run / "b/y", b"y")
    links = {"b/x": "../a/x", "latest": "a", "a/up": "..", "out": "../elsewhere", "gone": "no"}
    for path, target in links.items():
        (run / path).symlink_to(target)
    snapshot(run, "run")
    with pytest.warns(UserWarning, match="left out of a listing") as caught:
        assert fs.find("run") == ["run/a/x", "run/b/x", "run/b/y", "run/latest/x"]
    assert len(caught) == 4
    with pytest.raises(FileNotFoundError, match="out is a symlink to"):
        fs.open("run/out")


@pytest.mark.parametrize(
    "path",
    [
        "no",
        "sweep/no",
        "sweep/a/no",
        "sweep/a//no",
        "sweep/a@{9}",
        "sweep/a/metrics.csv/x",
        "a/../b",
    ],
)
def test_what_is_missing_is_not_found(fs, sweep, path):
    assert not (fs.exists(path) or fs.isdir(path) or fs.isfile(path))
    for call in (fs.open, fs.ls, fs.info):
        with pytest.raises(FileNotFoundError):
            call(path)


def test_damage_is_not_taken_for_absence(fs, store, sweep):
    with pytest.raises(IsADirectoryError):
        fs.open("sweep")
    rot(object_path(store, store.hash("sweep/a/eval.parquet")))
    with pytest.raises(DamageError):
        pd.read_parquet("runstow://sweep/a/eval.parquet")
    object_path(store, store.hash("sweep/b"), "trees").unlink()
    with pytest.raises(NotFoundError):
        fs.find("sweep")


def test_a_fork_is_named_and_hides_nothing_else(fs, store, tmp_path):
    put(store, b"1", "fork")
    put(store, b"x", "sound")
    put(other := Store(tmp_path / "other"), b"2", "fork")
    store.pull(str(other.path))
    with pytest.warns(UserWarning, match="several nodes"):
        assert fs.ls("", detail=False) == ["sound"]
    with pytest.raises(ConflictError):
        fs.open("fork")


def test_every_write_is_refused(fs, store, sweep):
    path = "sweep/a/metrics.csv"
    writes = [
        lambda: _table(1).to_parquet("runstow://new.parquet"),
        lambda: _table(1).to_csv("runstow://new.csv"),
        lambda: fs.pipe(path, b"x"),
        lambda: fs.put(path, "new"),
        lambda: fs.mv(path, "new"),
        lambda: fs.copy(path, "new"),
        *(lambda mode=mode: fs.open(path, mode) for mode in ("w", "ab", "xb", "r+b")),
        *(lambda call=call: call(path) for call in (fs.rm, fs.touch, fs.mkdir, fs.mkdirs)),
    ]
    for attempt in writes:
        with pytest.raises(PermissionError, match="read-only"):
            attempt()


def test_an_empty_store_reads_from_its_remote(fs, store, sweep, tmp_path):
    store.put("sweep/a", "data/tree")

    def on_a_new_node(name):
        return {"store": tmp_path / name, "remote": str(store.path)}

    for name, path in [("one", "sweep/a"), ("two", "data/tree")]:
        url = f"runstow://{path}/eval.parquet"
        assert pd.read_parquet(url, storage_options=on_a_new_node(name)).equals(_table(0))
    assert len(RunstowFileSystem(**on_a_new_node("three")).glob("sweep/*/*.csv")) == 2


def test_a_pickle_keeps_its_store(fs, sweep, monkeypatch):
    pickled = pickle.dumps(fs)
    monkeypatch.setenv("RUNSTOW_STORE", "another")
    assert pickle.loads(pickled).isfile("sweep/a/metrics.csv")
    assert not fsspec.filesystem("runstow").exists("sweep")


def test_runstow_does_not_need_fsspec():
    program = "import sys; sys.modules['fsspec'] = None; import runstow.cli.main, runstow.store;"
    program += "store = runstow.store.Store(); assert store.open(store.put(b'x')).read() == b'x'"
    subprocess.run([sys.executable, "-c", program], check=True)
