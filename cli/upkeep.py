"""The commands that look after the store itself: init, verify, du, gc and pack."""

import dataclasses
import sys
from typing import TYPE_CHECKING

import click

from runstow.cli import options, output
from runstow.cli.options import DURATION, command, json_option, ref_argument
from runstow.store.system.text import count, show_size

if TYPE_CHECKING:
    from runstow.store.upkeep import Collected, Verified


@command("init --store /data/team-store --shared")
@click.option("--shared", is_flag=True, help="Open it to the group that owns its directory.")
def init(shared: bool) -> None:
    """Create the store now; any first write would too."""
    store = options.store()
    store.init(shared=shared)
    output.path(str(store.path))


@command("verify", "verify --repair")
@click.option(
    "--repair",
    is_flag=True,
    help="Quarantine damage, and heal it from run directories or the remote.",
)
@json_option
def verify(repair: bool, as_json: bool) -> None:
    """Hash all that is stored, and name the refs that are hit."""
    with output.progress_bar("verifying"):
        result = options.store().verify(repair=repair)
    if as_json:
        _print_verified_json(result)
    else:
        _print_verified(result)
    sys.stdout.flush()
    if result.is_sound:
        return
    if repair:
        output.say("to heal the rest, put the content again, or pull it from a store that has it")
    else:
        output.say("`runstow verify --repair` heals what it can")
    sys.exit(output.ATTENTION)


def _print_verified_json(result: "Verified") -> None:
    problems = [dataclasses.asdict(problem) for problem in result.problems]
    summary = {
        "state": "summary",
        "sound": result.is_sound,
        "objects": result.objects,
        "bytes": result.bytes,
        "leftovers": result.leftovers,
    }
    output.json_lines([*problems, summary])


def _print_verified(result: "Verified") -> None:
    for problem in result.problems:
        what = problem.what if problem.kind in ("log", "head") else problem.what[:12]
        output.line(f"{problem.state}  {problem.kind} {what}: {problem.why}")
        for spec in problem.refs:
            output.line(f"    {spec}")
    verdict = "all sound" if result.is_sound else "there is damage"
    summary = f"{count(result.objects, 'object')}, {show_size(result.bytes)}: {verdict}"
    if result.leftovers:
        summary += f"; {count(result.leftovers, 'harmless leftover')} for gc"
    output.line(summary)


@command("du", "du sweep --json")
@ref_argument("prefix", default="")
@json_option
def du(prefix: str, as_json: bool) -> None:
    """Show the space that each run takes, largest first.

    OWN is what no other run shares, and so what removing the run would free.
    """
    with output.progress_bar("measuring"):
        runs = options.store().du(prefix)
    if not runs:
        if not prefix:  # Of a prefix, `Store.du` has warned.
            output.say("the store has no runs")
    elif as_json:
        output.json_lines(map(dataclasses.asdict, runs))
    else:
        rows = [["SIZE", "OWN", "RUN"]]
        for run in runs:
            name = "(no ref)" if run.name == "/" else run.name
            rows.append([show_size(run.bytes), show_size(run.own_bytes), name])
        output.table(rows, right=[0, 1], shrink=output.on_screen(2))


@command("gc", "gc runs/gpt --keep-last 2 --keep-within 14d --dry-run")
@ref_argument("prefix", default="")
@click.option(
    "--keep-last",
    type=click.IntRange(1),
    metavar="N",
    help="Expire all but each ref's newest N entries.",
)
@click.option(
    "--keep-within", type=DURATION, help="Expire entries older than this. With both, either keeps."
)
@click.option(
    "--grace", type=DURATION, default="24h", help="Spare what was resolved or removed since [24h]."
)
@click.option("--dry-run", is_flag=True, help="Say what would be freed, and change nothing.")
@json_option
def gc(
    prefix: str,
    keep_last: int | None,
    keep_within: float | None,
    grace: float,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Expire old entries at or below PREFIX, and free space.

    A ref's head never expires. Without --keep-last or --keep-within, entries expire only if their
    ref was removed, and its grace period is over.
    """
    result = options.store().gc(
        prefix, keep_last=keep_last, keep_within=keep_within, grace=grace, dry_run=dry_run
    )
    if as_json:
        output.json_lines([dataclasses.asdict(result) | {"dry_run": dry_run}])
    else:
        _print_collected(result, dry_run=dry_run)


def _print_collected(result: "Collected", *, dry_run: bool) -> None:
    entries = count(result.entries_expired, "entry")
    size = show_size(result.bytes_freed)
    objects = count(result.objects_removed, "object")
    leftovers = count(result.leftovers_removed, "leftover")
    if dry_run:
        output.line(f"would expire {entries} and free {size} ({objects}, {leftovers})")
    else:
        output.line(f"expired {entries} and freed {size} ({objects}, {leftovers})")
    if result.bytes_in_grace:
        output.line(f"{show_size(result.bytes_in_grace)} more is in its grace period")


@command("pack", "pack runs/gpt --all")
@ref_argument("prefix", default="")
@click.option("--all", "everything", is_flag=True, help="Heads and recently resolved files too.")
@json_option
def pack(prefix: str, everything: bool, as_json: bool) -> None:
    """Shrink the store. Hashes and bytes stay the same."""
    with output.progress_bar("packing"):
        result = options.store().pack(prefix, everything=everything)
    if as_json:
        output.json_lines([dataclasses.asdict(result)])
    elif result.files or result.bytes_before:
        what = count(result.files, "file") if result.files else "older pieces again,"
        sizes = f"{show_size(result.bytes_before)} to {show_size(max(0, result.bytes_after))}"
        output.line(f"packed {what} from {sizes}")
    elif everything:
        output.line("nothing to pack")
    else:
        output.line("nothing to pack; --all takes heads too")
    output.finish(result.problems)
