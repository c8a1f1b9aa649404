"""ls, log, tag, rm and which."""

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
            rows = (
                (f"{e.hash:.12}", show_size(e.size or 0), output.local_time(e.time)[:16], _label(e))
                for e in heads
            )
            output.table(rows, right=[1], shrink=3 if sys.stdout.isatty() else None)
        for one, other in itertools.pairwise(heads):
            if one.ref == other.ref:
                warnings.warn(
                    f"{one.ref} was moved on several nodes at once; `runstow tag` settles it",
                    stacklevel=1,
                )


def _label(entry: Entry) -> str:
    return f"(no ref) {entry.name}" if entry.ref.startswith("/") else entry.ref


@command("log runs/gpt/checkpoints -n 10", "log gpt/best --json | jq .meta")
@ref_argument("name")
@click.option(
    "-n", "--limit", type=click.IntRange(0), metavar="N", help="Only the newest N entries."
)
@json_option
def log(name: str, limit: int | None, as_json: bool) -> None:
    """Show a ref's history, newest first."""
    with _attention_if_warned():
        store = options.store()
        entries = itertools.islice(api.history(store, name), limit)
        if as_json:
            output.json_lines(entry.to_json() for entry in entries)
        numbered = enumerate(entries)
        for page in iter(lambda: list(itertools.islice(numbered, _ROWS_AT_ONCE)), []):
            has_hosts = any(entry.store != store._root.id for _, entry in page)
            output.table(
                (_row(index, entry, has_hosts) for index, entry in page),
                right=[3],
                shrink=4 if sys.stdout.isatty() else None,
            )


def _row(index: int, entry: Entry, with_host: bool) -> list[str]:
    meta = entry.to_json()["meta"]
    notes = [
        f"[{entry.host}]" if with_host else "",
        "(expired)" if entry.expired else "",
        "(tag)" if entry.op == "tag" else "",
        "(partial)" if meta.get("partial") is True else "",
        entry.message,
        output.pairs({key: value for key, value in meta.items() if key != "partial"}),
    ]
    content = [f"{entry.hash:.12}", show_size(entry.size or 0)] if entry.hash else ["removed", ""]
    return [f"@{{{index}}}", output.local_time(entry.time), *content, " ".join(filter(None, notes))]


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


@command("rm gpt/old", "rm 9f2c41d7")
@ref_argument("name")
def rm(name: str) -> None:
    """Retire a ref, or a hash that was put without one.

    Its history stays readable, and gc frees its content once the grace period is over.
    """
    options.store().rm(name)


@command("which model.safetensors", "which 9f2c41d7")
@click.argument("what", metavar="SPEC-OR-FILE", type=options.PATH)
@json_option
def which(what: str, as_json: bool) -> None:
    """List the refs that hold these bytes, or held them."""
    holders = options.store().which(what)
    if not holders:
        raise NotFoundError(f"no ref holds {what}, or ever did")
    if as_json:
        output.json_lines(
            h.entry.to_json() | {"spec": h.spec, "path": h.path, "head": h.is_head} for h in holders
        )
    else:
        states = (
            "expired" if h.entry.expired else "holds" if h.is_head else "held" for h in holders
        )
        output.table(
            (s, output.local_time(h.entry.time), h.spec)
            for s, h in zip(states, holders, strict=True)
        )
