"""A Hugging Face Trainer that keeps two checkpoints, and ends by loading the best.

It learns random tokens by heart, so its best checkpoint is an early one, and has to outlast the
rotation and every move.
"""

import os
import sys

import reporting
import small_model
import torch
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)
from transformers.trainer_utils import get_last_checkpoint


class Reporter(TrainerCallback):
    """Says what the Trainer does. Each save follows an evaluation."""

    def on_step_begin(self, args, state, control, **_):
        reporting.step(state.global_step + 1)

    def on_evaluate(self, args, state, control, **_):
        reporting.saving(state.global_step)

    def on_save(self, args, state, control, model, **_):
        reporting.saved(state.global_step)
        if state.global_step == state.max_steps:
            small_model.report_weights(model)


def _rows(count):
    return [{"input_ids": ids, "labels": ids} for ids in torch.randint(32, (count, 8))]


def main(folder, steps):
    set_seed(0)
    width = small_model.WIDTH // 4
    shape = {"n_layer": 1, "n_head": 1, "n_embd": width, "n_positions": 8, "vocab_size": 32}
    model = GPT2LMHeadModel(GPT2Config(bos_token_id=0, eos_token_id=0, **shape))
    arguments = TrainingArguments(
        folder,
        max_steps=steps,
        learning_rate=0.01,
        per_device_train_batch_size=2,
        eval_strategy="steps",
        eval_steps=reporting.SAVE_EVERY,
        save_steps=reporting.SAVE_EVERY,
        save_total_limit=2,
        load_best_model_at_end=True,
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
    )
    trainer = Trainer(
        model, arguments, train_dataset=_rows(20), eval_dataset=_rows(8), callbacks=[Reporter()]
    )
    last = get_last_checkpoint(folder) if os.path.isdir(folder) else None
    trainer.train(resume_from_checkpoint=last)
    trainer.save_model(os.path.join(folder, "final"))
    small_model.report_weights(model)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
