"""The commands `ls`, `log`, `tag`, `rm` and `which`."""

import itertools
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from runstow.cli import options, output
from runstow.cli.options import command, json_option, ref_argument
from runstow.store import Entry, NotFoundError, api
from runstow.store.system.text import show_size

_ROWS_AT_ONCE = 2000


@contextmanager
def _attention_if_warned() -> Iterator[None]:
    """Print warnings after the listing, and then end with exit status 3."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield
    for warning in caught or ():
        output.say(f"warning: {warning.message}")
    if caught:
        sys.stdout.flush()
        sys.exit(output.ATTENTION)


@command("ls", "ls runs/llama/")
@ref_argument("prefix", default="")
@click.option("--unnamed", is_flag=True, help="Also what was put without a ref.")
@json_option
def ls(prefix: str, unnamed: bool, as_json: bool) -> None:
    """List the refs whose names start with PREFIX."""
    with _attention_if_warned():
        heads = options.store().ls(prefix, unnamed=unnamed)
        if as_json:
            output.json_lines(entry.to_json() for entry in heads)
        else:
            output.table(map(_ls_row, heads), right=[1], shrink=output.on_screen(3))
        for one, other in itertools.pairwise(heads):
            if one.ref == other.ref:
                warnings.warn(
                    f"{one.ref} was moved on several nodes at once; `runstow tag` settles it",
                    stacklevel=1,
                )


def _ls_row(entry: Entry) -> list[str]:
    to_the_minute = output.local_time(entry.time).rpartition(":")[0]
    label = f"(no ref) {entry.name}" if entry.ref.startswith("/") else entry.ref
    return [f"{entry.hash:.12}", show_size(entry.size or 0), to_the_minute, label]


@command("log runs/gpt/checkpoints -n 10", "log gpt/best --json | jq .meta")
@ref_argument("name")
@click.option(
    "-n", "--limit", type=click.IntRange(0), metavar="N", help="Only the newest N entries."
)
@json_option
def log(name: str, limit: int | None, as_json: bool) -> None:
    """Show a ref's history, newest first."""
    store = options.store()
    with _attention_if_warned():
        entries = itertools.islice(api.history(store, name), limit)
        if as_json:
            output.json_lines(entry.to_json() for entry in entries)
            return
        numbered = enumerate(entries)
        # A page at a time, so that a long history starts printing at once.
        while page := list(itertools.islice(numbered, _ROWS_AT_ONCE)):
            has_hosts = any(entry.store != api.id_of(store) for _, entry in page)
            rows = [_log_row(index, entry, with_host=has_hosts) for index, entry in page]
            output.table(rows, right=[3], shrink=output.on_screen(4))


def _log_row(index: int, entry: Entry, *, with_host: bool) -> list[str]:
    meta = dict(entry.to_json()["meta"])
    notes = []
    if with_host:
        notes.append(f"[{entry.host}]")
    if entry.expired:
        notes.append("(expired)")
    if entry.op == "tag":
        notes.append("(tag)")
    if meta.pop("partial", None) is True:
        notes.append("(partial)")
    notes += filter(None, [entry.message, output.pairs(meta)])
    content = ["removed", ""]
    if entry.hash:
        content = [f"{entry.hash:.12}", show_size(entry.size or 0)]
    return [f"@{{{index}}}", output.local_time(entry.time), *content, " ".join(notes)]


@command("tag gpt/best 'runs/gpt/checkpoints@{step=1200}'", "tag prod gpt/best --expect 9f2c41d7")
@ref_argument("name")
@ref_argument("spec")
@click.option("--expect", metavar="HASH", help="Only if NAME holds this now; '' for no such ref.")
@options.message_option
@options.meta_option
def tag(
    name: str, spec: str, expect: str | None, message: str, meta: tuple[tuple[str, Any], ...]
) -> None:
    """Move the ref NAME to SPEC; the agent never expires it."""
    output.line(options.store().tag(name, spec, expect=expect, message=message, meta=dict(meta)))


@command("rm gpt/old", "rm -r runs/gpt", "rm 9f2c41d7")
@ref_argument("name")
@click.option("-r", "--recursive", is_flag=True, help="Every ref at or below NAME: a whole run.")
def rm(name: str, recursive: bool) -> None:
    """Retire a ref, or a hash that was put without one.

    Its history stays readable, and gc frees its content once the grace period is over.
    """
    with output.progress_bar("removing"):
        options.store().rm(name, recursive=recursive)


@command("which model.safetensors", "which 9f2c41d7")
@click.argument("what", metavar="SPEC-OR-FILE", type=options.PATH)
@json_option
def which(what: str, as_json: bool) -> None:
    """List the refs that hold these bytes, or held them."""
    holders = options.store().which(what)
    if not holders:
        raise NotFoundError(f"no ref holds {what}, or ever did")
    rows = []
    for holder in holders:
        if as_json:
            place = {"spec": holder.spec, "path": holder.path, "head": holder.is_head}
            output.json_lines([holder.entry.to_json() | place])
            continue
        state = "holds" if holder.is_head else "held"
        if holder.entry.expired:
            state = "expired"
        rows.append([state, output.local_time(holder.entry.time), holder.spec])
    output.table(rows)
