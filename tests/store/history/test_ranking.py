"""`@{best}`, `@{min:KEY}` and `@{max:KEY}`."""

import math
import shutil
from unittest import mock

import pytest
from helpers import age, put, read, recover, repository, write
from scenes import torch_bytes, weights
from scored_runs import callback, evaluated_checkpoint, lightning_checkpoint

from runstow.store import ExpiredError, InputError, NotFoundError, Store
from runstow.watcher.recovery.storing import Storer

pytestmark = pytest.mark.filterwarnings("error")
LOSSES = {10: 0.9, 20: 0.4, 30: 0.6, 40: 0.7}


def _put_scores(store, *scores):
    for step, score in enumerate(scores):
        put(store, b"%d" % step, "r", meta={"step": step, "loss": score})


def _expire(store, name, *steps):
    ref = repository(store).open().ref(name)
    ref.expire_unless_kept([move for move in ref.moves() if move.meta["step"] in steps])


def _train(run, store, *, watched=True):
    for step in LOSSES:
        evaluated_checkpoint(run, step, LOSSES, best=min(step, 20))
        write(run / "train.log", f"at {step}\n")
        if watched:
            recover(run, store)
    recover(run, store)


def _other_node(store, tmp_path):
    store.push(str(tmp_path / "remote"))
    return Store(tmp_path / "other", remote=str(tmp_path / "remote"))


def test_only_numbers_compete(store):
    _put_scores(store, math.nan, 3, "0.1", True, 1.5, None, [0], 10**400, math.nan)
    assert (read(store, "r@{min:loss}"), read(store, "r@{max:loss}")) == (b"4", b"7")
    with pytest.raises(NotFoundError, match="no number for 'los'; recorded: step, loss"):
        store.hash("r@{min:los}")


def test_entries_before_an_rm_are_out(store):
    _put_scores(store, 0.1)
    store.rm("r")
    with pytest.raises(NotFoundError):
        store.hash("r@{min:loss}")
    put(store, b"again", "r", meta={"loss": 5})
    assert read(store, "r@{min:loss}") == b"again"


def test_a_tie_goes_to_the_first_and_to_a_later_one_only_with_a_warning(store):
    _put_scores(store, 2, 1, 1, 1)
    assert read(store, "r@{min:loss}") == b"1"
    _expire(store, "r", 1)
    with pytest.warns(UserWarning, match="step 1 reached loss=1 first.* step 2 ties"):
        assert read(store, "r@{min:loss}") == b"2"


def test_an_expired_best_is_fetched_or_an_error_and_never_a_worse_one(store, tmp_path):
    _put_scores(store, 1, 2, 3)
    store.push(str(tmp_path / "remote"))
    _expire(store, "r", 0)
    store.gc(grace=0)
    second = store.hash("r@{step=1}")[:12]
    with pytest.raises(ExpiredError, match=f"step 0, with loss=1.* left is .*loss=2, as {second}"):
        store.hash("r@{min:loss}")
    assert read(Store(store.path, remote=str(tmp_path / "remote")), "r@{min:loss}") == b"0"


def test_a_key_with_min_in_it_is_still_a_key(store):
    put(store, b"a", "r", meta={"min:lr": 1})
    assert read(store, "r@{min:lr=1}") == b"a"


@pytest.mark.parametrize("selector", ["best", "min:eval_loss"])
def test_a_series_gives_the_checkpoint_and_a_run_its_snapshot(run, store, selector):
    _train(run, store)
    assert read(store, f"run/checkpoints@{{{selector}}}//model.safetensors") == weights(20)
    assert read(store, f"run@{{{selector}}}//train.log") == b"at 20\n"
    assert read(store, f"run/checkpoint-20/model.safetensors@{{{selector}}}") == weights(20)


@pytest.mark.parametrize("selector", ["best", "min:eval_loss"])
@pytest.mark.parametrize("watched", [True, False])
def test_a_best_without_its_own_snapshot_comes_in_a_later_one(run, store, selector, watched):
    _train(run, store, watched=watched)
    _expire(store, "run", 10, 20)
    with pytest.warns(UserWarning, match="a later one, which has it at //checkpoint-20"):
        assert read(store, f"run@{{{selector}}}//checkpoint-20/model.safetensors") == weights(20)


