import time
from datetime import UTC, datetime

import pytest
from helpers import put

from runstow.store import InputError, NotFoundError
from runstow.store.history.times import parse_time
from runstow.store.system.clock import Clock


class Stopped(Clock):
    def now(self):
        return datetime(2026, 1, 10, 11, tzinfo=UTC).timestamp()


@pytest.fixture(autouse=True)
def _in_central_europe():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


MEANINGS = {
    "2026-01-10T11:00:00.000000Z": ["now", "today", "0s ago", "noon", " Now "],
    "2026-01-10T10:00:00.000000Z": ["1hago", "an hour ago", "60 min ago", "11:00", "today 11am"],
    "2026-01-10T09:30:00.000000Z": ["1h 30m ago", "1.5 hours ago", "1.hour.30.minutes.ago"],
    "2026-01-09T11:00:00.000000Z": ["yesterday", "Yesterday at noon", "a day ago", "yesterday UTC"],
    "2026-01-09T16:00:00.000000Z": ["yesterday 5pm", "17:00 yesterday", "yesterday 16:00 UTC"],
    "2026-01-08T11:00:00.000000Z": ["2 days ago", "2.days.ago", "2 DAYS AGO", "2 days ago UTC"],
    "2026-01-03T11:00:00.000000Z": ["last week"],
    "2026-01-04T23:00:00.000000Z": [
        *["2026-01-05", "2026-1-5", "2026/01/05", "5 Jan 2026", "January 5th, 2026"],
        *["2026-W02-1", "2026-01-05 12am", "05-Jan-2026"],
    ],
    "2026-01-05T00:00:00.000000Z": ["2026-01-05 UTC"],
    "2026-01-04T22:00:00.000000Z": ["2026-01-05 +02:00", "2026-01-05+02:00", "2026-01-05 +0200"],
    "2026-01-05T05:00:00.000000Z": ["2026-01-05 -05:00", "2026-01-05-06:00"],
    "2026-01-05T08:00:00.000000Z": [
        *["2026-01-05 09:00", "2026-01-05 9:00", "2026-01-05T9:00", "2026-01-05 9 a.m."],
        *["2026-01-05 8:00 UTC", "2026-01-05 08:00 utc", "2026-01-05 8:00Z", "20260105T0900"],
        *["2026-01-05 10:00 UTC+2", "2026-01-05 3:00 -05:00", "2026-01-05 13:30 +0530"],
        *["2026-01-05 9:00 CET", "2026-01-05 3:00 America/New_York", "Monday, 5 Jan 2026 9:00"],
    ],
    "2026-01-05T08:00:07.999999Z": [
        *["2026-01-05 09:00:07", "2026-01-05 9:00:07", "Mon Jan  5 08:00:07 UTC 2026"],
        *["Mon 05 Jan 2026 09:00:07 AM CET", "Mon Jan 5 09:00:07 2026 +0100"],
    ],
    "2026-01-05T08:00:07.250000Z": ["2026-01-05 9:00:07.25", "2026-01-05T08:00:07.250000Z"],
    "2025-10-26T00:30:00.000000Z": ["2025-10-26 2:30 CEST"],
    "2025-10-26T01:30:00.000000Z": ["2025-10-26 2:30 CET"],
}


@pytest.mark.parametrize(
    ("text", "meaning"), [(text, meaning) for meaning in MEANINGS for text in MEANINGS[meaning]]
)
def test_what_a_time_means(text, meaning):
    assert parse_time(text, Stopped()) == meaning


@pytest.mark.parametrize(
    ("text", "says"),
    {
        "01/02/2026": "either order",
        "1.2.26 9:00": "either order",
        "2026-13-01": "no such day",
        "Jan 5": "needs its year",
        "2026-01-05 9:00 IST": "the zone IST is not known",
        "2026-01-05 9:00 Europe/Berlim": "the zone Europe/Berlim is not known",
        "2026-01-05 9:00 CEST": "was CET then",
        "2026-01-05 9:00 +01:00 UTC": "two zones",
        "2026-01-05 25:00": "no day has that time",
        "2026-01-05 13:00 pm": "from 1 to 12",
        "Tue 5 Jan 2026": "is a Monday",
        "14:00": "still to come",
        "2026-01-05 14.30": "like",
        "last month": "30d",
        "a year ago": "365d",
        **dict.fromkeys(["yesterdy", "2 dasy ago", "2 days", "5 Jna 2026", "", "UTC"], "like"),
        **dict.fromkeys(["2026-01-05 9:00 10:00", "2026-01-05 9", "last friday"], "like"),
    }.items(),
)
def test_nothing_is_guessed(text, says):
    with pytest.raises(InputError, match=says):
        parse_time(text, Stopped())


def test_selectors_and_restore_take_them(store):
    digest = put(store, b"x", "r")
    assert store.hash("r@{2999/01/05 9:00 Europe/Berlin}") == store.hash("r@{now}") == digest
    with pytest.raises(NotFoundError, match="no entry"):
        store.hash("r@{yesterday}")
    with pytest.raises(InputError, match="either order"):
        store.hash("r@{01/02/2026}")
    with pytest.raises(NotFoundError, match="nothing was stored"):
        store.restore("r", "out", at="2 days ago")
