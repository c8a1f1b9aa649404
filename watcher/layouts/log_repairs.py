"""What is wrong with the lines of one append log, and the repairs for that, whoever wrote it."""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from runstow.store.producers import jsonl
from runstow.store.system import disk
from runstow.store.system.text import count
from runstow.watcher.layouts.findings import Edit, Finding, Write

_MAX_REPORTS = 5
_WRITE_BITS = 0o222
# U+2028, U+2029 and U+0085 are legal in a JSON string, but `str.splitlines` splits there.
_SEPARATORS = re.compile(rb"\xe2\x80[\xa8\xa9]|\xc2\x85")


class Faults(NamedTuple):
    """What is wrong with the lines of a log, apart from a torn tail."""

    problems: tuple[str, ...] = ()  # of the first few that can't be mended
    rewrite_count: int = 0
    first_to_rewrite: int = 0


@dataclass
class Log:
    """What reading a log has shown. It is read as far as it went when it was listed."""

    path: str
    size_bytes: int = 0  # as it was listed
    whole_bytes: int = 0  # up to the end of its last whole line
    faults: Faults = field(default_factory=Faults)
    conflicts: list[Finding] = field(default_factory=list)  # between its rows
    tail: jsonl.Line | None = None  # its last line, if that needs mending
    has_separators: bool = False
    is_read_only: bool = False
    has_other_links: bool = False

    @classmethod
    def unread(cls, path: str, status: os.stat_result) -> "Log":
        is_read_only = not status.st_mode & _WRITE_BITS
        has_other_links = status.st_nlink > 1
        return cls(path, status.st_size, is_read_only=is_read_only, has_other_links=has_other_links)

    def add(self, stretch: jsonl.Stretch, *, escape_separators: bool = False) -> None:
        """Take in the next lines. Only a single line can have its separators escaped."""
        end = stretch.offset + len(stretch.raw)
        if stretch.raw.endswith(b"\n") and end <= self.size_bytes:
            self.whole_bytes = end
        if isinstance(stretch, jsonl.GoodLines):
            return
        line = stretch
        if line.problem and len(self.faults.problems) < _MAX_REPORTS:
            problem = f"line {line.number} is damaged: {line.problem}"
            self.faults = self.faults._replace(problems=(*self.faults.problems, problem))
        self.has_separators |= escape_separators
        if escape_separators or (line.mended is not None and not line.is_tail):
            self.faults = self.faults._replace(
                rewrite_count=self.faults.rewrite_count + 1,
                first_to_rewrite=self.faults.first_to_rewrite or line.number,
            )
        if line.mended is not None and line.is_tail:
            self.tail = line

    @property
    def reports(self) -> list[Finding]:
        """While there is one, nothing is repaired."""
        bad_lines = [
            Finding("bad-line", self.path, problem, blocks_resume=True)
            for problem in self.faults.problems
        ]
        return bad_lines + self.conflicts

    @property
    def is_unended(self) -> bool:
        """Whether its last record is whole, and lacks only the newline."""
        return self.tail is not None and self.tail.kept == self.tail.raw + b"\n"

    def findings(self) -> list[Finding]:
        """Its reports, or if there are none, its repairs."""
        if self.reports:
            return self.reports
        return self.tail_findings() + self.line_findings()

    def tail_findings(self) -> list[Finding]:
        """The repair of its last line, if that needs one."""
        if self.tail is None:
            return []
        if self.is_unended and self.is_read_only:
            return []  # No append will be glued to it.
        if self.is_unended:
            summary = "end its last record"
        else:
            summary = f"cut a torn tail at line {self.tail.number}"
        offset, rest = self.tail.tail_edit()
        edit = Edit(self.path, offset, blocks=lambda: [rest])
        finding = Finding(
            "log-tail", self.path, summary, actions=[edit], wait="mend", blocks_resume=True
        )
        if self.has_other_links:
            # The executor replaces it by a mended copy, which would lose a waking writer's append.
            finding.wait = "clear"
            finding.summary += ", in a copy, as it has other hard links"
        return [self._unless_read_only(finding)]

    def line_findings(self) -> list[Finding]:
        """The repair of the lines before its tail, if any need one."""
        if not self.faults.rewrite_count:
            return []
        lines = count(self.faults.rewrite_count, "line")
        summary = f"rewrite {lines} as whole records, from line {self.faults.first_to_rewrite}"
        finding = Finding(
            "log-lines", self.path, summary, actions=[self.rewrite()], blocks_resume=True
        )
        return [self._unless_read_only(finding)]

    def _unless_read_only(self, finding: Finding) -> Finding:
        return as_read_only(finding) if self.is_read_only else finding

    def lines(self) -> Iterator[tuple[Any, bytes]]:
        """The log as it should be: each record with its line. A blank line has no record."""
        for line in jsonl.read(self.path):
            for record, text in line.parts():
                if self.has_separators:
                    text = _SEPARATORS.sub(_as_json_escape, text)
                yield record, text

    def rewrite(self, drop: Callable[[Any], bool] | None = None) -> Write:
        """The action that writes the log as it should be, without the records to `drop`."""

        def kept_lines() -> Iterator[bytes]:
            for record, text in self.lines():
                if drop is None or not drop(record):
                    yield text

        return writing(self.path, kept_lines, self.whole_bytes)


def _as_json_escape(match: re.Match[bytes]) -> bytes:
    return b"\\u%04x" % ord(match.group().decode())


def has_separators(text: bytes) -> bool:
    return not text.isascii() and _SEPARATORS.search(text) is not None


def writing(path: str, lines: Callable[[], Iterator[bytes]], size_bytes: int) -> Write:
    """The action that writes a file of lines, gathered into blocks."""

    def produce(sink: disk.Sink) -> None:
        buffer = bytearray()
        for line in lines():
            buffer += line
            if len(buffer) >= disk.BLOCK_BYTES:
                sink.write(bytes(buffer))
                buffer.clear()
        sink.write(buffer)

    return Write(path, produce, size_bytes)


def as_report(finding: Finding, why: str) -> Finding:
    """The report that stands for a repair which is not made. A report stays as it is."""
    if not finding.actions:
        return finding
    return Finding(finding.rule, finding.path, f"{why}, so nothing will {finding.summary}")


def as_read_only(finding: Finding) -> Finding:
    """The report that stands for a repair which would change a read-only log."""
    report = as_report(finding, "it is read-only")
    report.blocks_resume = finding.blocks_resume
    return report
