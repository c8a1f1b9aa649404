"""How far the configured remote is behind, for retention and `status`."""

import time
from typing import Any

from runstow.store.remotes import origin
from runstow.store.root import Root


def read(root: Root) -> dict[str, Any]:
    """`url`, `behind_since`, `error`, and `pushed`: all that was logged before then has arrived."""
    return dict(root.read_cache("push") or {})


def begin(root: Root, url: str) -> float:
    origin.require_no_secret(url)
    state, now = read(root), time.time()
    state = state if state.get("url") == url else {"url": url}
    root.write_cache("push", state | {"behind_since": state.get("behind_since") or now})
    return now


def end(root: Root, started: float, problem: str | None) -> None:
    done = {} if problem else {"behind_since": None, "pushed": started}
    root.write_cache("push", read(root) | {"error": problem} | done)
