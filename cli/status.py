"""The command `status`."""

import sys
from collections.abc import Iterator
from datetime import datetime
from typing import TYPE_CHECKING, Any

import click

from runstow.cli import options, output
from runstow.cli.options import command, json_option
from runstow.store.system.text import count, show_duration, show_size

if TYPE_CHECKING:
    from runstow.watcher.agent.run_status import RunStatus
    from runstow.watcher.agent.status import Status

_MAX_UNEVENTFUL_RUNS = 30


@command("status", "status --json | jq .runs")
@click.option(
    "--all",
    "everything",
    is_flag=True,
    help=f"List all healthy runs, not just {_MAX_UNEVENTFUL_RUNS}.",
)
@click.option("--metrics", is_flag=True, help="Print Prometheus metrics instead.")
@json_option
def status(everything: bool, metrics: bool, as_json: bool) -> None:
    """Show the agent, each run's state, and what needs attention."""
    from runstow.watcher.agent.status import status as gather

    repository = options.repository()
    state = gather(repository)
    if metrics:
        from runstow.watcher.agent.metrics import render

        sys.stdout.buffer.write(render(state))
        return
    if as_json:
        output.json_lines([state])
    else:
        now = repository.clock.now()
        _print_summary(state, now)
        _print_runs(state["runs"], now, everything=everything)
        runs = state["runs"]
        _print_section("Waiting", [], [item for run in runs for item in run["waiting"]])
        attention = [item for run in runs for item in run["attention"]]
        _print_section("Needs attention", state["problems"], attention)
    sys.stdout.flush()
    if state["needs_attention"]:
        sys.exit(output.ATTENTION)


def _ago(moment: float, now: float) -> str:
    return f"{show_duration(now - moment)} ago"


def _print_summary(state: "Status", now: float) -> None:
    for agent in state["agents"]:
        if agent["state"] != "running":
            when = f"last seen {_ago(agent['seen'], now)}"
        elif agent["last_scan"]:
            when = f"last scan {_ago(agent['last_scan'], now)}"
        else:
            when = "in its first scan"
        names = ", ".join(agent["watches"])
        version = agent["version"] or "0.1"  # which did not report its version
        process = f"pid {agent['pid']}, version {version}"
        output.line(f"agent  {agent['state']}, {process}, {when}; watches {names}")
        if agent["state"] == "running" and state["version"] not in (None, agent["version"]):
            output.line(f"       {state['version']} is installed; restart the agent to run that")
    if not state["agents"]:
        output.line("agent  none; runs are shown as `recover` or `run` last saw them")
    output.line(f"store  {state['store']}")
    used = show_size(state["space"]["stored_bytes"])
    saved = show_size(state["space"]["saved_bytes"])
    free = show_size(state["space"]["free_bytes"])
    output.line(f"space  {used} used, {saved} saved, {free} free")
    push = state["push"]
    if push:
        lag = "up to date"
        if push["behind_since"]:
            lag = f"{show_duration(push['lag_seconds'])} behind"
        output.line(f"push   {push['url']}, {lag}")


def _print_runs(runs: list["RunStatus"], now: float, *, everything: bool) -> None:
    if not runs:
        return
    shown = runs
    if not everything:
        uneventful = [run for run in runs if _is_uneventful(run)]
        uneventful.sort(key=lambda run: -(run["written"] or run["checked"]))
        hidden = {(run["name"], run["path"]) for run in uneventful[_MAX_UNEVENTFUL_RUNS:]}
        shown = [run for run in runs if (run["name"], run["path"]) not in hidden]
    rows = [["RUN", "STATE", "NEWEST STORED", "", "REPAIRS"]]
    rows += [_row(run, now) for run in shown]
    output.line()
    output.table(rows, right=[4], shrink=0)
    if len(shown) < len(runs):
        output.line(f"and {count(len(runs) - len(shown), 'older run')}, all ok; --all lists them")
    if any(run["gone"] for run in shown):
        output.line("`runstow restore RUN` brings back a run that is gone")
    _print_section("Notes", [note for run in shown for note in _notes_on(run)], [])


def _is_uneventful(run: "RunStatus") -> bool:
    return run["state"] == "ok" and not run["repairs"] and not run["nan_weights"]


def _notes_on(run: "RunStatus") -> Iterator[str]:
    from runstow.watcher.recovery.snapshots import left_out

    nan_weights = run["nan_weights"]
    if nan_weights:
        step = nan_weights["step"]
        where = f"in {nan_weights['checkpoint']}" if step is None else f"from step {step} on"
        yield f"{run['name']}: its weights have NaN {where}"
    if run["left_out"]:
        yield f"{run['name']}: not in its snapshot: {left_out.describe(run['left_out'])}"


def _row(run: "RunStatus", now: float) -> list[str]:
    what, when = "-", ""
    newest = run["newest"]
    snapshot = run["snapshot"]
    if newest and snapshot and "step" in snapshot["meta"] and "step" not in newest["meta"]:
        newest = snapshot
    if newest:
        is_snapshot = newest == snapshot and "step" not in newest["meta"]
        what = "snapshot" if is_snapshot else _describe_result(newest, run["name"])
        when = _ago(datetime.fromisoformat(newest["time"]).timestamp(), now)
    state = "gone" if run["gone"] else run["state"]
    return [run["name"], state, what, when, str(run["repairs"])]


def _describe_result(entry: dict[str, Any], run_name: str) -> str:
    meta = entry["meta"]
    if "step" in meta:
        text = f"step {meta['step']}"
    else:
        name = entry["ref"].removeprefix(run_name).lstrip("/")
        text = output.fit(name or entry["hash"][:12], 20, keep_end=True)
    if meta.get("partial") is True:
        text += " (partial)"
    return text


def _print_section(title: str, problems: list[str], items: list[dict[str, Any]]) -> None:
    if not (problems or items):
        return
    output.line()
    output.line(f"{title}:")
    for problem in problems:
        output.line(f"  {problem}")
    for item in items:
        output.line(f"  {item['path']}")
        output.line(f"    {item['text']}")
        if item["command"]:
            output.line(f"    $ {item['command']}")
