"""`pack` and the XOR differences of version 0.1."""

import packed_stores
import pytest
from helpers import cli, rot, versions
from packed_stores import FEATURE, assert_reads_back, split_piece, versions_of_differences

from runstow.store import Store
from runstow.store.core.packed import differences, pieces


@pytest.fixture
def old(store):
    packed_stores.make_store_of_version_0_1(store)
    return store


def _bytes_in_pieces(store):
    return sum(path.stat().st_size for path in store.path.glob("pieces/*/*"))


def test_old_pieces_are_made_smaller_once(old, monkeypatch):
    before = _bytes_in_pieces(old)
    result = old.pack()
    assert result.bytes_before - result.bytes_after == before - _bytes_in_pieces(old) > 0
    assert versions_of_differences(old) == {FEATURE}
    assert packed_stores.declared(old) == [FEATURE]
    assert_reads_back(old, "xor")
    monkeypatch.setattr(pieces, "read_index", lambda *_: pytest.fail("a piece was opened"))
    assert old.pack().bytes_before == 0


def test_a_base_whose_file_is_gone_is_recoded_too(old):
    old.tag("kept", "xor@{2}")
    old.rm("xor")
    old.gc(grace=0)
    assert "packed older pieces again" in cli("pack").out
    assert versions_of_differences(old) == {FEATURE}
    assert old.verify().is_sound


def test_what_would_not_shrink_stays_and_needs_no_feature(old, monkeypatch):
    real = differences.compress
    monkeypatch.setattr(differences, "compress", lambda values, base: real(values, base) * 9)
    before = versions(old.path / "pieces")
    assert not old.pack().problems
    assert versions(old.path / "pieces") == before
    assert packed_stores.declared(old) == []


def test_a_piece_that_does_not_read_back_replaces_nothing(old, monkeypatch):
    real = differences.compress
    monkeypatch.setattr(differences, "compress", lambda _, base: real(base, base))
    assert old.pack().problems
    assert versions_of_differences(old) == {1}
    assert_reads_back(old, "xor")


def test_a_damaged_piece_is_reported_and_recoded_once_it_is_whole(old):
    differing = [path for path in old.path.glob("pieces/*/*") if split_piece(path)[1]["base"]]
    for path in differing:
        rot(path)
    assert "is damaged" in old.pack().problems[0]
    for path in differing:
        rot(path)
    assert not old.pack().problems
    assert versions_of_differences(old) == {FEATURE}


def test_an_open_file_is_read_on_while_its_pieces_are_recoded(old):
    with old.open("xor@{2}") as file:
        whole = file.read()
    with old.open("xor@{2}", verify=False) as file:
        Store().pack()
        assert file.read() == whole
