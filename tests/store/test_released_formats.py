import json
import os
import shutil

import packed_stores
from helpers import (
    TESTS,
    cli_json,
)

from runstow.store import Store


def test_the_store_of_format_1_opens_whole(store, run):
    fixture = TESTS / "fixtures/format-1"
    shutil.copytree(fixture / "store", store.path)
    assert store.verify().is_sound
    store.gc(grace=0)
    expected = json.loads((fixture / "expected.json").read_text())
    for ref, history in expected.items():
        found = store.log(f"ref:{ref}")
        assert [[e.op, e.hash, e.expired, e.to_json()["meta"]] for e in found] == history
        for index, entry in enumerate(found):
            if entry.hash and not entry.expired and (found[0].hash or not index):
                assert (
                    Store("fresh").put(store.get(entry.hash, f"copy-{len(os.listdir())}"))
                    == entry.hash
                )
    assert [entry.ref for entry in store.ls()] == sorted(
        ref for ref in expected if expected[ref][0][1]
    )
    assert [repair["rule"] for repair in cli_json("repairs")] == ["log-tail"]
    assert store.tensor("weights@{1}", "w").shape == (20_000,)


def test_the_store_with_both_kinds_of_difference_opens_whole(store):
    packed_stores.copy_fixture(store.path)
    assert packed_stores.versions_of_differences(store) == {1, packed_stores.FEATURE}
    store.gc(grace=0)
    assert store.verify().is_sound
    for ref in packed_stores.HISTORIES:
        packed_stores.assert_reads_back(store, ref)
    assert cli_json("repairs") == []
