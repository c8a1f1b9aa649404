"""The runs in `status`, as text: a table, and below it a few lines for each run that needs them."""

import itertools
import os
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from runstow.cli import output
from runstow.store.system.text import count, printable, shell_word, show_duration
from runstow.watcher.agent.job_status import JobDetails
from runstow.watcher.agent.run_status import RunStatus
from runstow.watcher.recovery.outcomes import shortened
from runstow.watcher.recovery.snapshots import left_out

_MAX_UNEVENTFUL_RUNS = 30
_MAX_GROUPS = 3  # of one run's findings, in one section
_MAX_RESULT_WIDTH = 20

# A finding or a repair, with `path`, `text`, and perhaps `rule` and `command`.
_Item = dict[str, Any]


class RunPrinter:
    """Prints the runs. With `everything`, it hides no run, and groups no findings."""

    def __init__(self, now: float, *, everything: bool) -> None:
        self._now = now
        self._everything = everything

    def print(self, runs: list[RunStatus], problems: list[str]) -> None:
        """What needs attention comes last, where it stays on the screen."""
        shown = runs if self._everything else _without_older(runs)
        self._print_table(shown, len(runs) - len(shown))
        self._print_jobs(shown)
        self._print_notes(shown)
        self._print_deaths([run for run in runs if run["job"] == "died"])
        self._print_waiting([run for run in runs if run["waiting"]])
        self._print_dismissed([run for run in runs if run["dismissed"]])
        self._print_attention([run for run in runs if run["attention"]], problems)

    def _ago(self, moment: float) -> str:
        return f"{show_duration(self._now - moment)} ago"

    def _print_table(self, runs: list[RunStatus], older: int) -> None:
        if not runs:
            return
        rows = [["RUN", "STATE", "JOB", "NEWEST STORED", "", "REPAIRS"]]
        rows += [self._row(run) for run in runs]
        output.line()
        output.table(rows, right=[4, 5], shrink=0)
        if older:
            output.line(f"and {count(older, 'older run')}, all ok; --all lists them")
        if any(run["gone"] for run in runs):
            output.line("`runstow restore RUN` brings back a run that is gone")

    def _row(self, run: RunStatus) -> list[str]:
        what = "-" if run["stored"] else "nothing"
        when = ""
        newest = run["newest"]
        snapshot = run["snapshot"]
        if newest and snapshot and "step" in snapshot["meta"] and "step" not in newest["meta"]:
            newest = snapshot
        if newest:
            is_snapshot = newest == snapshot and "step" not in newest["meta"]
            what = "snapshot" if is_snapshot else _describe_result(newest, run["name"])
            when = self._ago(datetime.fromisoformat(newest["time"]).timestamp())
        return [run["name"], _state_of(run), run["job"] or "-", what, when, str(run["repairs"])]

    def _print_jobs(self, runs: list[RunStatus]) -> None:
        """Those that did not die, a line each."""
        rows = []
        for run in runs:
            details = run["job_details"]
            if details and run["job"] != "died":
                name = output.fit(printable(run["name"]), output.columns() // 3, keep_end=True)
                when = self._state_and_time(run["job"], details)
                rows.append([f"  {name}", when, details["command"] or ""])
        if rows:
            _title("Jobs")
            output.table(rows, shrink=2)

    def _state_and_time(self, state: str | None, details: JobDetails) -> str:
        started = details["started"]
        if state == "running":
            return f"running for {show_duration(self._now - started)}" if started else "running"
        if details["ended"]:
            return f"{state or 'ended'} {self._ago(details['ended'])}"
        return f"{state or 'ended'}, begun {self._ago(started or 0)}"

    def _print_notes(self, runs: list[RunStatus]) -> None:
        notes = [f"{run['name']}: {note}" for run in runs for note in self._notes_on(run)]
        if notes:
            _title("Notes")
        for note in notes:
            output.paragraph(note, indent=2)

    def _notes_on(self, run: RunStatus) -> Iterator[str]:
        nan_weights = run["nan_weights"]
        if nan_weights:
            step = nan_weights["step"]
            where = f"in {nan_weights['checkpoint']}" if step is None else f"from step {step} on"
            yield f"its weights have NaN {where}"
        yield from self._notes_on_partial_layers(run)
        if run["left_out"] and run["snapshot"]:
            yield f"not in its snapshot: {left_out.describe(run['left_out'])}"

    def _notes_on_partial_layers(self, run: RunStatus) -> Iterator[str]:
        layers = run["partial"]
        if len(layers) > 1 and not self._everything:
            shortest = min(layers, key=lambda layer: layer["rows"])
            yield f"{len(layers):,} layers are partial; the shortest has {_rows_of(shortest)}"
            return
        for layer in layers:
            yield f"{shortened(layer['ref'], run['name'])} is partial, with {_rows_of(layer)}"

    def _print_deaths(self, runs: list[RunStatus]) -> None:
        if runs:
            _title("Died")
        for run in runs:
            details = run["job_details"]
            assert details is not None
            text = f"{run['name']}: {self._state_and_time('died', details)}"
            if details["why"]:
                text += f" ({details['why']})"
            if details["step"] is not None:
                text += f"; step {details['step']} is stored"
            output.paragraph(text, indent=2)
            if details["command"]:
                command = printable(f"    command: {details['command']}")
                output.line(output.fit(command, output.columns()))
            repairs = [{**repair, "text": repair["summary"]} for repair in details["repairs"]]
            self._print_items(run, repairs, prefix="repaired ")
            if not repairs:
                output.line(f"    {'not repaired yet' if run['waiting'] else 'no repair was made'}")

    def _print_waiting(self, runs: list[RunStatus]) -> None:
        if runs:
            _title("Waiting")
        for run in runs:
            output.line(f"  {run['name']}")
            self._print_items(run, run["waiting"])

    def _print_dismissed(self, runs: list[RunStatus]) -> None:
        if not runs:
            return
        if not self._everything:
            findings = count(sum(len(run["dismissed"]) for run in runs), "finding")
            output.line()
            output.line(f"Dismissed: {findings} in {count(len(runs), 'run')}; --all lists them")
            return
        _title("Dismissed")
        for run in runs:
            output.line(f"  {run['name']}")
            self._print_items(run, run["dismissed"])
            output.line(f"    $ {_dismiss_command(run['dismissed'])} --undo")

    def _print_attention(self, runs: list[RunStatus], problems: list[str]) -> None:
        if runs or problems:
            _title("Needs attention")
        for problem in problems:
            output.paragraph(problem, indent=2)
        for run in runs:
            output.line(f"  {run['name']}")
            self._print_items(run, run["attention"])
            # Damage in the store has no rule: it is no finding about the run's files.
            findings = [item for item in run["attention"] if "rule" in item]
            if findings:
                output.line(f"    $ {_dismiss_command(findings)}")

    def _print_items(self, run: RunStatus, items: list[_Item], prefix: str = "") -> None:
        """The first of each rule stands for the rest. A command that repeats is printed once."""
        groups = [[item] for item in items] if self._everything else _by_rule(items)
        shown = groups if self._everything else groups[:_MAX_GROUPS]
        next_commands = [group[0].get("command") for group in shown[1:]]
        for group, next_command in itertools.zip_longest(shown, next_commands):
            first = group[0]
            text = first["text"]
            if first["path"] != run["path"]:
                text = f"{shortened(first['path'], run['path'])}: {text}"
            if len(group) > 1:
                text += f"; and {len(group) - 1:,} more like it"
            output.paragraph(prefix + text, indent=4)
            command = first.get("command")
            if command and command != next_command:
                output.line(f"    $ {command}")
        others = len(items) - sum(map(len, shown))
        if others:
            output.line(f"    and {count(others, 'other')}; --all lists them")


def _title(text: str) -> None:
    output.line()
    output.line(f"{text}:")


def _without_older(runs: list[RunStatus]) -> list[RunStatus]:
    uneventful = [run for run in runs if _is_uneventful(run)]
    uneventful.sort(key=lambda run: -(run["written"] or run["checked"]))
    hidden = {(run["name"], run["path"]) for run in uneventful[_MAX_UNEVENTFUL_RUNS:]}
    return [run for run in runs if (run["name"], run["path"]) not in hidden]


def _is_uneventful(run: RunStatus) -> bool:
    if run["state"] != "ok" or run["job"] in ("running", "died") or not run["stored"]:
        return False
    return not (run["repairs"] or run["nan_weights"] or run["partial"])


def _state_of(run: RunStatus) -> str:
    """Where the JSON says `ok`, the table has words for what is not."""
    if run["gone"]:
        return "gone"
    if run["state"] == "ok" and not run["stored"]:
        return "not stored"
    return run["state"]


def _describe_result(entry: dict[str, Any], run_name: str) -> str:
    meta = entry["meta"]
    if "step" in meta:
        return f"step {meta['step']}"
    if meta.get("partial") is True and "rows" in meta:
        return _rows_of(meta)
    name = entry["ref"].removeprefix(run_name).lstrip("/")
    return output.fit(name or entry["hash"][:12], _MAX_RESULT_WIDTH, keep_end=True)


def _rows_of(layer: dict[str, Any]) -> str:
    if layer.get("rows_expected") is None:
        return f"{layer['rows']} rows"
    return f"{layer['rows']} of {layer['rows_expected']} rows"


def _by_rule(items: list[_Item]) -> list[list[_Item]]:
    groups: dict[str, list[_Item]] = {}
    for item in items:
        groups.setdefault(item.get("rule", ""), []).append(item)
    return list(groups.values())


def _dismiss_command(findings: list[_Item]) -> str:
    around = os.path.commonpath([item["path"] for item in findings])
    return f"runstow dismiss {shell_word(around)}"
