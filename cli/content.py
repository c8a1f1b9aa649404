"""The commands `put`, `resolve`, `cat` and `get`."""

import sys
from pathlib import Path
from typing import Any

import click

from runstow.cli import options, output
from runstow.cli.options import command, json_option, ref_argument


@command("put model.safetensors --ref gpt/best --meta step=1200", "put results/ --from data/tokens")
@click.argument("path", type=options.PATH)
@click.option("--ref", metavar="NAME", shell_complete=options.complete_ref, help="The ref to move.")
@options.message_option
@options.meta_option
@click.option("--from", "inputs", metavar="SPEC", multiple=True, help="What it was made from.")
@click.option("--name", help="The file name that resolve gives it.")
@click.option(
    "-L",
    "--follow-links",
    is_flag=True,
    help="Store what a directory's symlinks lead to, as for a Hugging Face cache.",
)
@json_option
def put(
    path: str,
    ref: str | None,
    message: str,
    meta: tuple[tuple[str, Any], ...],
    inputs: tuple[str, ...],
    name: str | None,
    follow_links: bool,
    as_json: bool,
) -> None:
    """Store a file, a directory or stdin (-); print the hash.

    Once the hash is printed, the content survives a kill or a power cut. Without --ref it is kept
    until `runstow rm HASH`.
    """
    if path == "-" and sys.stdin is None:
        raise click.UsageError("stdin is closed")
    source = sys.stdin.buffer if path == "-" else path
    with output.progress_bar("storing"):
        digest = options.store().put(
            source,
            ref,
            message=message,
            meta=dict(meta),
            name=name,
            made_from=inputs,
            follow_links=follow_links,
        )
    if as_json:
        output.json_lines([{"hash": digest, "ref": ref}])
    else:
        output.line(digest)


@command(
    "resolve gpt/best",
    "resolve 'runs/gpt/checkpoints@{step=1200}'",
    "resolve 9f2c41d7//config.json",
)
@ref_argument("spec")
@click.option("--hash", "hash_only", is_flag=True, help="Print the hash instead.")
@click.option("--verify", is_flag=True, help="Hash every byte first.")
@json_option
def resolve(spec: str, hash_only: bool, verify: bool, as_json: bool) -> None:
    """Print a read-only local path for SPEC.

    \b
    SPEC is a ref, a hash, or 8 or more of its first digits. Also:
      NAME@{2}           two moves ago
      NAME@{3h ago}      as it was then; or @{2026-01-05 14:00}
      NAME@{step=1200}   the newest entry with that meta value
      SPEC//sub/path     inside a directory
    The path stays valid for gc's grace period, 24 hours.
    """
    store = options.store()
    if hash_only and not verify:
        result = {"hash": store.hash(spec)}
    else:
        path = store.resolve(spec, verify=verify)
        result = {"hash": _hash_in(path)}
        if not hash_only:
            result["path"] = str(path)
    if as_json:
        output.json_lines([result])
    else:
        output.path(result["hash" if hash_only else "path"])


def _hash_in(path: Path) -> str:
    """The hash of a resolved path. Asking the store again could meet a ref that has moved on."""
    is_view = len(path.parent.name) == 64  # else it is the blob itself, in a read-only store
    return path.parent.name if is_view else path.name


@command("cat runs/gpt/metrics.csv | tail")
@ref_argument("spec")
def cat(spec: str) -> None:
    """Write a file's verified bytes to stdout."""
    options.store().cat(spec, sys.stdout.buffer)


@command("get 'gpt/best@{1}' previous.safetensors")
@ref_argument("spec")
@click.argument("destination", metavar="DEST", type=options.PATH)
@click.option("-f", "--force", is_flag=True, help="Replace an existing file.")
def get(spec: str, destination: str, force: bool) -> None:
    """Make a verified, writable copy at DEST."""
    with output.progress_bar("copying"):
        options.store().get(spec, destination, overwrite=force)
