"""status."""

import sys
from datetime import datetime
from typing import Any

import click

from runstow.cli import options, output
from runstow.cli.options import command, json_option
from runstow.store.system.text import count, show_duration, show_size

_SHOWN_OK = 30


@command("status", "status --json | jq .runs")
@click.option(
    "--all", "everything", is_flag=True, help=f"List all healthy runs, not just {_SHOWN_OK}."
)
@click.option("--metrics", is_flag=True, help="Print Prometheus metrics instead.")
@json_option
def status(everything: bool, metrics: bool, as_json: bool) -> None:
    """Show the agent, each run's state, and what needs attention."""
    from runstow.watcher.agent.status import status as gather

    state = gather(options.root())
    if metrics:
        from runstow.watcher.agent.metrics import render

        sys.stdout.buffer.write(render(state))
        return
    output.json_lines([state]) if as_json else _print(state, everything)
    sys.stdout.flush()
    if state["needs_attention"]:
        sys.exit(output.ATTENTION)


def _print(state: dict[str, Any], everything: bool) -> None:
    for agent in state["agents"]:
        scan = (
            f"last scan {output.ago(agent['last_scan'])}"
            if agent["last_scan"]
            else "in its first scan"
        )
        when = scan if agent["state"] == "running" else f"last seen {output.ago(agent['seen'])}"
        output.line(
            f"agent  {agent['state']}, pid {agent['pid']}, {when};"
            f" watches {', '.join(agent['watches'])}"
        )
    if not state["agents"]:
        output.line("agent  none; runs are shown as `recover` or `run` last saw them")
    stored, saved, free = (
        show_size(state["space"][f"{key}_bytes"]) for key in ("stored", "saved", "free")
    )
    output.line(f"store  {state['store']}")
    output.line(f"space  {stored} used, {saved} saved, {free} free")
    if push := state["push"]:
        lag = (
            f"{show_duration(push['lag_seconds'])} behind" if push["behind_since"] else "up to date"
        )
        output.line(f"push   {push['url']}, {lag}")
    runs = state["runs"]
    calm = sorted(
        (r for r in runs if r["state"] == "ok" and not r["repairs"]),
        key=lambda r: -(r["written"] or 0),
    )
    hidden = set() if everything else {run["path"] for run in calm[_SHOWN_OK:]}
    if runs:
        output.line()
        rows = (_row(run) for run in runs if run["path"] not in hidden)
        output.table([("RUN", "STATE", "NEWEST STORED", "", "REPAIRS"), *rows], right=[4], shrink=0)
    if hidden:
        output.line(f"and {count(len(hidden), 'older run')}, all ok; --all lists them")
    for title, key in (("Waiting", "waiting"), ("Needs attention", "attention")):
        items = [item for run in runs for item in run[key]]
        problems = state["problems"] if key == "attention" else []
        if items or problems:
            output.line()
            output.line(f"{title}:")
        for problem in problems:
            output.line(f"  {problem}")
        for item in items:
            output.line(f"  {item['path']}")
            output.line(f"    {item['text']}")
            if item["command"]:
                output.line(f"    $ {item['command']}")


def _row(run: dict[str, Any]) -> tuple[str, ...]:
    what = when = ""
    if newest := run["newest"]:
        meta = newest["meta"]
        what = newest["ref"].removeprefix(run["name"]).lstrip("/") or newest["hash"][:12]
        what = f"step {meta['step']}" if "step" in meta else output.fit(what, 20, keep_end=True)
        what += " (partial)" if meta.get("partial") is True else ""
        when = output.ago(datetime.fromisoformat(newest["time"]).timestamp())
    return run["name"], run["state"], what or "-", when, str(run["repairs"])