def test_a_run_does_not_give_a_worse_snapshot_when_none_has_the_best(run, store):
    _train(run, store)
    shutil.rmtree(run / "checkpoint-20")
    recover(run)
    ref = repository(store).open().ref("run")
    ref.expire_unless_kept(list(ref.moves())[1:])
    with pytest.raises(NotFoundError, match=r"checkpoint-20.* it is in run/checkpoints"):
        store.hash("run@{min:eval_loss}")


def test_another_node_finds_the_best_through_the_remote(run, store, tmp_path):
    _train(run, store)
    other = _other_node(store, tmp_path)
    assert read(other, "run@{best}//train.log") == b"at 20\n"


def test_a_new_experiment_that_names_no_best_has_none(run, store):
    _train(run, store)
    shutil.rmtree(run)
    evaluated_checkpoint(run, 5, {5: 2.0})
    recover(run)
    for name in ("run", "run/checkpoints"):
        with pytest.raises(NotFoundError, match=r"choose with @\{min:KEY\}.*eval_loss"):
            store.hash(f"{name}@{{best}}")


def test_lightning_s_best_is_found_though_last_ckpt_is_its_older_copy(run, store):
    state = callback("loss", {"epoch=0.ckpt": 0.5})
    age(lightning_checkpoint(run / "checkpoints/last.ckpt", 10, state), 5)
    lightning_checkpoint(run / "checkpoints/epoch=0.ckpt", 10, state)
    recover(run)
    assert store.resolve("run/checkpoints@{best}").name == "epoch=0.ckpt"


def test_lightning_without_a_monitor_names_no_best(run, store):
    lightning_checkpoint(run / "checkpoints/epoch=0.ckpt", 10, callback(None, {"epoch=0.ckpt": 0}))
    recover(run)
    with pytest.raises(NotFoundError, match="named as the best"):
        store.hash("run/checkpoints@{best}")


def test_a_file_named_best_is_the_best_unless_there_are_two(run, store):
    for step in (1, 2):
        write(run / f"best_val_step_{step}.pt", torch_bytes({"epoch": step}))
    write(run / "best_params.json", "{}")
    evaluated_checkpoint(run, 3, {})
    recover(run)
    assert store.resolve("run/checkpoints@{best}").name == "best_val_step_2.pt"
    write(run / "best_acc.pt", torch_bytes({}))
    recover(run)
    with pytest.raises(InputError, match="more than one best"):
        store.hash("run@{best}")


def test_a_symlink_named_best_points_to_it(run, store):
    for step in (1, 2):
        evaluated_checkpoint(run, step, {})
    (run / "best").symlink_to("checkpoint-1")
    recover(run)
    assert store.resolve("run/checkpoints@{best}").name == "checkpoint-1"
    with pytest.warns(UserWarning, match="which has it at //checkpoint-1"):
        assert read(store, "run@{best}//best/model.safetensors") == weights(1)


def _snapshot_only(run, store):
    """The job rotates a checkpoint after its snapshot was taken, and before it gets an entry."""
    with mock.patch.object(Storer, "store_all", return_value=[]):
        recover(run, store)


def test_a_checkpoint_that_only_a_snapshot_has_competes_in_its_series(run, store):
    evaluated_checkpoint(run, 20, LOSSES)
    _snapshot_only(run, store)
    shutil.rmtree(run / "checkpoint-20")
    evaluated_checkpoint(run, 30, LOSSES)
    recover(run)
    assert [entry.name for entry in store.log("run/checkpoints")] == ["checkpoint-30"]
    assert read(store, "run/checkpoints@{min:eval_loss}//model.safetensors") == weights(20)
    store.tag("prod", "run/checkpoints@{min:eval_loss}")
    assert store.log("prod")[0].meta == {"step": 20, "eval_loss": 0.4}
    (listed,) = store.ls("run/checkpoints", sort="eval_loss", best=True)
    assert (listed.ref, listed.hash) == ("run/checkpoints", store.hash("prod"))
    assert read(store, f"{listed.spec}//model.safetensors") == weights(20)
    assert store.ls("r?n", sort="eval_loss", best=True)[0].hash == listed.hash


def test_a_best_so_far_goes_to_the_version_of_the_file_that_earned_it(run, store):
    versions = [torch_bytes({"iter_num": step, "best_val_loss": 1.0}) for step in (1, 2, 3)]
    write(run / "ckpt.pt", versions[0])
    _snapshot_only(run, store)
    for version in versions[1:]:
        write(run / "ckpt.pt", version)
        recover(run)
    assert read(store, "run/ckpt.pt@{min:best_val_loss}") == versions[0]
    assert read(store, "run@{min:best_val_loss}//ckpt.pt") == versions[0]


