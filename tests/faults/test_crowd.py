"""Eight writers, gc, pack and readers at once, under random SIGKILL."""

import os
import random
import signal
import time
import traceback
from contextlib import suppress

import faults
import pytest
from helpers import IS_LONG, put, read, write

from runstow.store import NotFoundError, Store


def _content(number):
    """Few different ones, so that writers keep meeting blobs that gc is about to take."""
    return b"%d " % (number % 12) * 9000


def _write(store, chance, name, notes):
    number, token = chance.randrange(1000), os.urandom(8).hex()
    write(f"{name}/shared", _content(number))
    write(f"{name}/token", token)
    if number % 2:
        ref, digest = f"kept/{number % 3}", store.put(name, f"kept/{number % 3}")
    else:
        ref, digest = "brief/all", put(store, _content(number + 6) + b"brief", "brief/all")
    os.write(notes, f"{ref} {digest}\n".encode())


def _collect(store, chance, *_):
    store.gc("brief", keep_last=1, grace=0)
    store.pack(everything=chance.random() < 0.5)


def _read(store, *_):
    for entry in store.ls("kept"):
        assert read(store, f"{entry.hash}//shared") in map(_content, range(12))
    with suppress(NotFoundError):  # with no grace period, the head of a moment ago may be gone
        assert read(store, "brief/all").endswith(b"brief")


@pytest.mark.filterwarnings("ignore:.*fork")
def test_no_acknowledged_entry_is_lost(store):
    chance, roles = random.Random(0), [*[_write] * 8, _collect, _read, _read]
    store.init()
    store.pack(), store.gc()  # import before forking
    notes = os.open("acknowledged", os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def start(slot):
        seed = chance.random()
        if pid := os.fork():
            return pid
        try:
            own = random.Random(seed)
            while True:
                roles[slot](Store(), own, f"tree-{slot}", notes)
        except BaseException:
            traceback.print_exc()
        os._exit(1)

    pids, kills, statuses = list(map(start, range(len(roles)))), 1200 if IS_LONG else 100, set()
    try:
        for _ in range(kills):
            time.sleep(chance.uniform(0, 0.12))
            os.kill(pids[slot := chance.randrange(len(roles))], signal.SIGKILL)
            statuses.add(os.waitpid(pids[slot], 0)[1])
            pids[slot] = start(slot)
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
            statuses.add(os.waitpid(pid, 0)[1])
        os.close(notes)
    assert statuses == {signal.SIGKILL}
    with open("acknowledged") as file:
        acknowledged = {tuple(line.split()) for line in file}
    logged = {(entry.ref, entry.hash) for head in store.ls() for entry in store.log(head.ref)}
    assert len(acknowledged) > 20 and acknowledged <= logged
    assert store.verify().is_sound and any(entry.expired for entry in store.log("brief/all"))
    faults.tally("random kills", kills)
