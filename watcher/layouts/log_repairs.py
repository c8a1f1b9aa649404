"""What is wrong with the lines of one append log, and the repairs for that, whoever wrote it."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from runstow.store.producers import jsonl
from runstow.store.system import disk
from runstow.store.system.text import count
from runstow.watcher.layouts.findings import Edit, Finding, Write
from runstow.watcher.layouts.view import View

_MAX_REPORTS = 5
_WRITE_BITS = 0o222
# U+2028, U+2029 and U+0085 are legal in a JSON string, but `str.splitlines` splits there.
_SEPARATORS = re.compile(rb"\xe2\x80[\xa8\xa9]|\xc2\x85")


@dataclass
class Log:
    """What reading a log has shown."""

    path: str
    whole_bytes: int = 0  # up to the end of its last whole line
    reports: list[Finding] = field(default_factory=list)  # while there is one, nothing is repaired
    tail: jsonl.Line | None = None  # its last line, if that needs mending
    lines_to_rewrite: list[int] = field(default_factory=list)  # by number
    has_separators: bool = False
    is_read_only: bool = False
    has_other_links: bool = False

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
        numbers = self.lines_to_rewrite
        if not numbers:
            return []
        summary = f"rewrite {count(len(numbers), 'line')} as whole records, from line {numbers[0]}"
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


def read(view: View, path: str, visit: Callable[[Any, int], bool] | None = None) -> Log:
    """Read as much of a log as was there when the view was listed.

    `visit` gets each record with its line's number. It returns True if that record's writer splits
    lines as `str.splitlines` does, so that separators in the line must be escaped.
    """
    status = view.files[path]
    size_bytes = status.st_size
    log = Log(
        path, is_read_only=not status.st_mode & _WRITE_BITS, has_other_links=status.st_nlink > 1
    )
    for line in jsonl.read(path):
        if line.offset >= size_bytes:
            break
        if line.problem and len(log.reports) < _MAX_REPORTS:
            summary = f"line {line.number} is damaged: {line.problem}"
            log.reports.append(Finding("bad-line", path, summary, blocks_resume=True))
        writer_splits = False
        if visit:
            for record in line.values:
                writer_splits |= visit(record, line.number)
        if writer_splits and _SEPARATORS.search(line.raw):
            log.has_separators = True
            log.lines_to_rewrite.append(line.number)
        elif line.mended is not None and not line.is_tail:
            log.lines_to_rewrite.append(line.number)
        if not line.is_tail:
            log.whole_bytes = min(size_bytes, line.offset + len(line.raw))
        elif line.mended is not None:
            log.tail = line
    return log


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
