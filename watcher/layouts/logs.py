"""Append logs of JSON lines: the rules that hold for a line, whoever wrote it."""

import functools
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from runstow.store.producers import jsonl
from runstow.store.system import disk
from runstow.store.system.paths import is_within
from runstow.store.system.text import count, shell_word
from runstow.watcher.layouts import loose
from runstow.watcher.layouts.findings import Edit, Finding, Unit, Write, isolated
from runstow.watcher.layouts.view import View
from runstow.watcher.settings import matches

MANIFEST = "manifest.jsonl"
RUN_LOGS = ("metrics.jsonl", "events.jsonl")
_CHECKPOINT = re.compile(r"checkpoint-[0-9]+|checkpoint_step_[0-9]+\.pt")
_MAX_REPORTS = 5
_SEPARATORS = re.compile(rb"\xe2\x80[\xa8\xa9]|\xc2\x85")


def is_log(view: View, path: str) -> bool:
    folder, name = os.path.split(path)
    is_beside = name.endswith("_manifest.jsonl") and f"{folder}/{MANIFEST}" in view.files
    is_shard = name.endswith(".jsonl") and os.path.basename(folder) == "manifests"
    is_named = name in (MANIFEST, *RUN_LOGS) or is_beside or is_shard
    return is_named or (
        bool(view.watch.logs) and matches(view.watch.relative(path), view.watch.logs)
    )


def claim(view: View, free: set[str]) -> set[str]:
    names = free - view.folder.dirs
    candidates = names if view.watch.logs else (n for n in names if n.endswith(".jsonl"))
    return {name for name in candidates if is_log(view, view.folder.at(name))}


def look(view: View, names: set[str]) -> list[Unit]:
    paths = map(view.folder.at, sorted(names))
    return [isolated(path, functools.partial(unit, view, path)) for path in paths]


def unit(view: View, path: str, is_in_dataset: bool = False) -> Unit:
    # A trainer opens its log anew for each append; only the rest of its directory shows it alive.
    is_run_log = os.path.basename(path) != MANIFEST and not path.endswith("_manifest.jsonl")
    is_run_log &= os.path.basename(os.path.dirname(path)) != "manifests"
    version = view.version_of([path])
    if view.memo.recall(f"log:{path}", version):
        log = Log(path, whole_bytes=view.files[path].st_size)
    else:
        log = read(view, path)
        if not (log.findings() or log.tail):
            view.memo.remember(f"log:{path}", version, True)
    was_seen_growing = _was_seen_growing(view, log)
    findings = log.findings()
    roots = [path, view.path] if is_run_log else [path]
    run = _training_run(view) if findings else None
    if run:
        roots.append(run)
        if all(os.path.exists(f"{run}/{name}") for name in ("run_complete.json", "events.jsonl")):
            findings = [_only_reported(finding, "the run is finished") for finding in findings]
    is_declared = matches(view.watch.relative(path), view.watch.logs)
    is_known = run or is_in_dataset or is_declared or was_seen_growing
    if findings and not is_known and (view.is_unattended or _is_in_the_jobs_source(view)):
        findings = _for_an_unknown_writer(view, log, findings)
    length = log.whole_bytes if findings else view.files[path].st_size
    artifacts = [loose.context(view, path, length)] if length else []
    return Unit(roots, findings, artifacts)


def _was_seen_growing(view: View, log: "Log") -> bool:
    """Whether a look ever found it longer than the look before, as a job's appends leave it."""
    status = view.files[log.path]
    key = f"growth:{log.path}"
    inode = f"{status.st_ino}-{disk.birth_ns(log.path)}"  # git's new file may get the old number
    has_grown = False
    earlier = view.memo.recall(key, inode)
    if earlier:
        # A download is seen empty or within a line, and a copy has its mtime set back at its end.
        is_appended = earlier["is_ended"] and 0 < earlier["size"] < status.st_size
        is_set_back = status.st_mtime_ns < earlier["mtime_ns"]
        has_grown = (earlier["has_grown"] or is_appended) and not is_set_back
    seen = {"size": status.st_size, "mtime_ns": status.st_mtime_ns, "is_ended": not log.tail}
    view.memo.remember(key, inode, seen | {"has_grown": has_grown})
    return has_grown


