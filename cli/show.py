"""The command `show`."""

from typing import Any

import click

from runstow.cli import options, output
from runstow.cli.options import command, json_option, ref_argument
from runstow.store.system.text import count, show_size


@command("show runs/gpt/checkpoints", "show gpt/best --check")
@ref_argument("spec")
@click.option(
    "--check", is_flag=True, help="Read all values, and find NaN, infinite and all-zero tensors."
)
@json_option
def show(spec: str, check: bool, as_json: bool) -> None:
    """Show a file's tensors and fields, or a tree's listing."""
    shown = options.store().show(spec, check=check)
    if as_json:
        output.json_lines([shown])
    else:
        _print_summary(shown)
        _print_contents(shown)
    output.finish(shown["problems"])
    if check and not as_json:
        _report_check(shown)


def _print_summary(shown: dict[str, Any]) -> None:
    facts = [shown.get("format") or shown["kind"], show_size(shown["size"])]
    if shown.get("format"):
        facts.append(count(len(shown["tensors"]), "tensor"))
    if "rows" in shown:
        facts.append(count(shown["rows"], "row"))
    output.line(f"{shown['name'] or '(no name)'}: {', '.join(facts)}")
    output.line(f"hash  {shown['hash']}")
    if shown["meta"]:
        output.line(output.fit(f"meta  {output.pairs(shown['meta'])}", 4 * output.columns()))
    for source in shown["from"]:
        output.line(f"from  {source['hash'][:12]}  {source['spec']}")


def _print_contents(shown: dict[str, Any]) -> None:
    """Print a file's fields and tensors or a tree's listing, and then what was not read."""
    fields = []
    for name, value in shown.get("fields", {}).items():
        if value is not None:
            fields.append((output.fit(name, 36), output.value_text(value)[:199]))
    if fields:
        output.line()
        output.table(fields, shrink=1)
    if shown.get("tensors"):
        output.line()
        output.table(map(_tensor_row, shown["tensors"]), right=[3], shrink=output.on_screen(0))
    if shown.get("entries"):
        output.line()
        output.table(map(_entry_row, shown["entries"]), right=[1])
    if shown.get("unread"):
        output.line()
        output.line(f"not read: {output.fit('; '.join(shown['unread']), 300)}")


def _tensor_row(tensor: dict[str, Any]) -> tuple[str, ...]:
    return tensor["name"], tensor["dtype"], output.shape(tensor["shape"]), show_size(tensor["size"])


def _entry_row(entry: dict[str, Any]) -> tuple[str, ...]:
    path = entry["path"]
    if entry["type"] == "link":
        path += f" -> {entry.get('target')}"
    elif entry["type"] == "tree":
        path += "/"
    return entry.get("hash", "link")[:12], show_size(entry.get("size", 0)), path


def _report_check(shown: dict[str, Any]) -> None:
    """Say that the check found nothing, and name what it could not look into."""
    checked = count(shown.get("checked", 0), "tensor")
    output.say(f"checked {checked}: none has NaN or infinite values, or only zeros")
    unchecked = [tensor["name"] for tensor in shown.get("tensors", ()) if "nan" not in tensor]
    for name, value in shown.get("fields", {}).items():
        # An object that is not plain data is listed as "<its class and a digest>".
        if isinstance(value, str) and value.startswith("<"):
            unchecked.append(name)
    if unchecked:
        output.say(f"not checked: {output.fit(', '.join(unchecked), 300)}")
