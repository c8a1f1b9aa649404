"""How the jobs in this folder tell a test what they do. Each is run as `JOB.py DIR STEPS`.

A job waits for a line on stdin before each step and each save, so the test sets its pace.
"""

import hashlib
import os

SAVE_EVERY = 2


def _say(word, value):
    os.write(1, f"job {os.getpid()} {word} {value}\n".encode())


def _wait():
    os.read(0, 1)


def step(number):
    """Step `number`, counted from 1, is about to be done."""
    _say("step", number)
    _wait()


def saving(number):
    _say("saving", number)
    _wait()


def saved(number):
    _say("saved", number)


def weights(arrays):
    data = b"".join(array.tobytes() for array in arrays)
    _say("weights", hashlib.sha256(data).hexdigest())
