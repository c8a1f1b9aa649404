"""Whether a finding may be acted on now. It depends on its arguments alone."""

from enum import Enum, auto
from typing import Literal, NamedTuple

from runstow.watcher.layouts.findings import Finding

# Alive: there is proof of it. Unknown: it could be on another host. Perhaps: a process lives that
# may be it. Died: its job is gone, and ended badly. Quiet: there is no sign either way.
Writer = Literal["alive", "unknown", "perhaps", "died", "quiet"]
_LOOK_AT_A_LIVE_WRITER_EVERY_SECONDS = 60


class Policy(NamedTuple):
    """What the watch and the user have said. Times are seconds."""

    stall_after: float
    abandon_after: float
    writer_gone: bool = False
    retry: bool = False


class Verdict(Enum):
    """What is done about a finding."""

    REPAIR = auto()
    REPORT = auto()
    NOTE = auto()  # it is told, and needs no attention
    LEAVE_TO_WRITER = auto()
    STAY_UNDONE = auto()
    WAIT = auto()
    WAIT_FOR_ITS_END = auto()
    WAIT_FOR_OTHER_HOSTS = auto()
    ASK_ABOUT_OTHER_HOSTS = auto()  # only a person can know that no other host writes there


class Decision(NamedTuple):
    """A verdict, and in how many seconds it may change though the files don't."""

    verdict: Verdict
    look_again_in: float | None = None


def depends_on_the_writer(finding: Finding) -> bool:
    return bool(finding.actions) or finding.transient


def wait_for(finding: Finding, policy: Policy) -> float:
    """For how long a finding's unit must have been quiet."""
    if finding.actions and finding.wait == "clear":
        return policy.abandon_after
    return policy.stall_after


def decide(
    finding: Finding, writer: Writer, quiet_seconds: float, policy: Policy, *, was_undone: bool
) -> Decision:
    """The first rule that fits decides. `was_undone` means that nothing has changed since, too."""
    if finding.is_note:
        return Decision(Verdict.NOTE)
    if not depends_on_the_writer(finding):
        return Decision(Verdict.REPORT)
    is_repair = bool(finding.actions)
    go_ahead = Decision(Verdict.REPAIR if is_repair else Verdict.REPORT)

    if writer == "alive" and not finding.beside_writer:
        if finding.note_if_alive:
            return Decision(Verdict.NOTE)
        seconds = min(policy.stall_after, _LOOK_AT_A_LIVE_WRITER_EVERY_SECONDS)
        return Decision(Verdict.LEAVE_TO_WRITER, seconds)
    if is_repair and was_undone and not policy.retry:
        return Decision(Verdict.STAY_UNDONE)
    if policy.writer_gone or writer == "died":
        return go_ahead
    if writer == "unknown" and is_repair and not finding.beside_other_hosts:
        if quiet_seconds < policy.stall_after:
            return Decision(Verdict.WAIT_FOR_OTHER_HOSTS, policy.stall_after - quiet_seconds)
        return Decision(Verdict.ASK_ABOUT_OTHER_HOSTS)
    if writer == "perhaps" and is_repair and finding.wait == "clear":
        seconds = min(policy.stall_after, _LOOK_AT_A_LIVE_WRITER_EVERY_SECONDS)
        return Decision(Verdict.WAIT_FOR_ITS_END, seconds)
    remaining = wait_for(finding, policy) - quiet_seconds
    if remaining > 0:
        return Decision(Verdict.WAIT, remaining)
    return go_ahead
