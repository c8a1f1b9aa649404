"""Starts the jobs in training/ without importing their frameworks each time.

A server imports a job once, and forks for each start. The command that stands for the job hands
the fork all of its descriptors, so the fork has the job's streams and its hold on the run, and the
command ends as the fork does. All that differs from `python JOB.py` is whose child the job is, and
that it always has a session of its own.
"""

import importlib
import json
import os
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager

_MOST_BYTES = 1 << 20
_MOST_DESCRIPTORS = 16


@contextmanager
def serving(address, environment):
    """A server that listens at `address`, and imports the jobs with these further variables."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(str(address))
        listener.listen()
        process = subprocess.Popen(
            [sys.executable, __file__, "serve", str(listener.fileno())],
            pass_fds=[listener.fileno()],
            env=os.environ | environment,
        )
    try:
        yield address
    finally:
        process.kill()
        process.wait()


def command(address, script, *arguments):
    """What to run in place of `python SCRIPT ARGUMENTS`."""
    return [sys.executable, "-S", __file__, "start", *map(str, (address, script, *arguments))]


def _start(address, script, folder, steps):
    listed = map(int, os.listdir("/proc/self/fd"))
    descriptors = [fd for fd in listed if os.path.exists(f"/proc/self/fd/{fd}")]
    request = [script, folder, int(steps), os.getcwd(), dict(os.environ), descriptors]
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        server.connect(address)
        socket.send_fds(server, [json.dumps(request).encode()], descriptors)
        status = int(server.recv(_MOST_BYTES))
    if status < 0:
        os.kill(os.getpid(), -status)
    sys.exit(status)


def _serve(listener_fd):
    """Run one job at a time, until the process is killed."""
    listener = socket.socket(fileno=int(listener_fd))
    while True:
        client, _ = listener.accept()
        with client:
            data, received, _, _ = socket.recv_fds(client, _MOST_BYTES, _MOST_DESCRIPTORS)
            script, *request = json.loads(data)
            job = _imported(script)
            pid = os.fork()
            if pid == 0:
                _be_the_job(job, received, *request)
            for fd in received:
                os.close(fd)
            status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            # The command is gone if it was killed together with the job.
            try:
                client.send(b"%d" % status)
            except OSError:
                continue


def _imported(script):
    folder, name = os.path.split(script)
    if folder not in sys.path:
        sys.path.insert(0, folder)
    return importlib.import_module(name.removesuffix(".py"))


def _be_the_job(job, received, folder, steps, directory, environment, descriptors):
    try:
        os.setsid()
        for fd, wanted in zip(received, descriptors, strict=True):
            if wanted <= 2:
                os.dup2(fd, wanted)
        os.chdir(directory)
        os.environ.clear()
        os.environ.update(environment)
        tempfile.tempdir = None  # An import may have noted the server's.
        job.main(folder, steps)
        sys.stdout.flush()
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    {"start": _start, "serve": _serve}[sys.argv[1]](*sys.argv[2:])
