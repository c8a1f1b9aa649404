"""Which processes make up a writer's job, given that the agent's own ancestors are no job.

A job is a process group. But a script that starts both an agent and a trainer shares its group with
them, and outlives the trainer. There a job is one of that script's commands, with all it starts.
"""

import itertools
import os

from runstow.store.system import processes
from runstow.store.system.processes import Process


class OwnLineage:
    """This process and its ancestors."""

    def __init__(self) -> None:
        lineage = list(processes.with_ancestors(os.getpid()))
        self._pids = {each.pid for each in lineage}
        # Group 0 is that of processes that came from outside this pid namespace.
        self._groups = {0, 1, *(each.group for each in lineage)}

    def writer_behind(self, pid: int) -> Process | None:
        """The process that speaks for `pid`: a forked worker has only inherited its files."""
        if pid in self._pids or processes.is_runstow(pid):
            return None
        command = processes.command_of(pid)
        writer = None
        for process in processes.with_ancestors(pid):
            is_fork = writer and process.group == writer.group and process.pid not in self._pids
            if writer and not (is_fork and processes.command_of(process.pid) == command):
                break
            writer = process
        return writer

    def leader_of(self, process: Process) -> int:
        if process.group not in self._groups:
            return process.group

        def is_of_the_job(each: Process) -> bool:
            return each.group == process.group and each.pid not in self._pids

        chain = list(itertools.takewhile(is_of_the_job, processes.with_ancestors(process.pid)))
        return chain[-1].pid if chain else process.pid

    def members(self, group: int, leader_pid: int) -> list[Process]:
        """The live processes of a job, oldest first."""
        found = [each for each in processes.in_group(group) if each.pid not in self._pids]
        if group not in self._groups:
            return found
        return [each for each in found if self.leader_of(each) == leader_pid]
