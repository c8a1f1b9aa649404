"""Real programs, killed with SIGKILL. Run as a script, so that it can fork with torch loaded."""

import json
import os
import random
import signal
import sys
import time
import traceback
from pathlib import Path

import job_records
import numpy as np
import torch
import transformers
from helpers import left, recover
from scenes import lines

from runstow.store import Store


def killed(job, point=None, delay=0.0):
    """Kill `job` `delay` seconds after its `point`-th change to a file. False if it ends first."""
    if (pid := os.fork()) == 0:
        changes = iter(range(10**9))

        def watch(event, arguments):
            is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
            is_change = is_write or event in ("os.rename", "os.remove", "os.mkdir", "os.rmdir")
            if is_change and next(changes) == point and os.fork() == 0:
                os.closerange(3, 999)
                time.sleep(delay)
                os.kill(parent, signal.SIGKILL) if os.getppid() == parent else None
                os._exit(0)

        try:
            parent = os.getpid()
            sys.addaudithook(watch)
            job()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    status = os.waitpid(pid, 0)[1]
    assert status in (0, signal.SIGKILL)
    return bool(status)


def train(run):
    transformers.set_seed(0)
    shape = {"n_layer": 1, "n_head": 1, "n_embd": 16, "n_positions": 8, "vocab_size": 32}
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(bos_token_id=0, eos_token_id=0, **shape)
    )
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(32, (20, 8))]
    saving = {
        "save_steps": 2,
        "save_total_limit": 2,
        "max_steps": 8,
        "per_device_train_batch_size": 2,
    }
    arguments = transformers.TrainingArguments(
        run, use_cpu=True, disable_tqdm=True, report_to=[], learning_rate=0.01, **saving
    )
    last = transformers.trainer_utils.get_last_checkpoint(run) if os.path.isdir(run) else None
    transformers.Trainer(model, arguments, train_dataset=rows).train(resume_from_checkpoint=last)


def trainer(kills):
    chance, done, repaired, with_one = random.Random(0), 0, 0, 0
    killed(lambda: train("unbroken"))
    wanted = Path("unbroken/checkpoint-8/model.safetensors").read_bytes()
    for attempt in range(10 * kills):
        os.mkdir(run := f"run-{attempt}")
        if not killed(lambda run=run: train(run), chance.randrange(60), chance.choice([0, 0.002])):
            continue
        with_one += list(Path(run).glob("checkpoint-*")) == [Path(run, "checkpoint-2")]
        # Only a death tells a first save that was cut short from a model.
        job_records.record(Path(run).absolute(), "died", name=run)
        outcomes = recover(run, writer_gone=True)
        repaired += any(outcome.state == "repaired" for outcome in outcomes)
        assert not any(outcome.blocks_resume for outcome in left(outcomes))
        if not os.path.isdir(f"{run}/checkpoint-8"):
            killed(lambda run=run: train(run))
        recover(run, writer_gone=True)
        assert Store().resolve(f"{run}/checkpoints//model.safetensors").read_bytes() == wanted
        if (done := done + 1) == kills:
            return {"kills": done, "repaired": repaired, "with one checkpoint": with_one}
    raise AssertionError("the job keeps ending before it is killed")


def extract(model, batches, run):
    """Three layers in the extractor's layout: the journal runs ahead, and no chunk is synced."""
    scratches = [Path(run, f"l{layer}_census_raw.tmp") for layer in range(3)]
    for scratch in scratches:
        scratch.mkdir(parents=True)
    journals = [os.open(s / "_metadata.jsonl", os.O_WRONLY | os.O_CREAT, 0o644) for s in scratches]
    for number, batch in enumerate(batches):
        with torch.no_grad():
            states = model(batch, output_hidden_states=True).hidden_states[1:]
        for scratch, journal, state in zip(scratches, journals, states, strict=False):
            os.write(journal, lines({"ids": ids} for ids in batch.tolist()))
            for field, values in {"last_token": state[:, -1], "mean_tokens": state.mean(1)}.items():
                np.save(scratch / f"{field}_batch{number}.npy", values.numpy())


def census(kills):
    name, chance = "distilbert/distilgpt2", random.Random(0)
    model = transformers.AutoModel.from_pretrained(name).eval()
    tokens = transformers.AutoTokenizer.from_pretrained(name).encode(random.__doc__)
    batches = torch.tensor(tokens[: 8 * 2 * 8]).view(8, 2, 8)
    killed(lambda: extract(model, batches, "unbroken"))
    recover("unbroken", writer_gone=True)
    done = layers = rows = reported = 0
    for attempt in range(10 * kills):
        run = f"run-{attempt}"
        if not killed(
            lambda run=run: extract(model, batches, run),
            chance.randrange(5, 54),
            chance.random() / 999,
        ):
            continue
        reported += len(left(recover(run, writer_gone=True)))
        for entry in Store().ls(f"{run}/"):
            found, whole = (
                np.load(Store().resolve(f"{top}/{entry.name}")) for top in (run, "unbroken")
            )
            described = json.loads(found["_metadata"].tobytes())
            assert described == json.loads(whole["_metadata"].tobytes())[: len(described)]
            for field in ("last_token", "mean_tokens"):
                assert found[field].tobytes() == whole[field][: len(described)].tobytes()
            layers, rows = layers + 1, rows + len(described)
        if (done := done + 1) == kills:
            assert layers + reported == 3 * kills and layers > reported
            return {"kills": done, "layers": layers, "rows": rows, "reported": reported}
    raise AssertionError("the job keeps ending before it is killed")


if __name__ == "__main__":
    assert transformers.Trainer and transformers.GPT2LMHeadModel  # imported once, before any fork
    result = {"trainer": trainer, "census": census}[sys.argv[1]](int(sys.argv[2]))
    Path("result.json").write_text(json.dumps(result))
