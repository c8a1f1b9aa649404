"""Did my runs survive the night? Put together from reports, logs and the repair journal."""

from typing import Any, TypedDict

from runstow.store import pushing
from runstow.store.repository import Repository
from runstow.store.system.text import count
from runstow.store.upkeep import Space, Upkeep
from runstow.watcher import watches
from runstow.watcher.agent import run_status
from runstow.watcher.agent.reports import AgentReports, installed_version
from runstow.watcher.agent.run_status import RunStatus
from runstow.watcher.recovery import repair_history
from runstow.watcher.recovery.disabled_layouts import DisabledLayouts
from runstow.watcher.recovery.dismissals import Dismissals
from runstow.watcher.recovery.repair_history import Repair
from runstow.watcher.recovery.reports import RunReport, RunReports

_HUNG_AFTER_SECONDS = 120


class Status(TypedDict):
    """What `status --json` prints."""

    push: dict[str, Any] | None  # the state of pushes, and `lag_seconds`
    store: str
    version: str | None  # the installed one
    agents: list[dict[str, Any]]  # each agent's report, and its `state`
    watches: list[dict[str, str]]
    runs: list[RunStatus]
    repairs: int
    problems: list[str]  # those that are no single run's
    space: Space
    needs_attention: int
    dismissed: int  # findings that would need attention, had the user not accepted them


def status(repository: Repository) -> Status:
    upkeep = Upkeep(repository.open())
    run_reports = RunReports(repository).of_existing_runs()
    repairs = _standing_repairs(repository, run_reports)
    agent_reports = AgentReports(repository).items()
    agents = [_agent(repository, name, dict(report)) for name, report in agent_reports]
    overview = repository.overview(run_status.telling_heads)
    runs = run_status.runs_in(repository, overview.runs, run_reports, repairs)
    push = _push(repository)
    problems = _problems_of_agents(agents)
    problems += DisabledLayouts(repository).problems()
    damaged = upkeep.known_damage()
    if damaged:
        places = count(len(damaged), "place")
        problems.append(f"the store has damage in {places}; run `runstow verify --repair`")
    if push and push.get("error"):
        problems.append(f"pushing fails: {push['error']}")
    dismissals_problem = Dismissals(repository).problem()
    if dismissals_problem:
        problems.append(dismissals_problem)
    recorded = watches.recorded(repository)
    return {
        "push": push,
        "store": repository.path,
        "version": installed_version(),
        "agents": agents,
        "watches": [{"name": watch.name, "path": watch.path} for watch in recorded],
        "runs": runs,
        "repairs": len(repairs),
        "problems": problems,
        "space": upkeep.space(overview.entry_bytes),
        "needs_attention": len(problems) + sum(len(run["attention"]) for run in runs),
        "dismissed": sum(len(run["dismissed"]) for run in runs),
    }


def _standing_repairs(repository: Repository, run_reports: list[RunReport]) -> list[Repair]:
    """The repairs that were made and not undone, newest first."""
    run_folders = [report["path"] for report in run_reports]
    repairs = repair_history.within(repository, "/", run_folders)
    return [repair for repair in repairs if repair.state == "done" and not repair.is_undo]


def _agent(repository: Repository, name: str, report: dict[str, Any]) -> dict[str, Any]:
    has_stopped = report.pop("stopped")
    report.setdefault("version", None)
    if not AgentReports(repository).is_alive(name):
        report["state"] = "stopped" if has_stopped else "dead"
    elif repository.clock.now() - report["seen"] > _HUNG_AFTER_SECONDS:
        report["state"] = "hung"
    else:
        report["state"] = "running"
    return report


def _problems_of_agents(agents: list[dict[str, Any]]) -> list[str]:
    problems = []
    for agent in agents:
        if agent["state"] == "running":
            problems += agent["problems"]
    for agent in agents:
        if agent["state"] in ("dead", "hung"):
            problems.append(f"the agent for {', '.join(agent['watches'])} is {agent['state']}")
    return problems


def _push(repository: Repository) -> dict[str, Any] | None:
    state = pushing.state(repository)
    if not state:
        return None
    behind_since = state.get("behind_since")
    lag_seconds = max(0, repository.clock.now() - behind_since) if behind_since else 0
    return {**state, "lag_seconds": lag_seconds}
