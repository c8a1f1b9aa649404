"""`status` as Prometheus metrics, in a file for node_exporter's textfile collector."""

from typing import get_args

import prometheus_client

from runstow.store.repository import Repository
from runstow.store.system import disk
from runstow.store.system.text import printable
from runstow.watcher.agent.job_status import JobState
from runstow.watcher.agent.repair_count import repairs_ever_made
from runstow.watcher.agent.run_status import RUN_STATES
from runstow.watcher.agent.status import Status, status


def render(state: Status) -> bytes:
    registry = prometheus_client.CollectorRegistry()
    store = printable(state["store"])

    def gauge(name: str, meaning: str, value: float) -> None:
        metric = prometheus_client.Gauge(f"runstow_{name}", meaning, ["store"], registry=registry)
        metric.labels(store).set(value)

    gauge("last_scan_timestamp_seconds", "When every watch was last scanned.", _last_scan(state))
    labels = ["store", "state"]
    runs = prometheus_client.Gauge("runstow_runs", "Runs by state.", labels, registry=registry)
    for name in RUN_STATES:
        runs.labels(store, name).set(sum(run["state"] == name for run in state["runs"]))
    meaning = "Runs by the state of their last job."
    jobs = prometheus_client.Gauge("runstow_jobs", meaning, labels, registry=registry)
    for name in get_args(JobState):
        jobs.labels(store, name).set(sum(run["job"] == name for run in state["runs"]))
    meaning = "The latest death of a job that has not been started again."
    gauge("last_death_timestamp_seconds", meaning, _last_death(state))
    repairs = prometheus_client.Counter(
        "runstow_repairs", "Repairs ever made.", ["store"], registry=registry
    )
    repairs.labels(store).inc(repairs_ever_made(Repository(state["store"]).open()))
    gauge("attention_findings", "Findings that need attention.", state["needs_attention"])
    space = state["space"]
    gauge("stored_bytes", "Disk that the store's objects take.", space["stored_bytes"])
    gauge("saved_bytes", "Disk saved by sharing and packing.", space["saved_bytes"])
    gauge("free_bytes", "Free space on the store's disk.", space["free_bytes"])
    push = state["push"]
    if push:
        gauge("push_lag_seconds", "How long the remote has been behind.", push["lag_seconds"])
    lines = prometheus_client.generate_latest(registry).splitlines(keepends=True)
    # A counter's _created series would say when the file was written, not when counting began.
    return b"".join(line for line in lines if b"_repairs_created" not in line)


def _last_scan(state: Status) -> float:
    """Of the agent that is furthest behind. In its first scan, an agent counts from its start."""
    agents = [agent for agent in state["agents"] if agent["state"] != "stopped"]
    return min((float(agent["last_scan"] or agent["started"]) for agent in agents), default=0)


def _last_death(state: Status) -> float:
    """A death that nobody saw counts from the run's last write."""
    times = [0.0]
    for run in state["runs"]:
        details = run["job_details"]
        if run["job"] == "died" and details:
            times.append(details["ended"] or run["written"] or details["started"] or 0)
    return max(times)


def write(repository: Repository, path: str) -> None:
    text = render(status(repository))
    with disk.replacing(path, 0o644, sync=False) as sink:
        sink.write(text)
