"""Did my runs survive the night? Put together from reports, logs and the repair journal."""

import time
from collections import Counter
from typing import Any

from runstow.store import pushing
from runstow.store.errors import RunstowError
from runstow.store.history.refs import Ref
from runstow.store.repository import Repository
from runstow.store.system import locks
from runstow.store.system.text import count
from runstow.store.upkeep import Upkeep
from runstow.watcher import watches
from runstow.watcher.agent import reports
from runstow.watcher.recovery import liveness, repair_history
from runstow.watcher.recovery.reports import RunReport, RunReports

RUN_STATES = ("ok", "running", "waiting", "attention")
_SILENT_SECONDS = 120


def status(root: Repository) -> dict[str, Any]:
    root.open()
    run_reports = RunReports(root).of_existing_runs()
    every = repair_history.within(root, "/", [report["path"] for report in run_reports])
    made = Counter(
        r.record["dir"] for r in every if r.state == "done" and not r.record.get("undoes")
    )
    agents = [_agent(root, name, report) for name, report in reports.each(root)]
    runs = [_run(root, report, made[report["path"]]) for report in run_reports]
    problems = [
        problem for agent in agents if agent["state"] == "running" for problem in agent["problems"]
    ]
    problems += [
        f"the agent for {', '.join(a['watches'])} is {a['state']}"
        for a in agents
        if a["state"] in ("dead", "hung")
    ]
    if damaged := Upkeep(root).known_damage():
        problems.append(
            f"the store has damage in {count(len(damaged), 'place')}; run `runstow verify --repair`"
        )
    push: dict[str, Any] | None = dict(pushing.state(root) or {}) or None
    if push:
        behind_since = push.get("behind_since")
        push["lag_seconds"] = max(0, root.clock.now() - behind_since) if behind_since else 0
        if push.get("error"):
            problems.append(f"pushing fails: {push['error']}")
    return {
        "push": push,
        "store": root.path,
        "agents": agents,
        "watches": [{"name": watch.name, "path": watch.path} for watch in watches.recorded(root)],
        "runs": runs,
        "repairs": made.total(),
        "problems": problems,
        "space": Upkeep(root).space(),
        "needs_attention": len(problems) + sum(len(run["attention"]) for run in runs),
    }


def _agent(root: Repository, name: str, report: dict[str, Any]) -> dict[str, Any]:
    if locks.is_locked(root.at(f"locks/agent-{name}")):
        state = "hung" if time.time() - report["seen"] > _SILENT_SECONDS else "running"
    else:
        state = "stopped" if report["stopped"] else "dead"
    return {key: value for key, value in report.items() if key != "stopped"} | {"state": state}


def _run(root: Repository, report: RunReport, repairs_made: int) -> dict[str, Any]:
    left: dict[str, list[Any]] = {
        state: [o for o in report["left"] if o["state"] == state] for state in RUN_STATES
    }
    if left["attention"]:
        state = "attention"
    elif left["running"] or liveness.is_held(report["path"]):
        state = "running"
    else:
        state = "waiting" if left["waiting"] else "ok"
    newest = None
    try:
        if "ref" in report and (head := Ref(root, report["ref"]).head()) and head.hash:
            newest = {key: head.record[key] for key in ("ref", "hash", "time", "meta")}
    except RunstowError as error:
        left["attention"].append(
            {"path": report["path"], "text": str(error), "command": "runstow verify"}
        )
        state = "attention"
    return {
        **{key: report.get(key) for key in ("name", "path", "checked", "written")},
        "state": state,
        "newest": newest,
        "repairs": repairs_made,
        "attention": left["attention"],
        "waiting": left["waiting"],
    }
