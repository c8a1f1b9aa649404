"""The decision as a table. A row gives the verdicts after 1 minute, 10 minutes and 7 hours."""

import itertools

import pytest

from runstow.watcher.layouts.findings import Finding, SetAside
from runstow.watcher.recovery.decision import Policy, Verdict, decide

DEFAULTS = Policy(stall_after=300, abandon_after=6 * 3600)
QUIET_SECONDS = (60, 600, 7 * 3600)


def _finding(*, repairs=True, **more):
    return Finding("rule", "/run/file", "summary", [SetAside("/run/file")] * repairs, **more)


FINDINGS = {
    "note": _finding(repairs=False, is_note=True),
    "report": _finding(repairs=False),
    "transient": _finding(repairs=False, transient=True),
    "mend": _finding(wait="mend"),
    "clear": _finding(),
    "beside-hosts": _finding(wait="mend", beside_other_hosts=True),
    "beside-writer": _finding(wait="mend", beside_other_hosts=True, beside_writer=True),
    "fine-if-alive": _finding(note_if_alive="left to its writer"),
}
VERDICTS = {
    "do": Verdict.REPAIR,
    "tell": Verdict.REPORT,
    "note": Verdict.NOTE,
    "leave": Verdict.LEAVE_TO_WRITER,
    "wait": Verdict.WAIT,
    "end": Verdict.WAIT_FOR_ITS_END,
    "hosts": Verdict.WAIT_FOR_OTHER_HOSTS,
    "ask": Verdict.ASK_ABOUT_OTHER_HOSTS,
}
# finding       writer    1m     10m    7h     with --writer-gone
TABLE = """
note            quiet     note   note   note   note
note            unknown   note   note   note   note
note            alive     note   note   note   note
note            perhaps   note   note   note   note
note            died      note   note   note   note
report          quiet     tell   tell   tell   tell
report          unknown   tell   tell   tell   tell
report          alive     tell   tell   tell   tell
report          perhaps   tell   tell   tell   tell
report          died      tell   tell   tell   tell
transient       quiet     wait   tell   tell   tell
transient       unknown   wait   tell   tell   tell
transient       alive     leave  leave  leave  leave
transient       perhaps   wait   tell   tell   tell
transient       died      tell   tell   tell   tell
mend            quiet     wait   do     do     do
mend            unknown   hosts  ask    ask    do
mend            alive     leave  leave  leave  leave
mend            perhaps   wait   do     do     do
mend            died      do     do     do     do
clear           quiet     wait   wait   do     do
clear           unknown   hosts  ask    ask    do
clear           alive     leave  leave  leave  leave
clear           perhaps   end    end    end    do
clear           died      do     do     do     do
beside-hosts    quiet     wait   do     do     do
beside-hosts    unknown   wait   do     do     do
beside-hosts    alive     leave  leave  leave  leave
beside-hosts    perhaps   wait   do     do     do
beside-hosts    died      do     do     do     do
beside-writer   quiet     wait   do     do     do
beside-writer   unknown   wait   do     do     do
beside-writer   alive     wait   do     do     do
beside-writer   perhaps   wait   do     do     do
beside-writer   died      do     do     do     do
fine-if-alive   quiet     wait   wait   do     do
fine-if-alive   unknown   hosts  ask    ask    do
fine-if-alive   alive     note   note   note   note
fine-if-alive   perhaps   end    end    end    do
fine-if-alive   died      do     do     do     do
"""
ROWS = [line.split() for line in TABLE.strip().splitlines()]


def test_the_table_has_every_case():
    cases = itertools.product(FINDINGS, ["quiet", "unknown", "alive", "perhaps", "died"])
    assert [tuple(row[:2]) for row in ROWS] == list(cases)


@pytest.mark.parametrize("row", ROWS, ids=lambda row: "-".join(row[:2]))
def test_each_row(row):
    name, writer, *by_time, if_gone = row
    finding = FINDINGS[name]
    for quiet, word in zip(QUIET_SECONDS, by_time, strict=True):
        for policy, wanted in ((DEFAULTS, word), (DEFAULTS._replace(writer_gone=True), if_gone)):
            verdict = decide(finding, writer, quiet, policy, was_undone=False).verdict
            assert verdict is VERDICTS[wanted]
            retry = policy._replace(retry=True)
            assert decide(finding, writer, quiet, retry, was_undone=True).verdict is verdict
            could_be_made = wanted in ("do", "wait", "end", "hosts", "ask") and finding.actions
            if_undone = Verdict.STAY_UNDONE if could_be_made else verdict
            assert decide(finding, writer, quiet, policy, was_undone=True).verdict is if_undone


@pytest.mark.parametrize(
    ("name", "writer", "seconds"),
    [
        ("mend", "quiet", 240),
        ("clear", "quiet", 6 * 3600 - 60),
        ("clear", "unknown", 240),
        ("clear", "alive", 60),
        ("report", "quiet", None),
    ],
)
def test_it_says_when_to_look_again(name, writer, seconds):
    assert decide(FINDINGS[name], writer, 60, DEFAULTS, was_undone=False).look_again_in == seconds


def test_a_wait_ends_on_the_second():
    def verdict(quiet):
        return decide(FINDINGS["mend"], "quiet", quiet, DEFAULTS, was_undone=False).verdict

    assert (verdict(299.9), verdict(300)) == (Verdict.WAIT, Verdict.REPAIR)
