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
        "5 min": 300,
        "5MIN": 300,
        "30 days": 30 * 86_400,
        "1 hour": 3600,
        "1.5 hrs": 5400,
        "1h30m": 5400,
        "1hr30M": 5400,
        "1 hour, 30 minutes": 5400,
        "2 Weeks and 1 sec": 1_209_601,
        "5\u00a0min": 300,
    }.items(),
)
def test_other_spellings_keep_their_meaning(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize(
    "text", ["30", "1,5h", "1:30", "5 mni", "1 hour 30", "min", "-5m", "5m and"]
)
def test_what_is_unclear_is_refused(text):
    with pytest.raises(InputError, match="is not a duration"):
        parse_duration(text)


def test_words_in_the_configuration():
    loaded = config.load(str(write("agent.toml", 'scan_every = "5 min"\nscrub_every = "2 days"')))
    assert (loaded.scan_every, loaded.scrub_every) == (300, 172_800)
