import os
import pty
import signal
import subprocess
import sys

import pytest
import scenes
from helpers import RUNSTOW, age, background, cli, cli_json, put, wait_for, write

from runstow.cli import main


def test_the_basic_round(store):
    digest = cli(
        "put", write("m.pt", b"one"), "--ref", "gpt/best", "--meta", "step=12", "-m", "hi"
    ).out.strip()
    cli("put", "-", "--ref", "gpt/best", input=b"two")
    assert [entry["meta"] for entry in cli_json("log", "gpt/best")] == [{}, {"step": 12}]
    assert cli("resolve", "gpt/best@{step=12}", "--hash").out == f"{digest}\n"
    assert cli_json("resolve", digest[:8], "--verify") == [
        {"hash": digest, "path": str(store.resolve(digest))}
    ]
    assert cli("cat", "gpt/best").out == "two"
    assert "gpt/best@{1}" in cli("which", "m.pt").out
    cli("tag", "old", digest)
    cli("rm", "gpt/best")
    assert [entry["ref"] for entry in cli_json("ls")] == ["old"]
    assert cli("--store", store.path, "ls").out == cli("ls", "--store", store.path).out


@pytest.mark.parametrize(
    ("arguments", "code", "says"),
    [
        (["resolve", "nope"], 1, "no ref 'nope'"),
        (["put", "absent"], 1, "No such file"),
        (["put", "fifo"], 1, "not a regular file"),
        (["get", "r", "-"], 1, "runstow cat"),
        (["resolve", "r/inner"], 1, "r//inner"),
        (["push", "runs/x"], 1, "./runs/x"),
        (["remote", "s3://key:se/cret@bucket/x"], 1, "no credentials"),
        (["put", "."], 1, "not a regular file"),
        (["put", "f", "--ref", "../x"], 1, "not a ref name"),
        (["put", "f", "--meta", "step"], 2, "KEY=VALUE"),
        (["ls", "--store", "none"], 1, "no store at"),
        (["init", "--store", "."], 1, "not a store"),
        (["gc", "--grace", "soon"], 2, "not a duration"),
        (["recover", "f"], 1, "not a directory"),
        (["undo", "."], 1, "no repair"),
        (["agent"], 1, "nothing to watch"),
        (["push"], 1, "no remote"),
        (["frobnicate"], 2, "No such command"),
    ],
)
def test_bad_input_gets_one_line(store, arguments, code, says):
    store.put(write("f", b"x"), "r")
    os.mkfifo("fifo")
    assert says in cli(*arguments, code=code).err
    assert [entry.ref for entry in store.ls()] == ["r"]


def test_names_reach_the_terminal_as_text(store, run):
    put(store, b"x", "evil\x1b[2J[bold]", message="a\nb\x9b")
    write(run / "\x1b]0;x\x07.npy", b"")
    age(run)
    shown = (
        cli("ls").out
        + cli("log", "evil\x1b[2J[bold]").out
        + cli("recover", run, code=3).out
        + cli("status", code=3).out
    )
    assert "\\x1b[2J[bold]" in shown and all(line.isprintable() for line in shown.split("\n"))


def test_tables_fit_80_columns(store, run):
    scenes.layer(run / ("long" * 30))
    age(run)
    cli("recover", run)
    put(store, b"x", "r", message="wordy " * 50)
    rows = _on_terminal("log", "r").splitlines() + cli("status").out.split("\n\n")[1].splitlines()
    assert cli("log", "r").out.count("wordy") == 50
    assert len(rows) == 3 and max(map(len, rows)) <= 80


def test_a_screen_shows_metrics_that_would_be_cut_off_on_a_second_line(store):
    put(store, b"x", "r", meta={"step": 1200, "epoch": 3, "eval_loss": 1 / 3})
    _, second = _on_terminal("log", "r").decode().splitlines()
    assert second.split() == ["step=1200", "epoch=3", "eval_loss=0.333333"]
    assert cli("log", "r").out.endswith(f" step=1200 epoch=3 eval_loss={1 / 3}\n")


@pytest.mark.parametrize("command", ["resolve", "log", "ls"])
def test_queries_import_nothing_heavy(store, command):
    put(store, b"x", "r")
    imported = subprocess.run(
        [sys.executable, "-X", "importtime", *RUNSTOW[1:], command, "r"],
        capture_output=True,
        text=True,
        check=True,
    ).stderr
    assert not {line.split("|")[-1].strip() for line in imported.splitlines()} & {
        "numpy",
        "rich",
        "watchdog",
        "torch",
    }


def test_resolve_loads_neither_the_packed_form_nor_the_write_path(store):
    put(store, b"x", "r")
    store.resolve("r")  # The first one writes, as it makes the view.
    command = [sys.executable, "-X", "importtime", *RUNSTOW[1:], "resolve", "r"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    imported = {line.split("|")[-1].strip() for line in lines}
    assert "runstow.store.specs" in imported
    assert not imported & {"runstow.store.core.packed", "runstow.store.core.batch"}


def test_every_command_has_an_example():
    for name in main._MODULES:
        assert f"runstow {name}" in main.runstow.get_command(None, name).epilog


def test_completion_of_commands_and_refs(store):
    for name in ("runs/a/x", "runs/b/y"):
        put(store, b"x", name)

    def complete(words):
        more = {
            "_RUNSTOW_COMPLETE": "bash_complete",
            "COMP_WORDS": words,
            "COMP_CWORD": str(words.count(" ")),
        }
        return cli(env=os.environ | more).out.split()

    assert complete("runstow fin") == ["plain,finalize"]
    assert complete("runstow log ru") == ["plain,runs/a/", "plain,runs/b/"]


def test_a_closed_pipe_and_ctrl_c_end_quietly(store):
    put(store, bytes(5 << 20), "r")
    with background(
        *RUNSTOW, "cat", "r", stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", -signal.SIGPIPE)
    with background(
        *RUNSTOW,
        "put",
        "-",
        stdin=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        wait_for(lambda: list(store.path.glob("tmp/*/0")))
        process.send_signal(signal.SIGINT)
        assert (process.stderr.read(), process.wait()) == (b"", -signal.SIGINT)
    assert not list(store.path.glob("tmp/*"))


def _on_terminal(*arguments, **environment):
    ours, theirs = pty.openpty()
    subprocess.run(
        [*RUNSTOW, *arguments],
        stdout=theirs,
        stderr=theirs,
        env=os.environ | {"TERM": "xterm"} | environment,
        check=True,
    )
    shown = os.read(ours, 1 << 16)
    os.close(ours), os.close(theirs)
    return shown


def test_bars_and_colours_are_for_terminals(run, monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    scenes.layer(run)
    assert b"finalizing" in _on_terminal("finalize", run)
    assert not cli("recover", run).err
    assert b"\x1b[32mok" in _on_terminal("status")
    assert b"\x1b" not in _on_terminal("status", NO_COLOR="1")
