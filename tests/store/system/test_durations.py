import pytest
from helpers import cli, put, write

from runstow.store import InputError
from runstow.store.system.text import parse_duration
from runstow.watcher.agent import config

MONTHS_AND_YEARS = {
    **dict.fromkeys(["3M", "3 M", "3mo", "3MO", "3mos", "3mon", "3 months", "3M2d"], "90d"),
    **dict.fromkeys(["1y", "1Y", "1yr", "1 year", "1y6M"], "365d"),
    "1.5M": "45d",
}


@pytest.mark.parametrize(("text", "advice"), MONTHS_AND_YEARS.items())
def test_months_and_years_are_refused_with_what_to_write(store, text, advice):
    put(store, b"x", "r")
    with pytest.raises(InputError, match=advice):
        parse_duration(text)
    with pytest.raises(InputError, match=advice):
        store.hash(f"r@{{{text} ago}}")
    with pytest.raises(InputError, match=f"scrub_every: .*{advice}"):
        config.load(str(write("agent.toml", f'scrub_every = "{text}"')))


def test_gc_expires_nothing_for_months(store):
    put(store, b"x", "r")
    assert "90d for months or 3m for minutes" in cli("gc", "--keep-within", "3M", code=2).err


@pytest.mark.parametrize(
    ("text", "seconds"),
    {
        "3m": 180,
        "6H": 21_600,
        "2D": 172_800,
        "1W": 604_800,
        "500MS": 0.5,
        "1H30M": 5400,
        "5M30S": 330,
        "1h 30m": 5400,
        "0": 0,
    }.items(),
)
def test_other_spellings_keep_their_meaning(text, seconds):
    assert parse_duration(text) == seconds
