"""The data that the benchmarks run on."""

import json
from pathlib import Path

import numpy as np

# One row of an 8B model's census layer: how many fields have each shape.
_ROW = {(14336,): 6, (4096,): 2, (32, 128): 4, (8, 128): 4}


def large_files(folder: Path, count: int, megabytes: int) -> Path:
    """As incompressible as float32 weights nearly are, and with no block repeated."""
    folder.mkdir(parents=True, exist_ok=True)
    generator = np.random.default_rng(0)
    for number in range(count):
        with open(folder / f"step_{number}.pt", "wb") as file:
            for _ in range(megabytes // 4):
                file.write(generator.standard_normal(1_000_000, np.float32).data)
    return folder


def small_files(folder: Path, count: int) -> Path:
    generator = np.random.default_rng(0)
    for number, size in enumerate(generator.integers(2_000, 30_000, count)):
        (inner := folder / f"case_{number // 100}").mkdir(parents=True, exist_ok=True)
        (inner / f"chunk_{number}.bin").write_bytes(generator.bytes(int(size)))
    return folder


def census(folder: Path, layers: int = 4, chunks: int = 8) -> Path:
    generator = np.random.default_rng(0)
    shapes = [shape for shape, fields in _ROW.items() for _ in range(fields)]
    for field, shape in enumerate(shapes):
        values = generator.standard_normal((256, *shape), np.float32)
        for layer in range(layers):
            (scratch := folder / f"l{layer}_census_raw.tmp").mkdir(parents=True, exist_ok=True)
            for chunk in range(chunks):
                values[0] = layer + chunk / 64
                np.save(scratch / f"field{field}_chunk{chunk:06d}.npy", values)
    for scratch in folder.iterdir():
        rows = (json.dumps({"row": row, "prompt": "word " * 16}) for row in range(256 * chunks))
        (scratch / "_metadata.jsonl").write_text("\n".join(rows) + "\n")
    return folder


def fine_tuning(folder: Path) -> Path:
    """60 steps of distilgpt2 on Python's help texts, saved every 10. Needs transformers."""
    import pydoc_data.topics

    import safetensors.torch
    import torch
    import transformers

    model_name, help_texts = "distilbert/distilgpt2", " ".join(pydoc_data.topics.topics.values())
    tokens = transformers.AutoTokenizer.from_pretrained(model_name).encode(help_texts)
    windows = torch.tensor(tokens).unfold(0, 128, 1)
    for kind in ("bf16", "frozen", "full"):
        (folder / kind).mkdir(parents=True)
    for is_frozen in (False, True):
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_pretrained(model_name).train()
        trained = [model.transformer.h[-1], model.transformer.ln_f] if is_frozen else [model]
        model.requires_grad_(False)
        optimizer = torch.optim.AdamW(
            [p for m in trained for p in m.requires_grad_().parameters()], 2e-5
        )
        for save in range(6):
            for _ in range(10):
                batch = windows[torch.randint(len(windows), (2,))]
                optimizer.zero_grad()
                model(batch, labels=batch).loss.backward()
                optimizer.step()
            state = {"weights": model.state_dict(), "adam": optimizer.state_dict()}
            if is_frozen or save < 3:
                torch.save(state, folder / ("frozen" if is_frozen else "full") / f"{save}.pt")
            if not is_frozen:
                halved = {name: p.data.to(torch.bfloat16) for name, p in model.named_parameters()}
                safetensors.torch.save_file(halved, folder / f"bf16/{save}.safetensors")
    return folder
