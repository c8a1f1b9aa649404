"""push, pull and remote."""

import dataclasses

import click

from runstow.cli import options, output
from runstow.cli.options import command, json_option, ref_argument
from runstow.store import pushing
from runstow.store.pushing import Transferred
from runstow.store.system.text import count, show_size


def _print(verb: str, result: Transferred, *, as_json: bool) -> None:
    if as_json:
        output.json_lines([dataclasses.asdict(result)])
    else:
        objects = f"{count(result.objects, 'object')} ({show_size(result.bytes)})"
        output.line(f"{verb} {objects} and {count(result.records, 'record')}")
    output.finish(result.problems)


@command("push s3://bucket/runstow", "push file:///mnt/shared/store runs/gpt")
@click.argument("url", required=False)
@ref_argument("prefix", default="")
@json_option
def push(url: str | None, prefix: str, as_json: bool) -> None:
    """Copy refs and content to object storage or another store.

    URL is s3://, gs://, az://, file:// or a path; by default, the configured remote. Credentials
    come from AWS_ACCESS_KEY_ID and its like, or the machine's role, and not from ~/.aws. Set
    AWS_REGION unless the bucket is in us-east-1.
    """
    with output.progress_bar("pushing"):
        result = options.store().push(url, prefix)
    _print("pushed", result, as_json=as_json)


@command("pull s3://bucket/runstow runs/gpt", "pull s3://bucket/runstow --refs-only")
@click.argument("url", required=False)
@ref_argument("prefix", default="")
@click.option("--refs-only", is_flag=True, help="Fetch content later, when it is asked for.")
@json_option
def pull(url: str | None, prefix: str, refs_only: bool, as_json: bool) -> None:
    """Copy refs and content from object storage or another store."""
    with output.progress_bar("pulling"):
        result = options.store().pull(url, prefix, refs_only=refs_only)
    _print("pulled", result, as_json=as_json)


@command("remote s3://bucket/runstow", "remote --unset")
@click.argument("url", required=False)
@click.option("--unset", is_flag=True, help="Forget it.")
def remote(url: str | None, unset: bool) -> None:
    """Show or set the remote that is pushed to and fetched from.

    A running agent or `run` follows the change. For a path, this also accepts the store that is
    there now, or a new one, in place of the one that was. $RUNSTOW_REMOTE overrides what is
    recorded here.
    """
    if url and unset:
        raise click.UsageError("give a URL or --unset, not both")
    if url or unset:
        pushing.choose(options.repository(), url)
        return
    found = pushing.configured(options.repository())
    if found:
        pushing.require_no_secret(found)
        output.line(found)
    else:
        output.say("no remote is configured")
