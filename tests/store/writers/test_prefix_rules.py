import pytest
from helpers import write

from runstow.store import InputError
from runstow.store.writers.prefix_rules import Rule, read_rules


def rules(text):
    return read_rules(str(write("prefix.yaml", text)))


@pytest.mark.parametrize(
    ("text", "says"),
    {
        "- prefix: a\n  repeat: 2\n  prefix: b": "line 3: prefix is given twice.*'-' missing",
        "- {prefix: a, repeat: 2, 'repeat': 3}": "repeat is given twice",
        "- {prefix: a, max_per_file: 0100}": "0100 as octal; write 100",
        "- {prefix: a, repeat: 0_10}": "as octal; write 10",
        "- {prefix: a, note: &n 010, repeat: *n}": "as octal",
        "- prefix: a\n  repeat: 1:30": "base 60",
        "- prefix: a\n  repeat: 1:30.0": "base 60",
        "- {prefix: a, max_per_file: 50,000}": "a comma ends a number",
        "- {prefix: a, max_per_file: 50.000}": "could mean 50 or 50000",
        "- {prefix: a, repeat: no}": "repeat must be a whole number",
        "- prefix: no": "reads no as bool; write 'no'",
        "- prefix: 2026-13-01": "write '2026-13-01'",
        "- {prefix: a, note: 2026-13-01}": "not valid YAML",
        "no": "must be a list",
    }.items(),
)
def test_what_yaml_would_misread_is_refused(text, says):
    with pytest.raises(InputError, match=says):
        rules(text)


def test_what_is_clear_keeps_its_meaning():
    text = (
        "- &first {prefix: 'no', max_per_file: 1_000, repeat: 02}\n"
        "- {<<: *first, prefix: b, repeat: 0}\n"
        "- {prefix: '010', max_per_file: 1000.0, repeat: '0100'}\n"
    )
    expected = [("no", 2), ("b", 0), ("010", 100)]
    assert rules(text) == [Rule(prefix, 1000, repeat=repeat) for prefix, repeat in expected]
    assert rules("# none yet") == []
