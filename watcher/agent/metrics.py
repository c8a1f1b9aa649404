"""`status` as Prometheus metrics, in a file for node_exporter's textfile collector."""

from collections import Counter
from typing import Any

from prometheus_client import CollectorRegistry, Gauge, generate_latest
from prometheus_client import Counter as Total

from runstow.store.repository import Repository
from runstow.store.system import disk
from runstow.store.system.text import printable
from runstow.watcher.agent import status


def render(state: dict[str, Any]) -> bytes:
    registry, store = CollectorRegistry(), printable(state["store"])

    def gauge(name: str, says: str, value: float) -> None:
        Gauge(f"runstow_{name}", says, ["store"], registry=registry).labels(store).set(value)

    scans = [
        agent["last_scan"] or agent["started"]
        for agent in state["agents"]
        if agent["state"] != "stopped"
    ]
    gauge(
        "last_scan_timestamp_seconds", "When every watch was last scanned.", min(scans, default=0)
    )
    runs = Gauge("runstow_runs", "Runs by state.", ["store", "state"], registry=registry)
    by_state = Counter(run["state"] for run in state["runs"])
    for name in status.RUN_STATES:
        runs.labels(store, name).set(by_state[name])
    Total("runstow_repairs", "Repairs made.", ["store"], registry=registry).labels(store).inc(
        state["repairs"]
    )
    gauge("attention_findings", "Findings that need attention.", state["needs_attention"])
    gauge("stored_bytes", "Disk that the store's objects take.", state["space"]["stored_bytes"])
    gauge("saved_bytes", "Disk saved by sharing and packing.", state["space"]["saved_bytes"])
    gauge("free_bytes", "Free space on the store's disk.", state["space"]["free_bytes"])
    if state["push"]:
        gauge(
            "push_lag_seconds", "How long the remote has been behind.", state["push"]["lag_seconds"]
        )
    # A counter's _created series would say when the file was written, not when counting began.
    return b"".join(
        line
        for line in generate_latest(registry).splitlines(True)
        if b"_repairs_created" not in line
    )


def write(root: Repository, path: str) -> None:
    text = render(status.status(root))
    with disk.replacing(path, 0o644, sync=False) as sink:
        sink.write(text)
