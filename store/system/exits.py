"""How a process that is not our child has ended. A status is negative for a signal."""

import fcntl
import os
import signal
import struct

from runstow.store.system import processes
from runstow.store.system.processes import Process

# The first version of `struct pidfd_info`: a mask, 52 bytes that don't matter here, and the status.
_INFO = struct.Struct("Q52xi")
_PIDFD_GET_INFO = 0xC040FF0B
_INFO_HAS_EXIT = 1 << 3


def open_pidfd(process: Process) -> int | None:
    """A descriptor that turns readable as the process ends. None if it has, or before Linux 5.3."""
    try:
        pidfd = os.pidfd_open(process.pid)
    except OSError:
        return None
    now = processes.process(process.pid)
    if now and now.start_ticks == process.start_ticks:
        return pidfd
    os.close(pidfd)
    return None


def status_of(process: Process, pidfd: int) -> int | None:
    """The status of a process that has ended, or None if the kernel no longer has it.

    /proc has it until the parent has waited. From then on only Linux 6.15 and later tell.
    """
    zombie = processes.process(process.pid)
    if zombie and zombie.is_zombie and zombie.start_ticks == process.start_ticks:
        return os.waitstatus_to_exitcode(zombie.wait_status)
    try:
        info = fcntl.ioctl(pidfd, _PIDFD_GET_INFO, _INFO.pack(_INFO_HAS_EXIT, 0))
    except OSError:
        return None
    mask, wait_status = _INFO.unpack(info)
    return os.waitstatus_to_exitcode(wait_status) if mask & _INFO_HAS_EXIT else None


def describe(status: int) -> str:
    if status >= 0:
        return f"exit status {status}"
    names = {member.value: member.name for member in signal.Signals}
    return f"killed by {names.get(-status, f'signal {-status}')}"
