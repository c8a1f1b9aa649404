"""A tiny Hugging Face Trainer job for docs/sweep.md. It knows nothing of runstow."""

import argparse
import os
import signal

import torch
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

TOKENS = 32
LENGTH = 8


class Killer(TrainerCallback):
    """Kills the job at a step, as the kernel does when memory runs out."""

    def __init__(self, step: int | None) -> None:
        self.step = step

    def on_step_end(self, args, state, control, **_) -> None:
        if state.global_step == self.step:
            os.kill(os.getpid(), signal.SIGKILL)


def counting_rows(count: int) -> list[dict[str, torch.Tensor]]:
    """Each row counts upwards from a random token."""
    rows = (torch.randint(TOKENS, (count, 1)) + torch.arange(LENGTH)) % TOKENS
    return [{"input_ids": row, "labels": row} for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--lr", type=float, required=True)
    parser.add_argument("--die-at", type=int, metavar="STEP")
    options = parser.parse_args()

    set_seed(0)
    shape = {"vocab_size": TOKENS, "n_positions": LENGTH, "n_embd": 32, "n_layer": 1, "n_head": 1}
    config = GPT2Config(bos_token_id=0, eos_token_id=0, **shape)
    arguments = TrainingArguments(
        options.folder,
        learning_rate=options.lr,
        max_steps=30,
        eval_strategy="steps",
        eval_steps=10,
        save_steps=10,
        metric_for_best_model="eval_loss",
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
    )
    trainer = Trainer(
        GPT2LMHeadModel(config),
        arguments,
        train_dataset=counting_rows(80),
        eval_dataset=counting_rows(16),
        callbacks=[Killer(options.die_at)],
    )
    trainer.train()


if __name__ == "__main__":
    main()
