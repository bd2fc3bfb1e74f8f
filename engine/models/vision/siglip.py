"""SigLIP's vision transformer, on which SmolVLM, MiniCPM-V, Molmo2 and Gemma 3 are built."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from engine.models.layers.loader import Loader
from engine.models.vision.tower import LayerLayout, Stack, Tower, TowerLayer, Work

DEFAULTS = {"hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6}
BASE_SIZES: dict[str, Any] = {
    **DEFAULTS,
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "image_size": 224,
    "patch_size": 16,
}
QKV = "self_attn.q_proj self_attn.k_proj self_attn.v_proj"
LAYER = LayerLayout(("layer_norm1", "layer_norm2"), QKV, "self_attn.out_proj", "mlp.fc1 mlp.fc2")


class SiglipTower(Tower):
    """A tower that is built on SigLIP, with learned positions that fit a picture of any shape."""

    def load_siglip(self, config: Mapping[str, Any], load: Loader) -> None:
        """Loads SigLIP's embeddings, layers and last norm."""
        config = {**DEFAULTS, **config}
        width, eps, self.patch = config["hidden_size"], config["layer_norm_eps"], config["patch_size"]
        self.side = config["image_size"] // self.patch  # of the grid of learned positions
        self._embed = load.linear("embeddings.patch_embedding", width, 3, self.patch, self.patch)
        self._positions = load.tensor("embeddings.position_embedding.weight", self.side**2, width)
        self.stack = siglip_stack(config, load.under("encoder.layers"), LAYER)
        self.last_norm = load.layer_norm("post_layernorm", width, eps)

    def embed(self, patches: Tensor, down: Tensor, across: Tensor) -> Tensor:
        """Returns the patches' embeddings, with their positions added.

        `down` and `across` say how far along the picture each row and column of patches lies, from 0 to 1.
        """
        edges = torch.arange(1 / self.side, 1.0, 1 / self.side)
        rows, columns = (torch.bucketize(fractions, edges, right=True) for fractions in (down, across))
        x = self._embed(patches)
        self.kernels.add(self.pick(self._positions, (rows[:, None] * self.side + columns).flatten().numpy()), x)
        return x

    def run_siglip(self, patches: Tensor, down: Tensor, across: Tensor) -> Work[Tensor]:
        """Embeds patches as `embed` does, and runs them through every layer and the last norm."""
        yield from self.stack.run(x := self.embed(patches, down, across))
        return self.last_norm(x)


def siglip_stack(config: Mapping[str, Any], load: Loader, layout: LayerLayout) -> Stack:
    """Loads SigLIP's layers, which lie right under the loader by their numbers."""
    width, middle, eps = config["hidden_size"], config["intermediate_size"], config["layer_norm_eps"]
    layers = (load.under(str(i)) for i in range(config["num_hidden_layers"]))
    blocks = [TowerLayer(layer, layout, width, middle, eps, config["hidden_act"]) for layer in layers]
    return Stack(blocks, width, width // config["num_attention_heads"])
