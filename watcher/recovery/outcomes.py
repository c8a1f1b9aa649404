"""What became of a finding or an artifact in one pass, and how that is told to people."""

from typing import Literal, NamedTuple, TypedDict

from runstow.store.system.text import show_duration
from runstow.watcher.layouts.findings import Finding

State = Literal[
    "repaired",
    "planned",  # a dry run would repair it
    "running",  # its writer lives
    "waiting",  # it has not been quiet for long enough
    "attention",
    "dismissed",  # it would need attention, but the user has accepted it
    "stored",
    "note",
    "deferred",  # there is nothing to tell yet, and another look is due
]
# The `rule` of a stored setting or log, as against that of a result.
CONTEXT, ARTIFACT = "context", "artifact"
# The `rule` of all that is said of a run's snapshot.
SNAPSHOT = "snapshot"
# The `rule` of an artifact that could not be stored.
NOT_STORED = "not-stored"


class OutcomeJson(TypedDict):
    """An outcome as `--json` prints it."""

    state: State
    path: str
    text: str
    rule: str
    id: str
    command: str


class Wait(NamedTuple):
    """A finding's wait for its unit to stay quiet."""

    text: str  # the outcome's, without the times
    quiet_since: float  # seconds since 1970
    seconds: float  # how long the quiet must last

    def describe(self, now: float) -> str:
        quiet_seconds = now - self.quiet_since
        quiet = show_duration(quiet_seconds)
        if quiet_seconds >= self.seconds:
            return f"{self.text} (quiet for {quiet}, so the wait is over)"
        return f"{self.text} (quiet for {quiet} of {show_duration(self.seconds)})"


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
    wait: Wait | None = None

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

    def until_quiet(self, now: float, quiet_seconds: float, wait_seconds: float) -> "Outcome":
        """This outcome with its wait, from which `status` works out the times anew."""
        wait = Wait(self.text, now - quiet_seconds, wait_seconds)
        return self._replace(text=wait.describe(now), wait=wait)

    @property
    def is_left(self) -> bool:
        """Whether something is still wrong, which the user has not accepted."""
        return self.state in ("running", "waiting", "attention")

    @property
    def stands(self) -> bool:
        """Whether something is still wrong, accepted or not."""
        return self.is_left or self.state == "dismissed"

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
        if self.command and self.state != "dismissed":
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
