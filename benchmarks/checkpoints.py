"""Real training runs of distilgpt2, whose checkpoints `pack` is measured on.

`python benchmarks/checkpoints.py DIR` builds them, 11 GB, for `run.py --checkpoints DIR`.
It needs torch and transformers, and downloads the model. Each run saves every 10 steps.

    bf16     6 bf16 snapshots of a fine-tuning run, at a learning rate of 2e-5
    long     30 bf16 snapshots of that run, of which `bf16` has the first six
    full     the first 3 float32 checkpoints of that run, with Adam's state
    frozen   6 float32 checkpoints of a run that trains only the last block, with Adam's state
    scratch  6 bf16 snapshots of a run from random weights, at a learning rate of 1e-3
"""

import sys
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

SETS = ("bf16", "long", "scratch", "frozen", "full")
_MODEL = "distilbert/distilgpt2"
_STEPS_PER_SAVE = 10
_WINDOWS_PER_BATCH = 2
_WINDOW_TOKENS = 128


def build(folder: Path) -> Path:
    import torch
    import transformers

    for name in SETS:
        (folder / name).mkdir(parents=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(_MODEL)
    tokens = torch.tensor(tokenizer.encode("\n".join(topics.values())))
    torch.manual_seed(0)
    _fine_tune(folder, tokens)
    _train_last_block(folder, tokens)
    _train_from_scratch(folder, tokens)
    return folder


def _fine_tune(folder: Path, tokens) -> None:
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(_MODEL)
    for step, optimizer in _train(model, tokens, learning_rate=2e-5, saves=30):
        snapshot = _save_snapshot(folder / "long", model, step)
        if step <= 6 * _STEPS_PER_SAVE:
            (folder / "bf16" / snapshot.name).hardlink_to(snapshot)
        if step <= 3 * _STEPS_PER_SAVE:
            _save_checkpoint(folder / "full", model, optimizer, step)


def _train_last_block(folder: Path, tokens) -> None:
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(_MODEL)
    model.requires_grad_(False)
    model.transformer.h[-1].requires_grad_(True)
    model.transformer.ln_f.requires_grad_(True)
    for step, optimizer in _train(model, tokens, learning_rate=2e-5, saves=6):
        _save_checkpoint(folder / "frozen", model, optimizer, step)


def _train_from_scratch(folder: Path, tokens) -> None:
    import transformers

    config = transformers.AutoConfig.from_pretrained(_MODEL)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for step, _optimizer in _train(model, tokens, learning_rate=1e-3, saves=6):
        _save_snapshot(folder / "scratch", model, step)


def _train(model, tokens, *, learning_rate: float, saves: int) -> Iterator[tuple[int, object]]:
    """Train on random windows of the text. Yields the step and the optimizer when a save is due."""
    import torch

    model.train()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=learning_rate, fused=True)
    windows = tokens.unfold(0, _WINDOW_TOKENS, 1)
    for step in range(1, saves * _STEPS_PER_SAVE + 1):
        batch = windows[torch.randint(len(tokens) - _WINDOW_TOKENS, (_WINDOWS_PER_BATCH,))]
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % _STEPS_PER_SAVE == 0:
            yield step, optimizer


def _save_snapshot(folder: Path, model, step: int) -> Path:
    import safetensors.torch

    path = folder / f"step_{step:03d}.safetensors"
    weights = {name: weight.detach().bfloat16() for name, weight in model.named_parameters()}
    safetensors.torch.save_file(weights, path)
    return path


def _save_checkpoint(folder: Path, model, optimizer, step: int) -> None:
    import torch

    state = {"model": model.state_dict(), "opt": optimizer.state_dict(), "step": step}
    torch.save(state, folder / f"step_{step:03d}.pt")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    build(Path(sys.argv[1]))
