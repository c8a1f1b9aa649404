"""What `status` prints of the runs."""

import pytest
import scenes
from helpers import age, recover, repository, write
from job_records import record

from runstow.cli.status_runs import RunPrinter
from runstow.watcher.agent.dismissing import dismiss
from runstow.watcher.agent.status import status


@pytest.fixture
def shown(capsys):
    def show(everything=False):
        state = status(repository())
        printer = RunPrinter(repository().clock.now(), everything=everything)
        printer.print(state["runs"], state["problems"])
        return capsys.readouterr().out

    return show


def test_a_death_is_told_with_its_command_as_one_line_of_text(run, shown):
    scenes.trainer_checkpoint(run, 5)
    write(run / "metrics.jsonl", '{"step": 1}\n{"st')
    record(run, "died", "python -c '\x1b[2J\n" + "学習 " * 500)
    recover(run, writer_gone=True)
    death, command, repair = shown().partition("Died:\n")[2].splitlines()
    assert death.startswith("  run: died ") and death.endswith("SIGKILL); step 5 is stored")
    assert command.startswith("    command: python -c '\\x1b[2J\\n学習") and command.endswith("...")
    assert len(command) + command.count("学") + command.count("習") <= 80
    assert repair == "    repaired metrics.jsonl: cut a torn tail at line 2"


def test_a_run_that_died_is_never_among_the_older_ones(run, shown, monkeypatch):
    monkeypatch.setattr("runstow.cli.status_runs._MAX_UNEVENTFUL_RUNS", 1)
    for days, name in enumerate(["new", "old", "dead"]):
        scenes.trainer_checkpoint(run / name, 5)
        age(run / name, 86_400 * (days + 1))
    recover(run)
    record(run / "dead", "died")
    record(run / "new", "finished", "sh train.sh")
    text = shown()
    assert "run/dead  ok     died" in text and "run/old" not in text and "1 older run" in text
    assert text.partition("Jobs:\n")[2].splitlines()[0].endswith(" ago  sh train.sh")
    assert "run/old" in shown(everything=True)


def test_many_layers_take_a_few_lines_and_show_their_rows(run, shown):
    write(run / "run_manifest.json", '{"corpus_rows": 40}')
    for number in range(6):
        scenes.layer(run, chunks=2 if number == 1 else 3, name=f"l{number}_census_raw.tmp")
    recover(run)
    publish, clear, command = shown().partition("Waiting:\n  run\n")[2].splitlines()
    assert "will publish" in publish and publish.endswith("; and 5 more like it")
    assert "will clear" in clear and command.endswith("--writer-gone")
    assert shown(everything=True).count("will publish") == 6

    recover(run, writer_gone=True)
    assert "run: 6 layers are partial; the shortest has 10 of 40 rows" in shown()
    assert "l2_census_raw.npz is partial, with 15 of 40 rows" in shown(everything=True)


def test_it_shows_how_to_dismiss_and_how_many_are(run, shown):
    scenes.trainer_checkpoint(run, 5)
    for number in range(3):
        write(run / f"eval/{number}.npy", b"torn")
    recover(run, writer_gone=True)
    assert shown().endswith(f"; and 2 more like it\n    $ runstow dismiss {run}/eval\n")
    dismiss(repository(), f"{run}/eval")
    assert shown().endswith("Dismissed: 3 findings in 1 run; --all lists them\n")
    assert shown(everything=True).count("is damaged") == 3


def test_a_run_that_was_removed_from_the_store_is_not_shown_as_ok(run, shown, store):
    scenes.trainer_checkpoint(run, 5)
    recover(run)
    assert status(repository())["runs"][0]["stored"]
    store.rm("run", recursive=True)
    assert not status(repository())["runs"][0]["stored"]
    assert "run  not stored  -    nothing" in shown()
