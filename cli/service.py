"""The commands `service install`, `service uninstall` and `unwatch`."""

import os
from typing import TYPE_CHECKING, Any

import click

from runstow.cli import options, output
from runstow.cli.options import command
from runstow.watcher import watches

if TYPE_CHECKING:
    from runstow.watcher.agent.service import Done, Request


@click.group(
    epilog="\b\nExamples:\n  runstow service install /data/runs\n  runstow service uninstall"
)
def service() -> None:
    """Set the agent up under systemd, or remove it."""


_system_option = click.option(
    "--system/--user",
    default=None,
    help="runstow@USER.service, or a user unit [--system for root].",
)
_root_option = click.option(
    "--root", "prefix", metavar="DIR", default="", help="Work below DIR instead of /."
)


def _request(system: bool | None, run_as: str | None, prefix: str) -> "Request":
    from runstow.watcher.agent.service import Request

    if system is False and run_as:
        raise click.UsageError("--run-as needs --system")
    if system is None:
        system = bool(run_as) or os.geteuid() == 0
    return Request(is_system=system, user=run_as, prefix=prefix.rstrip("/"))


def _print(done: "Done", heading: str) -> None:
    for text in done.notes:
        output.say(f"warning: {text}")
    for text in [*done.actions, heading]:
        output.line(text)
    for text in done.commands:
        output.line(f"  {text}")


@command("service install /data/runs", "service install --system --run-as ada runs=/data/runs")
@click.argument("folders", metavar="[NAME=]DIR...", nargs=-1, required=True, type=options.PATH)
@_system_option
@click.option("--run-as", metavar="USER", help="The agent's user, for --system [the runs' owner].")
@_root_option
def install(folders: tuple[str, ...], **which: Any) -> None:
    """Write a unit and a configuration, and say how to start it.

    It first checks that the agent's user can reach the directories, the store and the program.
    """
    from runstow.watcher.agent import service as units

    request = _request(**which)
    # The unit won't have this shell's environment, so a store that is named here is written down.
    is_named = options.store_path() is not None
    is_moved = os.environ.get("RUNSTOW_STORE") or os.environ.get("XDG_DATA_HOME")
    store = options.repository().path if is_named or is_moved else None
    done = units.install(request, list(folders), store, is_named=is_named)
    _print(done, "To start it now and at every boot:")


@command("service uninstall", "service uninstall --run-as ada")
@_system_option
@click.option("--run-as", metavar="USER", help="Whose agent, for --system [the only one].")
@_root_option
def uninstall(**which: Any) -> None:
    """Remove the unit, and say how to stop it. The store stays."""
    from runstow.watcher.agent import service as units

    request = _request(**which)
    _print(units.uninstall(request), "It won't start again. To stop it now:")


service.add_command(install)
service.add_command(uninstall)


@command("unwatch runs")
@click.argument("name", metavar="NAME-OR-DIR")
def unwatch(name: str) -> None:
    """Free a watch's name and directory. Its refs stay."""
    watch = watches.forget(options.repository(), name)
    output.say(f"{watch.path} is no longer recorded as {watch.name}")
