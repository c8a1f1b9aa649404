"""The commands `ls`, `log`, `tag`, `rm` and `which`."""

import functools
import gc
import itertools
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

import click

from runstow.cli import options, output
from runstow.cli.options import command, json_option, ref_argument
from runstow.store import Entry, NotFoundError, api
from runstow.store.system.text import show_size

if TYPE_CHECKING:
    from runstow.store.repository import Move

_ROWS_AT_ONCE = 2000
_MAX_SCORE_WIDTH = 20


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


@command(
    "ls",
    "ls runs/llama/",
    "ls 'sweep/*/checkpoints' --sort eval_loss",
    "ls 'sweep/*/checkpoints' --sort eval_accuracy --reverse --best",
)
@ref_argument("prefix", default="")
@click.option("--unnamed", is_flag=True, help="Also what was put without a ref.")
@click.option("--sort", metavar="KEY", help="Show this number of the meta, the lowest first.")
@click.option("-r", "--reverse", is_flag=True, help="The highest first.")
@click.option("--best", is_flag=True, help="Each ref's best entry by KEY, in place of its head.")
@json_option
def ls(
    prefix: str, unnamed: bool, sort: str | None, reverse: bool, best: bool, as_json: bool
) -> None:
    """List the refs whose names start with PREFIX, or match it as a glob."""
    if best and sort is None:
        raise click.UsageError("--best needs --sort KEY")
    gc.disable()  # It would go through the heads of a large store again and again.
    with _attention_if_warned():
        heads = options.store().ls(prefix, unnamed=unnamed, sort=sort, reverse=reverse, best=best)
        if not heads:
            output.say(f"no ref matches {prefix!r}" if prefix else "the store has no refs")
        elif as_json:
            output.json_lines(entry.to_json() for entry in heads)
        elif sort is None:
            output.table(map(_ls_row, heads), right=[1], shrink=output.on_screen(3))
        else:
            _print_scores(heads, sort)
        for name, tips in Counter(entry.ref for entry in heads).items():
            if tips > 1:
                warnings.warn(
                    f"{name} was moved on several nodes at once; `runstow tag` settles it",
                    stacklevel=1,
                )


def _ls_row(entry: Entry) -> list[str]:
    label = entry.ref
    if label.startswith("/"):
        label = f"(no ref) {entry.name}"
    if entry.expired:
        label += " (expired)"
    minute = _local_minute(entry.time.timestamp() // 60)
    return [f"{entry.hash:.12}", show_size(entry.size or 0), minute, label]


@functools.lru_cache(maxsize=1024)
def _local_minute(minutes_since_1970: float) -> str:
    moment = datetime.fromtimestamp(60 * minutes_since_1970, UTC)
    return output.local_time(moment).rpartition(":")[0]


def _print_scores(entries: list[Entry], key: str) -> None:
    from runstow.store.repository import metrics  # A plain `ls` starts faster without it.

    rows = [[key, "STEP", "HASH", "SIZE", "TIME", "REF"]]
    for entry in entries:
        score = _cell(entry.meta.get(key))
        rows.append([score, _cell(metrics.step_of(entry)), *_ls_row(entry)])
    output.table(rows, right=[0, 1, 3], shrink=output.on_screen(5))
    if not any(key in entry.meta for entry in entries):
        output.say(f"none of these entries has {key!r}{metrics.keys_hint(entries)}")


def _cell(value: Any) -> str:
    text = "-" if value is None else output.value_text(_rounded(value))
    return output.fit(text, _MAX_SCORE_WIDTH)


def _rounded(value: Any) -> Any:
    return float(f"{value:.6g}") if isinstance(value, float) else value


@command(
    "log runs/gpt/checkpoints -n 10",
    "log runs/gpt/checkpoints --plot eval_loss",
    "log gpt/best --json | jq .meta",
)
@ref_argument("name")
@click.option(
    "-n", "--limit", type=click.IntRange(0), metavar="N", help="Only the newest N entries."
)
@click.option("--plot", "plot_key", metavar="KEY", help="Draw this number of the meta over steps.")
@json_option
def log(name: str, limit: int | None, plot_key: str | None, as_json: bool) -> None:
    """Show a ref's history, newest first."""
    if as_json and plot_key is not None:
        raise click.UsageError("--plot has no JSON form; --json alone gives each entry's meta")
    store = options.store()
    with _attention_if_warned():
        entries = itertools.islice(api.history(store, name), limit)
        if as_json:
            output.json_lines(entry.to_json() for entry in entries)
            return
        if plot_key is not None:
            from runstow.cli import plot

            plot.show(name, entries, plot_key)
            return
        numbered = enumerate(entries)
        # A page at a time, so that a long history starts printing at once.
        while page := list(itertools.islice(numbered, _ROWS_AT_ONCE)):
            _print_log_page(page, api.id_of(store))


def _print_log_page(page: list[tuple[int, "Move"]], own_store: str) -> None:
    has_hosts = any(entry.store != own_store for _, entry in page)
    has_names = len({entry.name for _, entry in page if entry.hash}) > 1
    rows = [
        _log_row(index, entry, with_host=has_hosts, with_name=has_names) for index, entry in page
    ]
    metas = [_meta_text(entry) for _, entry in page]
    whole = [
        [*row[:-1], " ".join(filter(None, [row[-1], meta]))]
        for row, meta in zip(rows, metas, strict=True)
    ]
    widths = [max(map(len, column)) for column in zip(*whole, strict=True)]
    if not sys.stdout.isatty() or sum(widths) + 2 * (len(widths) - 1) <= output.columns():
        output.table(whole, right=[3], shrink=output.on_screen(4))
        return
    # The screen would cut the metrics off, so they get a line of their own.
    for (place, time, digest, size, notes), meta in zip(rows, metas, strict=True):
        cells = [place.ljust(widths[0]), time, digest.ljust(widths[2]), size.rjust(widths[3])]
        output.table([[*cells, notes]], shrink=4)
        if meta:
            output.table([[" " * widths[0], meta]], shrink=1)


def _log_row(index: int, entry: Entry, *, with_host: bool, with_name: bool) -> list[str]:
    notes = []
    if with_host:
        notes.append(f"[{entry.host}]")
    if entry.expired:
        notes.append("(expired)")
    if entry.op == "tag":
        notes.append("(tag)")
    if entry.meta.get("partial") is True:
        notes.append("(partial)")
    if with_name and entry.name:
        notes.append(entry.name)
    if entry.message:
        notes.append(entry.message)
    content = ["removed", ""]
    if entry.hash:
        content = [f"{entry.hash:.12}", show_size(entry.size or 0)]
    return [f"@{{{index}}}", output.local_time(entry.time), *content, " ".join(notes)]


def _meta_text(entry: Entry) -> str:
    meta = {key: value for key, value in entry.to_json()["meta"].items() if key != "partial"}
    if sys.stdout.isatty():
        meta = {key: _rounded(value) for key, value in meta.items()}
    return output.pairs(meta)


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
