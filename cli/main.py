"""The entry point: finds a command's module only when it is used, and catches errors once."""

import importlib
import os
import signal
import sys
import warnings

import click

from runstow.cli import output
from runstow.cli.options import store_option
from runstow.store.errors import describe

_SECTIONS = {
    "Store and find": {"content": "put resolve cat get", "history": "ls log tag rm which"},
    "Recover": {"recovery": "recover finalize repairs undo", "run": "run", "status": "status"},
    "Look inside": {"tensors": "show diff"},
    "Keep up": {"upkeep": "verify gc pack init", "remotes": "push pull remote"},
    "Agent and tools": {"agent": "agent service unwatch", "sampling": "sample-tokens"},
}
_MODULES = {
    name: module
    for part in _SECTIONS.values()
    for module, names in part.items()
    for name in names.split()
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        module = importlib.import_module(f"runstow.cli.{_MODULES[cmd_name]}")
        command: click.Command = getattr(module, cmd_name.replace("-", "_"))
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, part in _SECTIONS.items():
            commands = {
                name: self.get_command(ctx, name)
                for names in part.values()
                for name in names.split()
            }
            with formatter.section(title):
                formatter.write_dl(
                    [(n.ljust(13), c.get_short_help_str(62)) for n, c in commands.items() if c]
                )


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="runstow", message="runstow %(version)s")
@store_option
def runstow() -> None:
    """Keep ML artifacts under their hashes, and mend what dead jobs leave.

    \b
    Exit status: 0 done, 1 failed, 2 usage, 3 something needs attention.
    """


def main() -> None:
    # OpenBLAS would start a thread for each core, and nothing here multiplies matrices.
    if "run" not in sys.argv:
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    warnings.showwarning = lambda message, *_, **__: output.say(f"warning: {message}")
    try:
        with runstow.make_context("runstow", _arguments()) as context:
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
        os._exit(1) if output.is_stuck() else sys.exit(1)


def _arguments() -> list[str]:
    if instruction := os.environ.get("_RUNSTOW_COMPLETE"):
        from click.shell_completion import shell_complete

        sys.exit(shell_complete(runstow, {}, "runstow", "_RUNSTOW_COMPLETE", instruction))
    return sys.argv[1:]
