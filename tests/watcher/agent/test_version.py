"""`status` tells which version an agent runs, and when that is not the installed one."""

from importlib import metadata

import pytest
from helpers import agent, cli, cli_json, repository

from runstow.watcher.agent.reports import AgentReports


def test_an_agent_reports_the_installed_version(run):
    with agent(run):
        (state,) = cli_json("status")
        said = cli("status").out
    assert state["agents"][0]["version"] == state["version"] == metadata.version("runstow")
    assert f"version {state['version']}" in said and "restart" not in said


@pytest.mark.parametrize(("fields", "shown"), [({"version": "0.0.7"}, "0.0.7"), ({}, "0.1")])
def test_another_version_is_pointed_out_but_needs_no_attention(store, fields, shown):
    opened = repository(store).create()
    now = opened.clock.now()
    report = {"pid": 7, "host": "a", "started": now, "seen": now, "last_scan": now}
    report |= {"stopped": False, "watches": ["runs"], "problems": []}
    reports = AgentReports(opened)
    reports.write("old", report | fields)
    with reports.alive_as("old"):
        said = cli("status").out
        assert cli_json("status")[0]["agents"][0]["version"] == fields.get("version")
    assert f"version {shown}," in said
    assert f"{metadata.version('runstow')} is installed; restart the agent" in said
