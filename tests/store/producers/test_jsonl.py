import io
import random

import pytest
from helpers import write

from runstow.store.producers import jsonl

GOOD = b'{"step": 1, "loss": 0.00012345678901234567}\n'
# Those on which orjson and the standard parser disagree, and those that a crash leaves.
ODD = [
    b'{"loss": NaN}\n',
    b"1e999\n",
    b'{"seed": 18446744073709551617}\n',
    b"[-9223372036854775809]\n",
    b"18446744073709551617\n",
    b'"\\ud800"\n',
    b'"\xed\xa0\x80"\n',
    b"\xef\xbb\xbf{}\n",
    b"[" * 1020 + b"]" * 1020 + b"\n",
    b"[" + b"[]," * 2000 + b"[]]\n",
    b'"' + b"x" * 100_000 + b'"\n',
    b"\n",
    b"{}\r\n",
    b"{}{}\n",
    b'{"a": 1,\n"b": 2}\n',
    b'{"a": ',
    b"\0\0\0",
]


@pytest.mark.parametrize("seed", range(20))
def test_each_line_is_judged_as_it_would_be_alone(tmp_path, seed):
    chance = random.Random(seed)
    parts = [GOOD * chance.choice([0, 1, 300]) + odd for odd in chance.sample(ODD, len(ODD))]
    data = b"".join(parts)
    expected = []
    offset = 0
    for number, raw in enumerate(io.BytesIO(data), start=1):
        expected.append(jsonl.judge(raw, number, offset))
        offset += len(raw)
    found = jsonl.read(str(write(tmp_path / "log", data)))
    # As text, NaN equals NaN, and an integer differs from the float next to it.
    assert list(map(repr, found)) == list(map(repr, expected))


def test_good_lines_never_meet_the_slow_parser(tmp_path, monkeypatch):
    monkeypatch.delattr(jsonl, "judge")
    stretches = list(jsonl.scan(str(write(tmp_path / "log", GOOD * 10_000))))
    assert sum(stretch.line_count for stretch in stretches) == 10_000


def test_a_line_that_starts_before_the_end_is_read_whole(tmp_path):
    path = write(tmp_path / "log", GOOD * 3)
    assert [line.raw for line in jsonl.read(str(path), end=len(GOOD) + 1)] == [GOOD] * 2