def test_a_named_best_that_has_no_entry_yet_comes_from_the_snapshot(run, store):
    evaluated_checkpoint(run, 30, LOSSES, best=20)
    recover(run)
    with pytest.raises(NotFoundError, match="run/checkpoint-20, which was not stored"):
        store.hash("run/checkpoints@{best}")
    age(evaluated_checkpoint(run, 20, LOSSES, best=20))  # It has missed its place in the series.
    recover(run)
    assert len(store.log("run/checkpoints")) == 1
    assert read(store, "run/checkpoints@{best}//model.safetensors") == weights(20)


@pytest.mark.parametrize("then", ["/then/run", "/then/renamed"])
def test_a_script_s_own_lightning_save_names_the_callback_s_best(run, store, then):
    state = callback("loss", {"epoch=0.ckpt": 0.5}, f"{then}/checkpoints")
    age(lightning_checkpoint(run / "checkpoints/epoch=0.ckpt", 10, state))
    recover(run)
    lightning_checkpoint(run / "final.ckpt", 20, state)
    recover(run)
    assert store.log("run/checkpoints")[0].name == "final.ckpt"
    assert store.resolve("run/checkpoints@{best}").name == "epoch=0.ckpt"


def test_a_slash_in_a_lightning_file_s_name_changes_neither_its_score_nor_the_best(run, store):
    scores = {}
    for epoch, loss in enumerate([0.25, 0.5]):
        name = f"epoch={epoch}-val/loss={loss}.ckpt"
        scores[name] = loss
        lightning_checkpoint(run / "checkpoints" / name, epoch + 1, callback("val/loss", scores))
    lightning_checkpoint(run / "checkpoints/last.ckpt", 2, callback("val/loss", scores))
    recover(run)
    for selector in ("best", "min:val/loss"):
        assert store.resolve(f"run/checkpoints@{{{selector}}}").name == "loss=0.25.ckpt"
    with pytest.warns(UserWarning, match="has it at //checkpoints/epoch=0-val/loss=0.25.ckpt"):
        store.hash("run@{best}")


def _expire_and_collect(store, name, *steps):
    _expire(store, name, *steps)
    store.gc(grace=0)


def test_a_checkpoint_without_a_ref_outlasts_its_snapshot_in_later_ones(run, store):
    best = torch_bytes({"epoch": 1, "loss": 0.25})
    age(write(run / "model_best.pth.tar", best))
    recover(run)
    write(run / "checkpoint.pth.tar", torch_bytes({"epoch": 2, "loss": 0.5}))
    recover(run)
    _expire_and_collect(store, "run", 1)
    with pytest.warns(UserWarning, match="a later one, which has it at //model_best.pth.tar"):
        assert read(store, "run@{min:loss}//model_best.pth.tar") == best
    (listed,) = store.ls("run", sort="loss", best=True)
    assert (listed.expired, read(store, listed.hash)) == (False, best)

    write(run / "model_best.pth.tar", torch_bytes({"epoch": 3, "loss": 0.75}))
    recover(run)
    _expire_and_collect(store, "run", 2)
    with pytest.raises(ExpiredError, match=r"step 1, with loss=0.25"):
        store.hash("run@{min:loss}")
    (gone,) = store.ls("run", sort="loss", best=True)
    assert (gone.expired, gone.hash) == (True, listed.hash)


def test_a_folder_that_only_later_snapshots_have_wins_in_its_series(run, store):
    age(evaluated_checkpoint(run, 20, LOSSES))
    _snapshot_only(run, store)
    evaluated_checkpoint(run, 30, LOSSES)
    _snapshot_only(run, store)
    shutil.rmtree(run / "checkpoint-20")
    recover(run)
    _expire_and_collect(store, "run", 20)
    assert read(store, "run/checkpoints@{min:eval_loss}//model.safetensors") == weights(20)


