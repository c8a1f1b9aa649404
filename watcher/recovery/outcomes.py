"""What became of a finding or an artifact in one pass, and how that is told to people."""

from typing import Literal, NamedTuple, TypedDict

from runstow.watcher.layouts.findings import Finding

State = Literal[
    "repaired",
    "planned",  # a dry run would repair it
    "running",  # its writer lives
    "waiting",  # it has not been quiet for long enough
    "attention",
    "stored",
    "note",
    "deferred",  # there is nothing to tell yet, and another look is due
]
# The `rule` of a stored setting or log, as against that of a result.
CONTEXT, ARTIFACT = "context", "artifact"
# The `rule` of all that is said of a run's snapshot.
SNAPSHOT = "snapshot"


class OutcomeJson(TypedDict):
    """An outcome as `--json` prints it."""

    state: State
    path: str
    text: str
    rule: str
    id: str
    command: str


class Outcome(NamedTuple):
    """One thing that a pass did, or left."""

    state: State
    path: str
    text: str
    rule: str = ""
    id: str = ""  # of the repair, or the hash of what was stored
    command: str = ""
    blocks_resume: bool = False
    failed: bool = False  # an error, after which the agent backs off and tries again
    look_again_in: float | None = None  # seconds, even if nothing changes meanwhile
    ref: str = ""  # the ref that was moved
    layout: str = ""  # the layout whose finding it was

    @classmethod
    def of(cls, state: State, finding: Finding) -> "Outcome":
        return cls(
            state,
            finding.path,
            finding.summary,
            finding.rule,
            command=finding.command,
            blocks_resume=finding.blocks_resume,
            failed=finding.failed,
        )

    @classmethod
    def deferred(cls, path: str, seconds: float) -> "Outcome":
        return cls("deferred", path, "", look_again_in=seconds)

    @property
    def is_left(self) -> bool:
        """Whether something is still wrong."""
        return self.state in ("running", "waiting", "attention")

    @property
    def is_context(self) -> bool:
        return self.rule == CONTEXT

    def for_log(self) -> str:
        """One line, with the whole path."""
        text = f"{self.state}: {self._subject('')}"
        if self.id:
            text += f" [{self.id[:12]}]"
        if self.command:
            text += f"; try `{self.command}`"
        return text

    def for_terminal(self, working_directory: str) -> list[str]:
        """A row of a table, and below it the command that helps."""
        lines = [f"{self.state:<9}  {self._subject(working_directory)}"]
        if self.id:
            lines[0] += f"  [{self.id[:12]}]"
        if self.command:
            lines.append(f"{'':<9}  $ {self.command}")
        return lines

    def _subject(self, working_directory: str) -> str:
        if self.state == "stored":  # its text is the ref, which says more than the path
            return self.text
        return f"{shortened(self.path, working_directory)}: {self.text}"

    def to_json(self) -> OutcomeJson:
        return {
            "state": self.state,
            "path": self.path,
            "text": self.text,
            "rule": self.rule,
            "id": self.id,
            "command": self.command,
        }


def shortened(path: str, working_directory: str) -> str:
    """A path from the working directory, if one is given and the path is below it."""
    if not working_directory:
        return path
    return path.removeprefix(working_directory.rstrip("/") + "/")
