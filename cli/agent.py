"""The command `agent`."""

import logging
import os
from typing import Any

import click

from runstow.cli import options
from runstow.cli.options import DURATION, SIZE, command
from runstow.store.system.text import printable
from runstow.watcher.agent import config
from runstow.watcher.settings import Config


class _OneLine(logging.Formatter):
    """Escapes control characters, so that no file name can break a line of the log."""

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def log_to_stderr(prefix: str) -> None:
    """Send runstow's log to stderr. `prefix` starts each line, and may use logging's fields."""
    handler = logging.StreamHandler()
    handler.setFormatter(_OneLine(prefix + "%(message)s", "%Y-%m-%d %H:%M:%S"))
    logger = logging.getLogger("runstow")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)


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
    "--keep-daily", type=click.IntRange(0), metavar="N", help="Days that keep a last snapshot [0]."
)
@click.option(
    "--keep-rotated", is_flag=True, default=None, help="Keep the checkpoints that jobs rotate out."
)
@click.option(
    "--min-free", type=SIZE, help="Store nothing that would leave less disk [1GB or more]."
)
def agent(folders: tuple[str, ...], path: str | None, **settings: Any) -> None:
    """Watch directories: repair dead runs, store artifacts.

    SIGTERM stops it cleanly, and SIGHUP makes it read its configuration again.
    """
    # `runstow --help` loads this module, and need not wait for the agent.
    from runstow.watcher.agent.daemon import Agent

    store = options.store_path()

    def load() -> Config:
        return config.load(path, folders, store=store, **settings)

    # systemd's journal dates each line itself.
    log_to_stderr("" if os.environ.get("JOURNAL_STREAM") else "%(asctime)s ")
    owner = os.path.realpath(path) if path else ""
    Agent(load, owner).serve()
