"""Llama with LoRA on every linear layer of its blocks, in plain PyTorch, for machines without transformers and peft.

It does the same work as they do on a padded batch: attention gets one boolean mask that is causal and hides the
padding, shared keys and values are repeated for each head, and the loss shifts the labels.
"""

from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional

IGNORED = -100
RANK, ALPHA = 16, 32
ROPE_BASE, NORM_EPSILON, WEIGHT_DEVIATION = 500_000, 1e-5, 0.02

Rotation = tuple[torch.Tensor, torch.Tensor]  # the cosines and sines of each position's angles


@dataclass(frozen=True)
class Shape:
    words: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int

    @property
    def head_size(self) -> int:
        return self.width // self.heads


def padded_batch(lengths: list[int], words: int) -> dict[str, torch.Tensor]:
    """Rows of random tokens, padded on the right to the longest, under the names that transformers' models take."""
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    ids = torch.randint(words, mask.shape)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, IGNORED)}


def frozen_weight(rows: int, columns: int) -> nn.Parameter:
    return nn.Parameter(WEIGHT_DEVIATION * torch.randn(rows, columns), requires_grad=False)


class LoraLinear(nn.Module):  # type: ignore[misc]
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = frozen_weight(outputs, inputs)
        self.a, self.b = nn.Linear(inputs, RANK, bias=False), nn.Linear(RANK, outputs, bias=False)
        nn.init.zeros_(self.b.weight)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return functional.linear(x, self.weight) + self.b(self.a(x)) * (ALPHA / RANK)


class RmsNorm(nn.Module):  # type: ignore[misc]
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width), requires_grad=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + NORM_EPSILON))


def rotate(x: torch.Tensor, rotation: Rotation) -> torch.Tensor:
    half = x.shape[-1] // 2
    return x * rotation[0] + torch.cat((-x[..., half:], x[..., :half]), -1) * rotation[1]


class Block(nn.Module):  # type: ignore[misc]
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        width, kv_width = shape.width, shape.kv_heads * shape.head_size
        self.attention_norm, self.mlp_norm = RmsNorm(width), RmsNorm(width)
        self.q, self.k, self.v, self.o = (LoraLinear(width, size) for size in (width, kv_width, kv_width, width))
        self.gate, self.up = LoraLinear(width, shape.mlp_width), LoraLinear(width, shape.mlp_width)
        self.down = LoraLinear(shape.mlp_width, width)

    def for_each_head(self, x: torch.Tensor) -> torch.Tensor:
        return x[:, :, None].expand(-1, -1, self.shape.heads // self.shape.kv_heads, -1, -1).flatten(1, 2)

    def attend(self, x: torch.Tensor, rotation: Rotation, mask: torch.Tensor) -> torch.Tensor:
        q, k, v = (
            layer(x).unflatten(-1, (-1, self.shape.head_size)).transpose(1, 2) for layer in (self.q, self.k, self.v)
        )
        q, k, v = rotate(q, rotation), self.for_each_head(rotate(k, rotation)), self.for_each_head(v)
        return self.o(functional.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2))

    def forward(self, x: torch.Tensor, rotation: Rotation, mask: torch.Tensor) -> torch.Tensor:
        x = x + self.attend(self.attention_norm(x), rotation, mask)
        normed = self.mlp_norm(x)
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed))


class Llama(nn.Module):  # type: ignore[misc]
    """Its head is tied to its embedding. The loss is inside the network, so torch.compile can fuse it."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.words = frozen_weight(shape.words, shape.width)
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.norm = RmsNorm(shape.width)
        self.register_buffer("frequencies", ROPE_BASE ** -(torch.arange(0, shape.head_size, 2) / shape.head_size))

    def logits(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        positions = torch.arange(input_ids.shape[1], device=input_ids.device)
        angles = (positions[:, None] * self.frequencies).repeat(1, 2)
        rotation = angles.cos(), angles.sin()
        mask = (positions <= positions[:, None]) & attention_mask.bool()[:, None, None, :]
        x = functional.embedding(input_ids, self.words)
        for block in self.blocks:
            x = block(x, rotation, mask)
        return functional.linear(self.norm(x), self.words)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        following = functional.pad(labels, (0, 1), value=IGNORED)[:, 1:]
        logits = self.logits(input_ids, attention_mask).float()
        return functional.cross_entropy(logits.flatten(0, 1), following.flatten(), ignore_index=IGNORED)
