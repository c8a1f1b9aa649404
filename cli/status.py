"""The command `status`."""

import gc
import sys
from typing import TYPE_CHECKING

import click

from runstow.cli import options, output
from runstow.cli.options import command, json_option
from runstow.store.system.text import show_duration, show_size

if TYPE_CHECKING:
    from runstow.watcher.agent.status import Status


@command("status", "status --json | jq .runs")
@click.option("--all", "everything", is_flag=True, help="List every run and every finding.")
@click.option("--metrics", is_flag=True, help="Print Prometheus metrics instead.")
@json_option
def status(everything: bool, metrics: bool, as_json: bool) -> None:
    """Show the agent, each run and its job, and what needs attention."""
    from runstow.cli.status_runs import RunPrinter
    from runstow.watcher.agent.service import require_store_for_status
    from runstow.watcher.agent.status import status as gather

    gc.disable()  # It would go through the heads of a large store again and again.
    repository = options.repository()
    require_store_for_status(repository)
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
        RunPrinter(now, everything=everything).print(state["runs"], state["problems"])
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
