"""GPT-2 in plain PyTorch, from a SoyBean model file. The loss is inside the network, so torch.compile can fuse it."""

from pathlib import Path
from typing import Any

import torch
import yaml
from torch import nn
from torch.nn import functional

from pytorch_model import Model


class Block(nn.Module):  # type: ignore[misc]
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        width = config["n_embd"]
        self.heads, self.attention_dropout = config["n_head"], config["attn_pdrop"]
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.projection = nn.Sequential(nn.Linear(width, width), nn.Dropout(config["resid_pdrop"]))
        wide = [nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU("tanh")]
        self.mlp = nn.Sequential(*wide, nn.Linear(4 * width, width), nn.Dropout(config["resid_pdrop"]))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        # Under tensor parallelism, qkv gives only this rank's heads.
        q, k, v = self.qkv(x).unflatten(-1, (3, -1, x.shape[-1] // self.heads)).permute(2, 0, 3, 1, 4).unbind()
        seen = functional.scaled_dot_product_attention(q, k, v, dropout_p=self.attention_dropout, is_causal=True)
        x = x + self.projection(seen.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Gpt2(nn.Module):  # type: ignore[misc]
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.words = nn.Parameter(0.02 * torch.randn(config["vocab_size"], config["n_embd"]))
        self.places = nn.Parameter(0.02 * torch.randn(config["n_positions"], config["n_embd"]))
        blocks = [Block(config) for _ in range(config["n_layer"])]
        self.body = nn.Sequential(nn.Dropout(config["embd_pdrop"]), *blocks, nn.LayerNorm(config["n_embd"]))

    def blocks(self) -> list[Block]:
        return list(self.body)[1:-1]

    def forward(self, ids: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        hidden = self.body(functional.embedding(ids, self.words) + self.places[: ids.shape[1]])
        return functional.cross_entropy(functional.linear(hidden, self.words).flatten(0, 1), labels.flatten())


class Gpt2Model(Model):
    """It has no layers by name, and so no weights to exchange with SoyBean."""

    def __init__(self, path: Path, context: int | None, dropout: bool) -> None:
        self.file = yaml.safe_load(path.read_text())
        # PyYAML takes a number such as 3e-4 for text.
        self.file["train"]["optimizer"]["lr"] = float(self.file["train"]["optimizer"]["lr"])
        config = self.file["config"]
        if config["model_type"] != "gpt2":
            raise SystemExit(f"{path}: only GPT-2 is known here")
        if not dropout:
            config |= {key: 0.0 for key in config if key.endswith("_pdrop")}
        self.classes, self.label_shape = config["vocab_size"], (context or self.file["context"],)
        self.network = Gpt2(config).train()

    def draw_samples(self, batch: int) -> torch.Tensor:
        return torch.randint(self.classes, (batch, *self.label_shape))

    def loss(self, network: nn.Module, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return network(x, y)
