"""Real training runs, whose checkpoints `pack` is measured on."""

from pathlib import Path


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
