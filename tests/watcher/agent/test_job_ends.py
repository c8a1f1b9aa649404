"""How a job has ended, as a table of its processes."""

import pytest

from runstow.store.system.processes import Process
from runstow.watcher.agent.job_ends import Member, ending_of

KILL, TERM, PIPE = -9, -15, -13


def script(status, *, is_writer=False):
    process = Process(10, 0, parent=1, group=10, is_zombie=False, wait_status=0)
    return Member(process, ["sh"], True, is_writer, ended=100, status=status)


def child(status, command="python", *, is_writer=True, ended=99):
    process = Process(11, 1, parent=10, group=10, is_zombie=False, wait_status=0)
    return Member(process, [command], False, is_writer, ended, status)


# The members, how the job has ended, and why.
CASES = {
    "a clean exit": ([script(0, is_writer=True)], "finished", ""),
    "a kill": ([script(KILL, is_writer=True)], "died", "killed by SIGKILL"),
    "an exception": ([script(1, is_writer=True)], "died", "exit status 1"),
    "no status": ([script(None, is_writer=True)], "ended", ""),
    "a shell passes it on": ([script(137), child(KILL)], "died", "killed by SIGKILL"),
    "a shell hides it": ([script(0), child(1)], "died", "exit status 1"),
    "a script is killed between commands": ([script(TERM), child(0)], "died", "killed by SIGTERM"),
    "the script went on saving": ([script(0), child(1, ended=5)], "finished", ""),
    "a monitor is dismissed": ([script(0), child(TERM, "nvidia-smi")], "finished", ""),
    "a pipe is closed": ([script(0), child(PIPE, "cat")], "finished", ""),
    "a worker is killed by its parent": ([script(0), child(KILL, "sh")], "finished", ""),
    "a test fails": ([script(0, is_writer=True), child(1, is_writer=False)], "finished", ""),
    "a crash before a tee": (
        [script(0), child(0, "tee"), child(KILL, is_writer=False)],
        "died",
        "killed by SIGKILL",
    ),
    "only a helper's status is known": ([script(None), child(0, "cp")], "ended", ""),
}


@pytest.mark.parametrize(("members", "state", "why"), CASES.values(), ids=CASES)
def test_each_case(members, state, why):
    ending = ending_of(members, last_save=50)
    assert (ending.state, ending.why) == (state, why)
