"""The commands `recover`, `finalize`, `repairs` and `undo`."""

import dataclasses
import os
import sys
from collections.abc import Iterable
from typing import Any

import click

from runstow.cli import options, output
from runstow.cli.options import DURATION, SIZE, command, json_option
from runstow.store.system import threads
from runstow.store.system.text import count
from runstow.watcher import watches
from runstow.watcher.recovery import repair_history
from runstow.watcher.recovery.outcomes import Outcome, shortened
from runstow.watcher.settings import Mode, Watch

_folder = click.argument("folder", metavar="DIR", type=options.PATH)
_name = click.option("--name", help="What its refs start with, outside a watch [DIR's name].")
_keep_dtype = click.option(
    "--keep-dtype", is_flag=True, default=None, help="Keep float32 census fields as they are."
)
_min_free = click.option(
    "--min-free", type=SIZE, help="Store nothing that would leave less disk [1GB or more]."
)
_retry = click.option("--retry", is_flag=True, help="Make repairs again that were undone.")


def _watch(folder: str, name: str | None = None, **settings: Any) -> Watch:
    """The watch around `folder`, with those of the settings that were given as flags."""
    given = {key: value for key, value in settings.items() if value is not None}
    return dataclasses.replace(watches.around(options.repository(), folder, name), **given)


def _print(outcome: Outcome) -> None:
    if not outcome.is_context:
        for line in outcome.for_terminal(os.getcwd()):
            output.line(line)


def _report(outcomes: Iterable[Outcome], doing: str, if_none: str, *, as_json: bool) -> None:
    """Print each outcome as it comes, and end with exit status 3 if anything is left."""
    if sys.stderr.isatty():  # lines would tear the bar, so there they follow it
        with output.progress_bar(doing):
            outcomes = list(outcomes)
    seen = []
    for outcome in outcomes:
        seen.append(outcome)
        if as_json:
            output.json_lines([outcome.to_json()])
        else:
            _print(outcome)
    small_files = sum(outcome.is_context for outcome in seen)
    if small_files and not as_json:
        output.line(f"{'stored':<9}  {count(small_files, 'small file')}")
    if not seen:
        output.say(if_none)
    sys.stdout.flush()
    if any(outcome.is_left for outcome in seen):
        sys.exit(output.ATTENTION)


@command("recover runs/llama", "recover runs/llama --writer-gone --dry-run")
@_folder
@click.option(
    "--writer-gone",
    is_flag=True,
    help="The job is dead: don't wait. A live one is still left alone.",
)
@click.option("--dry-run", is_flag=True, help="Say what would be done, and change nothing.")
@click.option("--no-ingest", is_flag=True, help="Repair only; store no artifacts.")
@_retry
@_name
@click.option("--stall-after", type=DURATION, help="Quiet time before a harmless repair [5m].")
@click.option("--abandon-after", type=DURATION, help="Quiet time before any other repair [6h].")
@_keep_dtype
@_min_free
@json_option
def recover(
    folder: str,
    writer_gone: bool,
    dry_run: bool,
    no_ingest: bool,
    retry: bool,
    name: str | None,
    min_free: int | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Repair what dead jobs left in DIR, then store artifacts.

    What a repair removes goes into the store, and `runstow undo` brings it back for 30 days.
    """
    from runstow.watcher.recovery.passes import Pass

    mode = Mode(
        writer_gone=writer_gone,
        dry_run=dry_run,
        retry=retry,
        ingest=not no_ingest,
        workers=threads.cores(),
        min_free=min_free,
    )
    watch = _watch(folder, name, **settings)
    outcomes = Pass(options.repository(), watch, mode).run(os.path.realpath(folder))
    if_none = "nothing to repair"
    if not (dry_run or no_ingest):
        if_none += ", and nothing new to store"
    _report(outcomes, "recovering", if_none, as_json=as_json)


@command("finalize runs/llama/census", "finalize runs/llama/census --workers 4 --keep-dtype")
@_folder
@click.option(
    "--workers",
    type=click.IntRange(0, 64),
    default=0,
    metavar="N",
    help="Layers at once [two a core, up to 8].",
)
@_keep_dtype
@click.option(
    "--allow-pickle", is_flag=True, help="Merge object arrays too. This runs their pickles."
)
@_retry
@json_option
def finalize(
    folder: str,
    workers: int,
    keep_dtype: bool | None,
    allow_pickle: bool,
    retry: bool,
    as_json: bool,
) -> None:
    """Merge the census layers in DIR now, without storing them."""
    from runstow.watcher.layouts.census import CensusLayout
    from runstow.watcher.recovery.passes import Pass

    workers = workers or min(8, 2 * threads.cores())
    mode = Mode(writer_gone=True, retry=retry, ingest=False, workers=workers)
    layout = CensusLayout(merge_now=True, allow_pickle=allow_pickle)
    watch = _watch(folder, keep_dtype=keep_dtype)
    outcomes = Pass(options.repository(), watch, mode, layouts=[layout]).run(
        os.path.realpath(folder)
    )
    _report(outcomes, "finalizing", "no layer is left to finalize", as_json=as_json)


@command("repairs", "repairs runs/llama --json")
@click.argument("folder", metavar="[DIR]", type=options.PATH, default="/")
@json_option
def repairs(folder: str, as_json: bool) -> None:
    """List what was repaired and why, newest first."""
    from runstow.watcher.recovery.reports import RunReports

    repository = options.repository().open()
    run_folders = [report["path"] for report in RunReports(repository).of_existing_runs()]
    found = repair_history.within(repository, os.path.realpath(folder), run_folders)
    found = [repair for repair in found if not repair.is_undo]
    if not found:
        output.say("nothing was repaired" + ("" if folder == "/" else f" in {folder}"))
    if as_json:
        output.json_lines(repair.to_json() for repair in found)
        return
    for repair in found:
        record = repair.record
        state = "" if repair.state == "done" else f"  ({repair.state})"
        path = shortened(record["path"], os.getcwd())
        output.line(f"{repair.id}  {output.local_time(record['time'])}  {path}{state}")
        output.line(f"    {record['summary']}")


@command("undo runs/llama", "undo runs/llama --id 3fa9c2d1")
@_folder
@click.option(
    "--id", "repair_id", metavar="ID", help="Only this repair, as `runstow repairs` lists it."
)
@json_option
def undo(folder: str, repair_id: str | None, as_json: bool) -> None:
    """Take back the last pass that changed DIR, or one repair.

    The repair is not made again until its files change, or `runstow recover --retry` is run.
    """
    from runstow.watcher.recovery.undo import undo as take_back

    outcomes = take_back(options.repository(), folder, repair_id)
    _report(outcomes, "undoing", "nothing to undo", as_json=as_json)
