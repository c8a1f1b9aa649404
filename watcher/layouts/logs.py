"""Append logs of JSON lines: the rules that hold for a line, whoever wrote it."""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from runstow.store import disk
from runstow.store.names import is_within
from runstow.store.runs import jsonl
from runstow.store.text import count
from runstow.watcher.findings import Edit, Finding, Unit, Write
from runstow.watcher.layouts import loose
from runstow.watcher.settings import matches
from runstow.watcher.site import Site

MANIFEST = "manifest.jsonl"
RUN_LOGS = ("metrics.jsonl", "events.jsonl")
_CHECKPOINT = re.compile(r"checkpoint-[0-9]+|checkpoint_step_[0-9]+\.pt")
_MAX_REPORTS = 5
_SEPARATORS = re.compile(rb"\xe2\x80[\xa8\xa9]|\xc2\x85")


def is_log(site: Site, path: str) -> bool:
    folder, name = os.path.split(path)
    is_beside = name.endswith("_manifest.jsonl") and f"{folder}/{MANIFEST}" in site.files
    is_shard = name.endswith(".jsonl") and os.path.basename(folder) == "manifests"
    is_named = name in (MANIFEST, *RUN_LOGS) or is_beside or is_shard
    return is_named or (
        bool(site.watch.logs) and matches(site.watch.relative(path), site.watch.logs)
    )


def claim(site: Site, free: set[str]) -> set[str]:
    names = free - site.folder.dirs
    candidates = names if site.watch.logs else (n for n in names if n.endswith(".jsonl"))
    return {name for name in candidates if is_log(site, site.folder.at(name))}


def look(site: Site, names: set[str]) -> list[Unit]:
    return [unit(site, site.folder.at(name)) for name in sorted(names)]


def unit(site: Site, path: str) -> Unit:
    # A trainer opens its log anew for each append; only the rest of its directory shows it alive.
    is_run_log = os.path.basename(path) != MANIFEST and not path.endswith("_manifest.jsonl")
    is_run_log &= os.path.basename(os.path.dirname(path)) != "manifests"
    version = site.version_of([path])
    if site.recall(f"log:{path}", version):
        log = Log(path, whole_bytes=site.files[path].st_size)
    else:
        log = read(site, path)
        if not log.findings():
            site.remember(f"log:{path}", version, True)
    artifacts = [loose.context(site, path, log.whole_bytes)] if log.whole_bytes else []
    findings, roots = log.findings(), [path, site.path] if is_run_log else [path]
    if findings and (run := _training_run(site)):
        roots.append(run)
        is_finished = all(
            os.path.exists(f"{run}/{name}") for name in ("run_complete.json", "events.jsonl")
        )
        for finding in (finding for finding in findings if is_finished and finding.actions):
            finding.actions, finding.blocks_resume = [], False
            finding.summary = f"the run is finished, so nothing will {finding.summary}"
    return Unit(roots, findings, artifacts)


def _training_run(site: Site) -> str | None:
    """The directory, at or above the site and within its watch, that has checkpoints."""
    folder = site.path
    while is_within(folder, site.watch.path) and folder != "/":
        inside = [*disk.list_names(folder), *disk.list_names(f"{folder}/checkpoints")]
        if any(map(_CHECKPOINT.fullmatch, inside)):
            return folder
        folder = os.path.dirname(folder)
    return None


@dataclass
class Log:
    path: str
    whole_bytes: int = 0
    reports: list[Finding] = field(default_factory=list)
    tail: jsonl.Line | None = None
    broken: list[int] = field(default_factory=list)  # numbers of lines that a rewrite mends
    has_separators: bool = False

    def findings(self) -> list[Finding]:
        if self.reports:
            return self.reports
        return [*self.tail_findings(), *([self.rewriting()] if self.broken else [])]

    def tail_findings(self) -> list[Finding]:
        if self.tail is None:
            return []
        line, (offset, rest) = self.tail, self.tail.tail_edit()
        is_whole = offset == line.offset + len(line.raw)
        summary = "end its last record" if is_whole else f"cut a torn tail at line {line.number}"
        edit = Edit(self.path, offset, lambda: [rest])
        return [Finding("log-tail", self.path, summary, [edit], "mend", blocks_resume=True)]

    def rewriting(self) -> Finding:
        summary = f"rewrite {count(len(self.broken), 'line')} as whole records"
        summary += f", from line {self.broken[0]}"
        return Finding("log-lines", self.path, summary, [self.rewrite()], blocks_resume=True)

    def lines(self, drop: Callable[[Any], bool] = lambda _: False) -> Iterator[tuple[Any, bytes]]:
        """The log as it should be: each record with its line. A blank line has no record."""
        for line in jsonl.read(self.path):
            for value, text in line.parts():
                if not drop(value):
                    yield value, _SEPARATORS.sub(_escape, text) if self.has_separators else text

    def rewrite(self, drop: Callable[[Any], bool] = lambda _: False) -> Write:
        return writing(self.path, lambda: (text for _, text in self.lines(drop)), self.whole_bytes)


def _escape(match: re.Match[bytes]) -> bytes:
    return b"\\u%04x" % ord(match[0].decode())


def writing(path: str, lines: Callable[[], Iterator[bytes]], size_bytes: int) -> Write:
    def produce(sink: disk.Sink) -> None:
        buffer = bytearray()
        for line in lines():
            buffer += line
            if len(buffer) >= disk.BLOCK_BYTES:
                sink.write(bytes(buffer))
                buffer.clear()
        sink.write(buffer)

    return Write(path, produce, size_bytes)


def read(site: Site, path: str, visit: Callable[[Any, int], bool] = lambda *_: False) -> Log:
    """Read as much as was there when the site was listed, and pass each record to `visit`.

    `visit` returns True if the log's writer splits lines as `str.splitlines` does.
    """
    log, size = Log(path), site.files[path].st_size
    for line in jsonl.read(path):
        if line.offset >= size:
            break
        if line.problem and len(log.reports) < _MAX_REPORTS:
            summary = f"line {line.number} is damaged: {line.problem}"
            log.reports.append(Finding("bad-line", path, summary, blocks_resume=True))
        splits = [visit(value, line.number) for value in line.values]
        has_separators = any(splits) and _SEPARATORS.search(line.raw)
        log.has_separators |= bool(has_separators)
        if has_separators or (line.mended is not None and not line.is_tail):
            log.broken.append(line.number)
        if not line.is_tail:
            log.whole_bytes = min(size, line.offset + len(line.raw))
        elif line.mended is not None:
            log.tail = line
    return log
