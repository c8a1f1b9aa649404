"""The entry point: finds a command's module only when it is used, and catches errors once."""

import gc
import importlib
import os
import signal
import sys
import warnings

import click

from runstow.cli import output
from runstow.cli.options import store_option
from runstow.store.errors import describe

# For each section of the help, its commands and the module that has each.
_SECTIONS = {
    "Store and find": {
        **dict.fromkeys(["put", "resolve", "cat", "get"], "content"),
        **dict.fromkeys(["ls", "log", "tag", "rm", "which"], "history"),
    },
    "Recover": {
        **dict.fromkeys(["recover", "finalize"], "recovery"),
        "run": "run",
        "restore": "restore",
        **dict.fromkeys(["repairs", "undo"], "recovery"),
        "status": "status",
        "dismiss": "dismiss",
    },
    "Look inside": {"show": "show", "diff": "diff"},
    "Keep up": {
        **dict.fromkeys(["verify", "du", "gc", "pack", "init"], "upkeep"),
        **dict.fromkeys(["push", "pull", "remote"], "remotes"),
    },
    "Agent and tools": {
        "agent": "agent",
        **dict.fromkeys(["service", "unwatch"], "service"),
        "sample-tokens": "sampling",
    },
}
_MODULES = {name: module for section in _SECTIONS.values() for name, module in section.items()}


class _Commands(click.Group):
    """runstow's commands, each of which is imported when it is used."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return _load(cmd_name) if cmd_name in _MODULES else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, names in _SECTIONS.items():
            rows = [(name.ljust(13), _load(name).get_short_help_str(62)) for name in names]
            with formatter.section(title):
                formatter.write_dl(rows)


def _load(name: str) -> click.Command:
    module = importlib.import_module(f"runstow.cli.{_MODULES[name]}")
    command: click.Command = getattr(module, name.replace("-", "_"))
    return command


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="runstow", message="runstow %(version)s")
@store_option
def runstow() -> None:
    """Keep ML artifacts under their hashes, and mend what dead jobs leave.

    \b
    Exit status: 0 done, 1 failed, 2 usage, 3 something needs attention.
    """


def main() -> None:
    # What the imports made stays until the end. Searching it for garbage at exit takes a tenth of
    # the time of `resolve`.
    gc.freeze()
    # OpenBLAS would start a thread for each core, and nothing here multiplies matrices.
    # A job under `run` would inherit the setting, so there it is left alone.
    if "run" not in sys.argv:
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    warnings.showwarning = lambda message, *_, **__: output.say(f"warning: {message}")
    try:
        _complete_if_asked()
        with runstow.make_context("runstow", sys.argv[1:]) as context:
            runstow.invoke(context)
        sys.stdout.flush()
        sys.exit(0)
    except click.exceptions.Exit as ending:
        sys.exit(ending.exit_code)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(2)
    except click.UsageError as error:
        path = error.ctx.command_path if error.ctx else "runstow"
        output.say(f"runstow: {error.format_message().rstrip('.?')}; see `{path} --help`")
        sys.exit(2)
    except BrokenPipeError:
        output.die_of(signal.SIGPIPE)
    except KeyboardInterrupt:
        output.die_of(signal.SIGINT)
    except Exception as error:
        if os.environ.get("RUNSTOW_TRACEBACK"):
            raise
        output.say(f"runstow: {describe(error)}")
        if output.is_stuck():
            os._exit(1)
        sys.exit(1)


def _complete_if_asked() -> None:
    """Answer a shell that asks for completions, and exit."""
    instruction = os.environ.get("_RUNSTOW_COMPLETE")
    if instruction:
        from click.shell_completion import shell_complete

        sys.exit(shell_complete(runstow, {}, "runstow", "_RUNSTOW_COMPLETE", instruction))
