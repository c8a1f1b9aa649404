"""agent, service and unwatch."""

import logging
import os
import pwd
from typing import Any

import click

from runstow.cli import options, output
from runstow.cli.options import DURATION, SIZE, command
from runstow.store.system.text import printable
from runstow.watcher import watches
from runstow.watcher.agent import config
from runstow.watcher.settings import Config


class _OneLine(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def log_to_stderr(prefix: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_OneLine(prefix + "%(message)s", "%Y-%m-%d %H:%M:%S"))
    logging.getLogger("runstow").addHandler(handler)
    logging.getLogger("runstow").setLevel(logging.INFO)


@command(
    "agent /data/runs",
    "agent llama=/data/a gpt=/scratch/b --stall-after 2m",
    "agent --config agent.toml",
)
@click.argument("folders", metavar="[[NAME=]DIR]...", nargs=-1, type=options.PATH)
@click.option(
    "--config", "path", metavar="FILE", type=options.PATH, help="A TOML file; see docs/agent.md."
)
@click.option("--stall-after", type=DURATION, help="Quiet time before a harmless repair [5m].")
@click.option("--abandon-after", type=DURATION, help="Quiet time before any other repair [6h].")
@click.option(
    "--keep-last", type=click.IntRange(1), metavar="N", help="Own entries to keep for each ref [3]."
)
@click.option(
    "--min-free", type=SIZE, help="Store nothing that would leave less disk [1GB or more]."
)
def agent(folders: tuple[str, ...], path: str | None, **settings: Any) -> None:
    """Watch directories: repair dead runs, store artifacts.

    SIGTERM stops it cleanly, and SIGHUP makes it read its configuration again.
    """
    from runstow.watcher.agent.daemon import Agent

    store = options.store_path()

    def load() -> Config:
        return config.load(path, folders, store=store, **settings)

    log_to_stderr("" if os.environ.get("JOURNAL_STREAM") else "%(asctime)s ")
    Agent(load, os.path.realpath(path) if path else "").serve()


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
    user = None
    if system or run_as or (system is None and os.geteuid() == 0):
        user = run_as or os.environ.get("SUDO_USER") or pwd.getpwuid(os.geteuid()).pw_name
    is_named = (
        options.store_path()
        or os.environ.get("RUNSTOW_STORE")
        or (os.environ.get("XDG_DATA_HOME") and not run_as)
    )
    installed = units.install(
        list(folders), options.root().path if is_named else None, user, prefix.rstrip("/")
    )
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
    watch = watches.forget(options.root(), name)
    output.say(f"{watch.path} is no longer recorded as {watch.name}")
