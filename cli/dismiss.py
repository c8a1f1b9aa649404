"""The command `dismiss`."""

import os

import click

from runstow.cli import options, output
from runstow.cli.options import command, json_option


@command("dismiss runs/gpt/eval/scores.npy", "dismiss runs/gpt", "dismiss runs/gpt --undo")
@click.argument("path", type=options.PATH)
@click.option("--undo", is_flag=True, help="Let them need attention again.")
@json_option
def dismiss(path: str, undo: bool, as_json: bool) -> None:
    """Accept the findings at or below PATH, until their files change.

    They no longer need attention. Nothing else changes: repairs are still made, a damaged file is
    still not stored, and `runstow run` still refuses an unsafe resume point.
    """
    from runstow.watcher.agent import dismissing

    act = dismissing.take_back if undo else dismissing.dismiss
    outcomes = act(options.repository(), path)
    if as_json:
        output.json_lines(outcome.to_json() for outcome in outcomes)
        return
    for outcome in outcomes:
        for line in outcome.for_terminal(os.getcwd()):
            output.line(line)
