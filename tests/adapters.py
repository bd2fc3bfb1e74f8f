"""Tiny random LoRA adapters, written by peft itself."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.engine.driving import load_reference


def make_adapter(base, folder: Path, *, seed=0, dtype="float32", **settings):
    """Saves an adapter of a checkpoint or a model, and returns peft's model of it. A and B are both random."""
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear", **settings})
    model = get_peft_model(load_reference(base) if isinstance(base, Path) else base, config).eval()
    generator, stored = torch.Generator().manual_seed(seed), getattr(torch, dtype)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_" in name and parameter.ndim == 2:
                noise = torch.randn(parameter.shape, generator=generator)
                parameter.copy_((noise * 0.6 * parameter.shape[1] ** -0.5).to(stored))
    model.save_pretrained(folder, save_embedding_layers=False)
    edit_tensors(folder, lambda tensors: {name: one.to(stored) for name, one in tensors.items()})
    return model


def edit_tensors(folder: Path, change):
    path = folder / "adapter_model.safetensors"
    save_file(change({name: one.clone() for name, one in load_file(path).items()}), path)
