"""Start the agent, kill a writer, and watch its layer come back."""

import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import extractor
import numpy as np

RUNSTOW = [sys.executable, "-m", "runstow.cli"]
LAYER = "runs/llama/census/l0_census_raw.npz"


def show(*arguments: str) -> str:
    print(f"\n$ runstow {shlex.join(arguments)}")
    said = subprocess.run([*RUNSTOW, *arguments], check=True, stdout=subprocess.PIPE, text=True)
    print(said.stdout, end="")
    return said.stdout.strip()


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


def main() -> None:
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory(prefix="demo-") as folder:
        os.chdir(folder)
        os.environ["RUNSTOW_STORE"] = f"{folder}/store"
        os.mkdir("runs")
        arguments = [
            "agent",
            "runs",
            "--stall-after",
            "1s",
            "--abandon-after",
            "2s",
            "--min-free",
            "0",
        ]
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


if __name__ == "__main__":
    main()