@pytest.mark.parametrize("numbers", [{}, {"best_acc": 0.9}])
def test_a_best_without_a_step_gives_the_run_as_it_was_then(run, store, numbers):
    first = torch_bytes({"epoch": 1} | numbers)
    age(write(run / "last.pt", first), 20)
    age(write(run / "best.pt", torch_bytes(numbers)), 10)
    recover(run)
    write(run / "last.pt", torch_bytes({"epoch": 2} | numbers))
    recover(run)
    assert read(store, "run@{best}//last.pt") == first
    ref = repository(store).open().ref("run")
    ref.expire_unless_kept(list(ref.moves())[1:])
    with pytest.warns(UserWarning, match="a later one, which has it at //best.pt"):
        store.hash("run@{best}")


def test_a_listing_gives_the_save_of_the_best_step_that_is_still_kept(run, store):
    write(run / "last.pt", torch_bytes({"epoch": 1, "loss": 0.25, "optimizer": {}}))
    recover(run)
    write(run / "best.pt", torch_bytes({"epoch": 1, "loss": 0.25}))
    write(run / "last.pt", torch_bytes({"epoch": 2, "loss": 0.5}))
    recover(run)
    for name in ("run", "run/last.pt"):
        ref = repository(store).open().ref(name)
        ref.expire_unless_kept(list(ref.moves())[1:])
    (listed,) = store.ls("r?n", sort="loss", best=True)
    assert (listed.ref, listed.expired) == ("run/best.pt", False)


@pytest.mark.parametrize("selector", ["best", "min:eval_loss"])
def test_a_best_whose_entry_has_expired_lasts_while_a_snapshot_has_it(run, store, selector):
    _train(run, store, watched=False)
    store.gc("run", keep_last=1, grace=0)
    assert read(store, f"run/checkpoints@{{{selector}}}//model.safetensors") == weights(20)
    (listed,) = store.ls("run/checkpoints", sort="eval_loss", best=True)
    assert (listed.name, listed.expired) == ("checkpoint-20", False)
    assert store.hash(listed) == store.hash(listed.spec) == listed.hash


def test_a_checkpoint_competes_with_the_snapshots_that_have_the_same_tag(run, store):
    _train(run, store, watched=False)
    store.tag("prod", "run/checkpoints@{best}")
    store.tag("prod", "run")
    assert read(store, "prod@{min:eval_loss}//model.safetensors") == weights(20)


def test_another_node_ranks_what_only_a_snapshot_has(run, store, tmp_path):
    evaluated_checkpoint(run, 20, LOSSES)
    _snapshot_only(run, store)
    shutil.rmtree(run / "checkpoint-20")
    evaluated_checkpoint(run, 30, LOSSES)
    recover(run)
    other = _other_node(store, tmp_path)
    assert read(other, "run/checkpoints@{min:eval_loss}//model.safetensors") == weights(20)


@pytest.mark.parametrize("selector", ["best", "min:eval_loss"])
def test_another_node_passes_over_what_expired_before_the_push(run, store, tmp_path, selector):
    _train(run, store)
    store.gc("run", keep_last=1, grace=0)
    other = _other_node(store, tmp_path)
    with pytest.warns(UserWarning, match="a later one, which has it at //checkpoint-20"):
        assert read(other, f"run@{{{selector}}}//train.log") == b"at 40\n"
    assert read(other, f"run/checkpoints@{{{selector}}}//model.safetensors") == weights(20)


@pytest.mark.parametrize("is_copy", [True, False])
def test_a_tie_goes_to_the_first_saved_in_whatever_order_they_were_stored(run, store, is_copy):
    """A copy has lost its mtimes, and the other run's files state no step."""
    for epoch in (2, 10, 11):
        numbers = {"best_acc": 0.9, "epoch": epoch if is_copy else None}
        path = write(run / f"epoch_{epoch}.pt", torch_bytes(numbers))
        age(path, epoch if is_copy else 20 - epoch)
    recover(run)
    (listed,) = store.ls("r?n", sort="best_acc", reverse=True, best=True)
    assert listed.name == "epoch_2.pt"


def test_another_node_ranks_the_checkpoints_that_have_refs_of_their_own(run, store, tmp_path):
    for number, loss in enumerate([0.9, 0.1, 0.5]):
        age(write(run / f"model_{'abc'[number]}.pt", torch_bytes({"loss": loss})), 900 - number)
    recover(run)
    other = _other_node(store, tmp_path)
    [best] = store.ls("r?n", sort="loss", best=True)
    with pytest.warns(UserWarning, match=f"has it at //{best.name}"):
        other.hash("run@{min:loss}")
    assert best.name == "model_b.pt"
