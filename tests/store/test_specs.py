import numpy as np
import pytest
from helpers import put, read

from runstow.store import InputError, NotFoundError

pytestmark = pytest.mark.filterwarnings("ignore:.*not their targets")


def test_selectors(store):
    digests = [
        put(store, b"%d" % step, "r", meta={"step": np.int64(step), "tag": "a//b"})
        for step in (1, 2, 3)
    ]
    second = store.log("r")[1].time
    assert (
        store.hash("r@{0}") == store.hash("r@{0s ago}") == store.hash("r@{tag=a//b}") == digests[2]
    )
    assert (
        store.hash("r@{1}")
        == store.hash("r@{step=2}")
        == store.hash(f"r@{{{second}}}")
        == digests[1]
    )
    for spec in ("r@{3}", "r@{step=9}", "r@{1h ago}", "nothing", "00000000"):
        with pytest.raises(NotFoundError):
            store.hash(spec)
    with pytest.raises(InputError, match="not a selector"):
        store.hash("r@{tuesday}")


def test_a_spec_with_two_meanings_is_refused(store):
    digest = put(store, b"x")
    put(store, b"y", digest[:8])
    with pytest.raises(InputError, match="ambiguous"):
        store.hash(digest[:8])
    assert (read(store, f"ref:{digest[:8]}"), read(store, f"blake3:{digest[:8]}")) == (b"y", b"x")


def test_ref_forces_a_ref_when_writing_too(store):
    put(store, b"old", "r")
    store.tag("ref:deadbeef", put(store, b"new", "ref:r"))
    assert read(store, "r") == read(store, "ref:deadbeef") == b"new"
