"""The commands `service install` and `unwatch`."""

import os
import pwd

import click

from runstow.cli import options, output
from runstow.cli.options import command
from runstow.watcher import watches


@click.group(epilog="\b\nExamples:\n  runstow service install /data/runs")
def service() -> None:
    """Set the agent up under systemd."""


@command("service install /data/runs", "service install --system --run-as ada runs=/data/runs")
@click.argument("folders", metavar="[NAME=]DIR...", nargs=-1, required=True, type=options.PATH)
@click.option(
    "--system/--user",
    default=None,
    help="runstow@USER.service, or a user unit [--system for root].",
)
@click.option(
    "--run-as", metavar="USER", help="The owner of the runs, for --system [whoever ran sudo]."
)
@click.option("--root", "prefix", metavar="DIR", default="", help="Write below DIR instead of /.")
def install(folders: tuple[str, ...], system: bool | None, run_as: str | None, prefix: str) -> None:
    """Write a unit and a configuration, and say how to start it."""
    from runstow.watcher.agent import service as units

    if system is False and run_as:
        raise click.UsageError("--run-as needs --system")
    if system is None:
        system = bool(run_as) or os.geteuid() == 0
    user = None
    if system:
        user = run_as or os.environ.get("SUDO_USER") or pwd.getpwuid(os.geteuid()).pw_name
    # The unit won't have this shell's environment, so a store that is named here is written down.
    is_named = options.store_path() or os.environ.get("RUNSTOW_STORE")
    is_moved = os.environ.get("XDG_DATA_HOME") and not run_as
    store = options.repository().path if is_named or is_moved else None
    installed = units.install(list(folders), store, user, prefix.rstrip("/"))
    output.line(f"wrote {installed.unit}")
    output.line(f"wrote {installed.config}")
    output.line("To start it now and at every boot:")
    for text in installed.commands:
        output.line(f"  {text}")


service.add_command(install)


@command("unwatch runs")
@click.argument("name", metavar="NAME-OR-DIR")
def unwatch(name: str) -> None:
    """Free a watch's name and directory. Its refs stay."""
    watch = watches.forget(options.repository(), name)
    output.say(f"{watch.path} is no longer recorded as {watch.name}")
