"""Teaches a small transformer to count, after holding a step against PyTorch's own. It needs no data."""

import argparse
import sys

import torch
from torch import nn

import soybean

WORDS, LENGTH, WIDTH, BATCH, STEPS = 32, 16, 64, 16, 30


class Counter(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(WORDS, WIDTH)
        self.places = nn.Parameter(torch.zeros(LENGTH, WIDTH))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, activation="gelu", batch_first=True) for _ in range(2)
        )
        self.head = nn.Linear(WIDTH, WORDS)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        x = self.words(ids) + self.places
        causal = nn.Transformer.generate_square_subsequent_mask(LENGTH, ids.device)
        for block in self.blocks:
            x = block(x, causal, is_causal=True)
        return self.head(x)


def loss(model: nn.Module, ids: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--devices", default="cpu:2")
parser.add_argument("--precision", choices=("fp32", "tf32", "bf16"))
args = parser.parse_args()

torch.manual_seed(0)
home = "cuda" if args.devices.startswith("cuda") else "cpu"
model = Counter().to(home)
batches = ((torch.randint(WORDS, (STEPS, BATCH, 1)) + torch.arange(LENGTH + 1)) % WORDS).to(home)
optimizer = torch.optim.AdamW(model.parameters(), 3e-3)

step = soybean.parallelize(model, optimizer, loss, batches[0], devices=args.devices, precision=args.precision)
print(step.plan)
verification = step.verify(batches[0])
first, *_ = [step(ids) for ids in batches]
step.sync()
last = loss(model.eval(), batches[0]).item()
print(f"verify: {verification.verdict}, error {verification.error:.2g}; the loss went from {first:.2f} to {last:.2f}")
sys.exit(None if last < first / 2 else "the model that came back has not learned")
