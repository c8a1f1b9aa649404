"""Records of jobs, for tests of what is made of them."""

import time

from helpers import repository

from runstow.watcher.recovery import jobs


def record(folder, state, command="python train.py", name="run"):
    """Of a job that has just ended."""
    job = jobs.new_job(command, 2, time.time() - 60)
    job.update(state=state, ended=time.time(), paths=[str(folder / "model.pt")])
    job["why"] = "killed by SIGKILL" if state == "died" else ""
    jobs.JobRecords(repository()).write(str(folder), name, job)
