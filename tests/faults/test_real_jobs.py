import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import faults
import pytest
from helpers import IS_LONG, SUPPORT

pytestmark = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ("torch", "transformers", "accelerate"))),
    reason="needs torch, transformers and accelerate",
)


def _killing(job, kills):
    subprocess.run([sys.executable, SUPPORT / "real_jobs.py", job, str(kills)], check=True)
    faults.tally(job, result := json.loads(Path("result.json").read_text()))
    return result


def test_a_trainer_resumes_to_the_weights_of_an_unbroken_run():
    assert _killing("trainer", 60 if IS_LONG else 4)["repaired"]


@pytest.mark.skipif(not IS_LONG, reason="downloads distilgpt2; `make test-long` runs it")
def test_each_recovered_row_equals_that_of_an_unbroken_run():
    assert _killing("census", 30)["rows"]
