"""Kill two jobs: one resumes on an empty node, and the agent brings back the other's layer."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import extractor
import numpy as np
import trainer

RUNSTOW = [sys.executable, "-m", "runstow.cli"]
LAYER = "runs/llama/census/l0_census_raw.npz"


def show(*arguments: str) -> str:
    print(f"\n$ runstow {shlex.join(arguments)}")
    said = subprocess.run([*RUNSTOW, *arguments], check=True, stdout=subprocess.PIPE, text=True)
    print(said.stdout, end="")
    return said.stdout.strip()


def start_training(node: str) -> subprocess.Popen[str]:
    """Each node has a directory and a store of its own. They share only the remote."""
    os.mkdir(node)
    print(f"\n{node}$ runstow run --restore gpt -- python trainer.py gpt")
    return subprocess.Popen(
        [*RUNSTOW, "run", "--restore", "gpt", "--", sys.executable, trainer.__file__, "gpt"],
        cwd=node,
        env=os.environ | {"RUNSTOW_STORE": "store", "RUNSTOW_REMOTE": os.path.abspath("remote")},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def follow(job: subprocess.Popen[str], until: str | None = None) -> str:
    """Print the job's lines up to one that has `until`, or to its end. Returns them."""
    said = ""
    for line in job.stdout:
        print(line, end="")
        said += line
        if until and until in line:
            break
    return said


def resume_on_another_node() -> None:
    subprocess.run([*RUNSTOW, "--store", "remote", "init"], check=True, stdout=subprocess.DEVNULL)
    with start_training("node-a") as job:
        try:
            follow(job, until="snapshot at step")
            # The first push to end may have begun before that snapshot.
            follow(job, until="pushed")
            follow(job, until="pushed")
        finally:
            os.killpg(job.pid, signal.SIGKILL)
    shutil.rmtree("node-a")
    print("\nKilled runstow and the job with SIGKILL, and deleted the node's run and its store.")

    with start_training("node-b") as job:
        said = follow(job)
    weights = trainer.first_weights()
    for step in range(1, trainer.STEPS + 1):
        trainer.train_one_step(weights, step)
    if "starting at step 1\n" in said or trainer.checksum(weights) not in said:
        sys.exit("the job did not resume to the weights of an unbroken run")
    print("\nThe job resumed, and ended with the weights of an unbroken run.\n")


def kill_a_writer() -> None:
    command = [sys.executable, extractor.__file__, "runs/llama"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as writer:
        for _ in range(6):
            writer.stdout.readline()
        writer.kill()
    chunks = len(list(Path("runs").rglob("*.npy")))
    last = Path("runs/llama/manifest.jsonl").read_text().splitlines()[-1]
    print(f"\nKilled the extractor with SIGKILL. It left {chunks} chunks and no .npz,")
    print(f"and its manifest ends in: {last}\n")


def wait_for_the_agent() -> None:
    deadline = time.monotonic() + 60
    while Path("runs/llama/census/l0_census_raw.tmp").exists():
        if time.monotonic() > deadline:
            sys.exit("the agent did not recover the layer within a minute")
        time.sleep(0.1)
    time.sleep(1.5)


def recover_a_layer() -> None:
    os.mkdir("runs")
    arguments = shlex.split("agent runs --stall-after 1s --abandon-after 2s --min-free 0")
    print(f"$ runstow {shlex.join(arguments)} &")
    with subprocess.Popen([*RUNSTOW, *arguments], stderr=subprocess.STDOUT) as agent:
        try:
            kill_a_writer()
            wait_for_the_agent()
            show("status")
            show("log", LAYER)
            path = show("resolve", show("resolve", LAYER, "--hash")[:12])
            rows = np.load(path)["last_token"]
            written = [extractor.activations(n) for n in range(len(rows) // extractor.ROWS)]
            np.testing.assert_array_equal(rows, np.concatenate(written).astype(np.float16))
            print(f"\nAll {len(rows)} recovered rows equal what the extractor computed.\n")
        finally:
            agent.terminate()


def main() -> None:
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory(prefix="demo-") as folder:
        os.chdir(folder)
        os.environ["RUNSTOW_STORE"] = f"{folder}/store"
        os.environ.pop("RUNSTOW_REMOTE", None)  # The demo must not push to the user's bucket.
        print("1. A training job loses its node.")
        resume_on_another_node()
        print("2. A writer dies in the middle of a layer.\n")
        recover_a_layer()


if __name__ == "__main__":
    main()
