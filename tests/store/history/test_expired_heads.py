"""A rotated checkpoint expires though it is the head of its ref."""

import pytest
from helpers import object_path, put, read, repository

from runstow.store import ExpiredError, Store

NAME = "run/epoch_1.pt"


def _stored_by_agent(store):
    digest = put(store, b"weights")
    ref = repository(store).open().ref(NAME)
    ref.move("agent", store._find(digest).node, {"run": "run"})
    store.rm(digest)
    return ref


def test_it_is_only_in_the_log_until_its_bytes_are_put_again(store):
    ref = _stored_by_agent(store)
    (head,) = ref.expire_unless_kept(ref.tips())
    store.gc(grace=0)
    assert store.ls() == [] and not object_path(store, head.hash).exists()
    assert [entry.expired for entry in store.log(NAME)] == [True] and store.verify().is_sound
    with pytest.raises(ExpiredError, match=f"{NAME} has expired"):
        store.resolve(NAME)

    put(store, b"weights", NAME)
    store.gc(grace=0)
    assert [entry.expired for entry in store.log(NAME)] == [False, True]
    assert read(store, NAME) == b"weights" and len(store.ls()) == 1


def test_a_put_just_before_the_expiry_saves_it(store):
    ref = _stored_by_agent(store)
    chosen = ref.tips()
    put(store, b"weights", NAME)
    assert ref.expire_unless_kept(chosen) == []
    store.gc(grace=0)
    assert read(store, NAME) == b"weights"


@pytest.mark.parametrize("expired_in", ["store", "hub"])
def test_it_expires_only_in_the_store_that_says_so(store, expired_in):
    _stored_by_agent(store)
    hub = Store("hub")
    hub.init()
    store.push(hub.path)
    expiring, other = (store, hub) if expired_in == "store" else (hub, store)
    ref = repository(expiring).open().ref(NAME)
    ref.expire_unless_kept(ref.tips())
    expiring.push(other.path)
    assert expiring.ls() == [] and [entry.ref for entry in other.ls()] == [NAME]
    put(expiring, b"weights", NAME)
    assert [entry.expired for entry in expiring.log(NAME)] == [False, True]
