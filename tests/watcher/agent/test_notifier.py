"""`on_event`: what is told, how often, and what a bad command can't do."""

import json
import signal
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
import scenes
from helpers import (
    ShiftedClock,
    agent,
    cli_json,
    object_path,
    put,
    repository,
    rot,
    wait_for,
    write,
)

from runstow.store.errors import InputError
from runstow.watcher.agent import config, outbox
from runstow.watcher.agent.directory_state import DirectoryState
from runstow.watcher.agent.notifier import Notifier
from runstow.watcher.recovery.outcomes import Outcome
from runstow.watcher.settings import Config, Watch

_APPEND = ("sh", "-c", "cat >> events")
_WATCH = Watch("runs", "/runs")


def _events(count=0):
    def read():
        text = Path("events").read_text() if Path("events").exists() else ""
        return [json.loads(line) for line in text.splitlines(keepends=True) if line[-1] == "\n"]

    wait_for(lambda: len(read()) >= count)
    return read()


@contextmanager
def _notifier(store, command=_APPEND, clock=None, **more):
    opened = repository(store, clock or ShiftedClock()).create()
    with closing(Notifier(opened, Config(on_event=command, **more), "one")) as notifier:
        yield notifier


def _die(notifier, run="runs/gpt"):
    notifier.job_died(run, f"/{run}", ["python", "my train.py"], "killed by SIGKILL", 12.5)


def _find(notifier, *names, run="/runs/a"):
    found = [Outcome("attention", f"{run}/{name}", "it is torn", "torn") for name in names]
    notifier.note_findings(_WATCH, run, found)


def _told_so_far(notifier):
    """Events go out in order, so all earlier ones have arrived when a later death has."""
    deaths = sum(event["event"] == "died" for event in _events())
    _die(notifier)
    wait_for(lambda: sum(event["event"] == "died" for event in _events()) > deaths)
    return [event["text"] for event in _events() if event["event"] != "died"]


def _has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


def test_a_death_reaches_the_command_as_json_and_no_shell_reads_it(store):
    name = "runs/$(touch pwned) `touch pwned`\n\udcff"
    with _notifier(store, ("tee", "events", "$(touch pwned)")) as notifier:
        _die(notifier, name)
        (event,) = _events(1)
    assert (event["event"], event["run"], event["path"]) == ("died", name, f"/{name}")
    assert (event["command"], event["time"]) == ("python 'my train.py'", 12.5)
    assert event["text"].isprintable() and event["text"].endswith("killed by SIGKILL")
    assert not Path("pwned").exists()


def test_a_lasting_trouble_is_told_once_also_after_a_restart(store):
    with _notifier(store) as notifier:
        _find(notifier, "x")
        _find(notifier, "x")
        notifier.note_problems({"push": "pushing fails: at 10:00"})
        notifier.note_problems({"push": "pushing fails: at 10:01"})
        assert _told_so_far(notifier) == ["runs/a: x: it is torn", "pushing fails: at 10:00"]
    with _notifier(store) as notifier:
        notifier.note_problems({})
        _find(notifier)
        _find(notifier, "x", "y")
        notifier.note_problems({"push": "pushing fails: at 10:02"})
        assert _told_so_far(notifier)[2:] == ["runs/a: y: it is torn"]
        _find(notifier, "y")
        _find(notifier, "x", "y")
        assert _told_so_far(notifier)[3:] == ["runs/a: x: it is torn"]


def test_a_trouble_that_ended_while_no_agent_ran_is_told_when_it_returns(store):
    clock = ShiftedClock()
    with _notifier(store) as notifier:
        _find(notifier, "x")
    with _notifier(store, clock=clock) as notifier:
        notifier.note_problems({})
        clock.pass_time(3600)
        notifier.note_problems({})
        _find(notifier, "x")
        assert len(_told_so_far(notifier)) == 2


def test_a_full_disk_is_one_trouble_while_the_job_goes_on_writing(store, caplog):
    state = DirectoryState("/runs/a")

    def refused(name):
        return Outcome("attention", f"/runs/a/{name}", "not stored", "not-stored", failed=True)

    def store_with(*outcomes):
        state.note_storing(list(outcomes), 0)
        notifier.note_findings(_WATCH, state.path, state.troubles)

    with _notifier(store) as notifier:
        store_with(refused("log"))
        store_with(Outcome.deferred("/runs/a/log", 1))
        store_with(refused("log"), refused("1.pt"))
        assert _told_so_far(notifier) == ["runs/a: log: not stored"]
        assert len(caplog.messages) == 2
        store_with()
        store_with(refused("2.pt"))
        assert _told_so_far(notifier)[1:] == ["runs/a: 2.pt: not stored"]


