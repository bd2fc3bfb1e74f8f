import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.checkpoints import edit_json


@pytest.fixture(scope="session")
def altered(tiny, tmp_path_factory):
    """Makes a copy of the tiny model that often agrees with it, by adding noise to its weights."""

    def make(noise=0.05, padding=0, **config):
        folder = shutil.copytree(tiny, tmp_path_factory.mktemp("altered"), dirs_exist_ok=True)
        generator, tensors = torch.Generator().manual_seed(1), load_file(tiny / "model.safetensors")
        for name, tensor in tensors.items():
            if padding and ("embed_tokens" in name or "lm_head" in name):
                tensor = torch.cat([tensor, torch.zeros_like(tensor[:padding])])
                config["vocab_size"] = len(tensor)
            tensors[name] = (tensor * (1 + noise * torch.randn(tensor.shape, generator=generator))).to(tensor.dtype)
        save_file(tensors, folder / "model.safetensors")
        edit_json(folder / "config.json", **config)
        return folder

    return make
