"""What a user's agent will be able to reach, found by trying it as that user."""

import ctypes
import os
import pwd
import subprocess
import sys

# -P keeps the working directory out of the module path.
PROGRAM = (sys.executable, "-P", "-m", "runstow.cli")
_PR_SET_SECUREBITS = 28
_SECBIT_NOROOT = 1
_TIMEOUT_SECONDS = 60


def name_of(uid: int) -> str | None:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return None


class Account:
    """The user that an agent runs as. Under the system unit, even root has no capabilities.

    Only root can try things as someone else. For anyone else, each answer about others is yes.
    """

    def __init__(self, entry: pwd.struct_passwd, *, is_system: bool) -> None:
        self.name = entry.pw_name
        self.uid = entry.pw_uid
        self.home = entry.pw_dir
        self.is_system = is_system
        self._gid = entry.pw_gid

    def can_read(self, folder: str) -> bool:
        return self._succeeds("/bin/sh", "-c", 'test -r "$0" && test -x "$0"', folder)

    def can_write(self, folder: str) -> bool:
        """Whether it can add files to `folder`, or else make that."""
        nearest = nearest_existing(folder)
        script = 'test -d "$0" && test -w "$0" && test -x "$0"'
        return self._succeeds("/bin/sh", "-c", script, nearest)

    def can_run_runstow(self) -> bool:
        return self._succeeds(*PROGRAM, "--version")

    def _succeeds(self, *command: str) -> bool:
        is_switching = os.geteuid() == 0 and self.uid != 0
        if not is_switching and os.geteuid() != self.uid:
            return True
        is_confined_root = self.is_system and self.uid == 0
        try:
            ended = subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                cwd="/",
                env={"HOME": self.home},
                timeout=_TIMEOUT_SECONDS,
                user=self.uid if is_switching else None,
                group=self._gid if is_switching else None,
                extra_groups=os.getgrouplist(self.name, self._gid) if is_switching else None,
                preexec_fn=_give_up_capabilities if is_confined_root else None,
            )
        except (OSError, subprocess.TimeoutExpired):
            return False
        return ended.returncode == 0


def _give_up_capabilities() -> None:
    """Have root's next program start without them; see capabilities(7)."""
    ctypes.CDLL(None).prctl(_PR_SET_SECUREBITS, ctypes.c_ulong(_SECBIT_NOROOT), 0, 0, 0)


def nearest_existing(path: str) -> str:
    while not os.path.exists(path):
        path = os.path.dirname(path)
    return path