def test_a_storm_makes_few_events_that_count_all_and_holds_up_no_death(store):
    clock = ShiftedClock()
    with _notifier(store, clock=clock) as notifier:
        for number in range(5000):
            _find(notifier, "x", run=f"/runs/{number}")
        assert len(_told_so_far(notifier)) <= outbox.BURST
    # A restart neither loses what waits, nor begins a new burst.
    with _notifier(store, clock=clock) as notifier:
        assert len(_told_so_far(notifier)) == outbox.BURST
        clock.pass_time(outbox.INTERVAL_SECONDS)
        assert len(_told_so_far(notifier)) <= outbox.BURST + 1
    told = [event for event in _events() if event["event"] == "attention"]
    assert sum(event["count"] for event in told) == 5000
    assert max(len(event.get("events", [])) for event in told) == outbox.MAX_LISTED


def test_a_hanging_command_is_killed_with_its_children(store, caplog):
    hang = ("sh", "-c", "sleep 600 & echo $! >> children; yes")
    with _notifier(store, hang, on_event_timeout=0.5) as notifier:
        _die(notifier)
        _die(notifier)
        wait_for(lambda: Path("children").exists() and Path("children").read_text().count("\n") > 1)
        wait_for(lambda: all(map(_has_ended, Path("children").read_text().split())))
    assert caplog.messages == ["on_event fails: sh was killed after 0.5s"]


@pytest.mark.parametrize(
    ("command", "problem"),
    [
        (("sh", "-c", "echo no route >&2; exit 7"), "sh exited with 7: no route"),
        (("./missing",), "./missing can't be started: No such file or directory"),
    ],
)
def test_a_trouble_that_the_command_failed_on_is_told_once_it_works(store, command, problem):
    with _notifier(store, command) as notifier:
        _find(notifier, "x")
        assert wait_for(lambda: notifier.problem) == f"on_event fails: {problem}"
    with _notifier(store) as notifier:
        _find(notifier, "x")
        assert _told_so_far(notifier) == ["runs/a: x: it is torn"]


def test_a_stop_ends_the_command_and_keeps_the_event_for_the_next_start(store):
    with _notifier(store, ("sh", "-c", "echo $$ > pid; exec sleep 600")) as notifier:
        _die(notifier)
        pid = wait_for(lambda: Path("pid").exists() and Path("pid").read_text().strip())
    wait_for(lambda: _has_ended(pid))
    with _notifier(store):
        assert _events(1)[0]["event"] == "died"


def test_an_agent_tells_of_repairs_findings_and_damage_once_across_a_reload(run, store):
    scenes.WRECKS["torn_tails"](run / "torn")
    write(run / "bad/features.npy", scenes.npy(range(99))[:-9])
    rot(object_path(store, put(store, b"rot 404", "kept")))  # in the first share of a scrub
    settings = 'stall_after = "0.1s"\nabandon_after = "0.1s"\nscrub_every = "0.1s"\n'
    Path("agent.toml").write_text(f"on_event = {json.dumps(_APPEND)}\n{settings}")
    with agent("--config", "agent.toml", run) as process:
        told = {(event["event"], event["run"]): event for event in _events(3)}
        process.send_signal(signal.SIGHUP)
        wait_for(lambda: Path("agent.log").read_text().count("watching") == 2)
        scenes.WRECKS["torn_tails"](Path("later"))
        Path("later").rename(run / "later")
        assert [event["run"] for event in _events(4)[3:]] == ["run/later"]
        assert cli_json("status", code=3)[0]["needs_attention"] == 2
    assert told["repaired", "run/torn"]["details"][0]["id"]
    assert told["attention", "run/bad"]["details"][0]["path"] == str(run / "bad/features.npy")
    assert "runstow verify --repair" in told["attention", None]["text"]


@pytest.mark.parametrize(
    ("value", "command"),
    [
        ('["notify", "", "a | b"]', ("notify", "", "a | b")),
        ("\"notify -s 'two words' $HOME\"", ("notify", "-s", "two words", "$HOME")),
        ('"bin/notify bin/x"', ("{folder}/bin/notify", "bin/x")),
    ],
)
def test_the_command_is_a_list_or_a_string(tmp_path, value, command):
    Path("agent.toml").write_text(f"on_event = {value}")
    expected = tuple(word.format(folder=tmp_path) for word in command)
    assert config.load("agent.toml").on_event == expected


@pytest.mark.parametrize(
    "value", ["[]", '""', '" "', '[""]', "[1]", "true", '"a \'b"', '"jq . | mail"', '["\\u0000"]']
)
def test_a_bad_command_is_refused_with_its_key(value):
    Path("agent.toml").write_text(f"on_event = {value}")
    with pytest.raises(InputError, match=r"agent\.toml: on_event: "):
        config.load("agent.toml")