def _is_in_the_jobs_source(view: View) -> bool:
    """Whether `run` was given a directory with a checkout, and this is a folder of that."""
    top = view.job_folder
    if not top or view.path == top:
        return False
    return any(_is_checkout(folder) for folder in _upwards(view.path) if is_within(folder, top))


def _for_an_unknown_writer(view: View, log: "Log", findings: list[Finding]) -> list[Finding]:
    """What is done, unasked, about a file that has a log's name, but may be input or a fixture."""
    if log.is_unended:
        findings = [finding for finding in findings if finding.rule != "log-tail"]
    if not any(map(_is_checkout, _upwards(view.path))):
        return findings
    reports = [_only_reported(finding, "it may be a checkout's own file") for finding in findings]
    for report in reports:
        report.command = f"runstow recover {shell_word(view.path)}"
        report.transient = True
    return reports


def _only_reported(finding: Finding, why: str) -> Finding:
    if not finding.actions:
        return finding
    return Finding(finding.rule, finding.path, f"{why}, so nothing will {finding.summary}")


def as_read_only(finding: Finding) -> Finding:
    """The report that stands for a repair which would change a read-only log."""
    report = _only_reported(finding, "it is read-only")
    report.blocks_resume = finding.blocks_resume
    return report


def _upwards(folder: str) -> Iterator[str]:
    while folder != "/":
        yield folder
        folder = os.path.dirname(folder)


def _is_checkout(folder: str) -> bool:
    return os.path.lexists(f"{folder}/.git")


def _training_run(view: View) -> str | None:
    """The directory, at or above this one and within its watch, that has checkpoints."""
    for folder in _upwards(view.path):
        if not is_within(folder, view.watch.path):
            return None
        if folder != view.path and _is_checkout(folder):
            return None  # its subfolders hold source, whatever was trained at its top
        inside = [*disk.list_names(folder), *disk.list_names(f"{folder}/checkpoints")]
        if any(map(_CHECKPOINT.fullmatch, inside)):
            return folder
        if _is_checkout(folder):
            return None
    return None


@dataclass
class Log:
    path: str
    whole_bytes: int = 0
    reports: list[Finding] = field(default_factory=list)
    tail: jsonl.Line | None = None
    broken: list[int] = field(default_factory=list)  # numbers of lines that a rewrite mends
    has_separators: bool = False
    is_read_only: bool = False
    has_other_links: bool = False

    @property
    def is_unended(self) -> bool:
        """Whether its last record is whole, and lacks only the newline."""
        return self.tail is not None and self.tail.kept == self.tail.raw + b"\n"

    def findings(self) -> list[Finding]:
        if self.reports:
            return self.reports
        return [*self.tail_findings(), *([self.rewriting()] if self.broken else [])]

    def tail_findings(self) -> list[Finding]:
        if self.tail is None:
            return []
        if self.is_unended and self.is_read_only:
            return []  # no append will be glued to it
        offset, rest = self.tail.tail_edit()
        summary = f"cut a torn tail at line {self.tail.number}"
        if self.is_unended:
            summary = "end its last record"
        edit = Edit(self.path, offset, lambda: [rest])
        finding = Finding("log-tail", self.path, summary, [edit], "mend", blocks_resume=True)
        if self.has_other_links:
            # The executor replaces it by a mended copy, which would lose a waking writer's append.
            finding.wait = "clear"
            finding.summary += ", in a copy, as it has other hard links"
        return [as_read_only(finding) if self.is_read_only else finding]

    def rewriting(self) -> Finding:
        summary = f"rewrite {count(len(self.broken), 'line')} as whole records"
        summary += f", from line {self.broken[0]}"
        finding = Finding("log-lines", self.path, summary, [self.rewrite()], blocks_resume=True)
        return as_read_only(finding) if self.is_read_only else finding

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


def read(view: View, path: str, visit: Callable[[Any, int], bool] = lambda *_: False) -> Log:
    """Read as much as was there when the view was listed, and pass each record to `visit`.

    `visit` returns True if the log's writer splits lines as `str.splitlines` does.
    """
    status = view.files[path]
    log = Log(path, is_read_only=not status.st_mode & 0o222, has_other_links=status.st_nlink > 1)
    size = status.st_size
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
