"""The keys under which both sides of a transfer list a ref's logs."""

import re

from runstow.store.system.paths import path_key

# For each ref's key and each store's id, the time of that log's last record.
Versions = dict[str, dict[str, str]]
KEY_CHARS = 200


def readable_key(name: str) -> str:
    """A name in characters that every back end takes. It keeps prefixes, and may collide."""
    if name.startswith("/"):
        name = f"_pins{name}"
    return re.sub(r"[^A-Za-z0-9._=/-]|(?<![^/])\.", "_", name)[:KEY_CHARS]


def key_of(name: str) -> str:
    """A ref's unique key: its readable name, a slash, and a hash of its exact name."""
    return f"{readable_key(name).rstrip('/')}/{path_key(name)}"


def is_covered(name: str, prefix: str) -> bool:
    """Whether a name starts with `prefix`. `runs/a/` also covers the run's own ref, `runs/a`."""
    return f"{name}/".startswith(prefix)


def readable_part(key: str) -> str:
    """A key without its hash, for messages."""
    return key.rpartition("/")[0]
