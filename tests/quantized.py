"""Tiny quantized checkpoints: those that the formats' makers wrote, and any other in FP8 or GPTQ."""

import hashlib
import json
import re
import shutil
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from tests.checkpoints import edit_json, make_checkpoint

FIXTURES = Path(__file__).parent / "fixtures" / "quantized"
NAMES = sorted(path.stem for path in FIXTURES.glob("*.safetensors"))
PROJECTIONS = re.compile(r".*layers?\.\d+\..*(_proj|query|key|value|dense)\.weight")


def digest(matrix):
    """A digest of a matrix's values in float32, in which the two zeros are one."""
    return hashlib.sha256((matrix.float() + 0.0).contiguous().numpy().tobytes()).hexdigest()[:16]


def make_base(folder):
    """The model whose matrices the fixtures replace. Its MLP is two and a half groups of 64."""
    return make_checkpoint(folder, dtype="float16", num_hidden_layers=1, intermediate_size=160, vocab_size=320)


def edit_tensors(folder, changes):
    """Adds or replaces tensors, and removes those that are None."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()} | changes
    kept = {name: tensor.contiguous() for name, tensor in tensors.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})


def apply_fixture(base, name, folder):
    """Makes a checkpoint of `make_base`'s and a fixture. Returns its matrices' digests, as its makers read them."""
    shutil.copytree(base, folder, dirs_exist_ok=True)
    with safe_open(path := FIXTURES / f"{name}.safetensors", "pt") as file:
        metadata = file.metadata()
    digests = json.loads(metadata["digests"])
    edit_tensors(folder, dict.fromkeys(digests) | load_file(path))
    if metadata["file"] == "config.json":
        edit_json(folder / "config.json", quantization_config=json.loads(metadata["config"]))
    else:
        (folder / metadata["file"]).write_text(metadata["config"])
    return digests


def quantize(plain, folder, method, chosen=PROJECTIONS):
    """Copies a checkpoint with its projections quantized, and leaves the original with the dequantized ones."""
    shutil.copytree(plain, folder, dirs_exist_ok=True)
    stored, rounded = {}, {}
    for name, weight in load_file(plain / "model.safetensors").items():
        if chosen.fullmatch(name) and weight.ndim == 2:
            parts, rounded[name] = {"fp8": _fp8, "gptq": _gptq}[method](weight.float())
            stored |= {name: None} | {name.removesuffix("weight") + suffix: one for suffix, one in parts.items()}
    assert rounded
    edit_tensors(folder, stored)
    edit_tensors(plain, rounded)
    config = {"bits": 4, "group_size": 16, "desc_act": True} if method == "gptq" else {}
    edit_json(folder / "config.json", quantization_config={"quant_method": method, **config})
    return folder


def _fp8(weight):
    scales = weight.abs().amax(1, keepdim=True) / 400
    values = (weight / scales).to(torch.float8_e4m3fn)
    return {"weight": values, "weight_scale": scales, "input_scale": torch.ones(())}, values.float() * scales


def _gptq(weight):
    (outputs, inputs), generator = weight.shape, torch.Generator().manual_seed(0)
    groups = torch.randperm(inputs, generator=generator) // 16
    scales = (weight.std() * (0.3 + 0.2 * torch.rand(-(-inputs // 16), outputs, generator=generator))).half()
    values = (weight.T / scales[groups]).round().clamp(-8, 7)
    words = ((values.long() + 8).view(-1, 8, outputs) << 4 * torch.arange(8)[:, None]).sum(1).int()
    zeros = torch.full((len(scales), outputs // 8), 0x77777777, dtype=torch.int32)
    return {"qweight": words, "qzeros": zeros, "scales": scales, "g_idx": groups.int()}, (values * scales[groups]).T
