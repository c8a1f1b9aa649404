"""The `sample-tokens` command."""

from typing import Any

import click

from runstow.cli import options, output
from runstow.cli.options import command


@command(
    "sample-tokens --tokenized-path tokenized --output-path sampled --ref data/sampled",
    name="sample-tokens",
    context_settings={"show_default": True},
)
@click.option(
    "--tokenized-path",
    default="data_tokenized_bpe_65k",
    metavar="DIR-OR-SPEC",
    help="A folder for each task, and tokenizer_info.json.",
)
@click.option(
    "--output-path",
    default="/dev/shm/sampled",
    metavar="DIR",
    help="Replaced whole, or not at all.",
)
@click.option(
    "--prefix-config-path",
    default="prefix_config.yaml",
    metavar="FILE",
    help="max_per_file, repeat and long_context, by task prefix.",
)
@click.option("--seed", type=click.IntRange(0), default=0)
@click.option("--epochs", type=click.IntRange(1, 100_000), default=10)
@click.option("--context-size", type=click.IntRange(1, 1 << 62), default=4097)
@click.option("--min-resp-length", type=click.IntRange(0, 1 << 62), default=2)
@click.option(
    "--ref", metavar="NAME", help="Store the result, and answer the same request from the store."
)
def sample_tokens(**settings: Any) -> None:
    """Sample epochs of indexes over tokenized tasks."""
    from runstow.store.writers import sampler

    with output.progress_bar("sampling"):
        result = sampler.sample_tokens(store=options.store(), **settings)
    for text in result.report.splitlines():
        output.line(text)
    if result.was_stored:
        output.say(f"taken from the store: {result.hash}")
    elif result.hash:
        output.say(f"stored: {result.hash}")
