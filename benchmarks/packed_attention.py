"""Times attention on packed rows, beside the same documents run apart, through the Python package on the CPU.

The model is nothing but layers of causal attention, so a step is attention's forward and backward passes, and finding
the documents in the mask.
"""

import argparse
import statistics
import time
from collections import Counter
from typing import Any

import torch
from torch.nn import functional

import soybean

ROWS = {
    "64 documents of 32": [32] * 64,
    "10 of 200": [200] * 10,
    "4 of 512": [512] * 4,
    "12 of 20 to 600": [20, 600, 75, 75, 310, 20, 140, 140, 45, 310, 45, 268],
}
HEADS, WIDTH = 12, 64


class Attentions(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, layers: int) -> None:
        super().__init__()
        self.layers = layers
        self.gain = torch.nn.Parameter(torch.ones(HEADS * WIDTH))

    def forward(self, x: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        x = (x * self.gain).unflatten(-1, (HEADS, WIDTH)).transpose(1, 2)
        for _ in range(self.layers):
            x = functional.scaled_dot_product_attention(x, x, x, attn_mask=mask, is_causal=mask is None)
        return x.mean()


def stepper(layers: int, *batch: torch.Tensor) -> Any:
    model = Attentions(layers)
    step = soybean.parallelize(
        model, torch.optim.SGD(model.parameters(), 0.0), lambda m, *x: m(*x), batch, devices="cpu"
    )
    step(*batch)
    return lambda: step(*batch)


def seconds(steps: list[Any]) -> float:
    start = time.perf_counter()
    for step in steps:
        step()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    print("| the row | packed, ms | apart, ms | ratio |\n| --- | --: | --: | --: |")
    for name, lengths in ROWS.items():
        segments = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
        mask = (segments[:, None] == segments).tril()[None, None]
        packed = [stepper(args.layers, torch.randn(1, len(segments), HEADS * WIDTH), mask)]
        # Documents of one length are one batch.
        apart = [stepper(args.layers, torch.randn(n, length, HEADS * WIDTH)) for length, n in Counter(lengths).items()]
        rounds = [(seconds(packed), seconds(apart)) for _ in range(args.rounds)]
        ours, theirs = (1e3 * statistics.median(side) for side in zip(*rounds, strict=True))
        print(f"| {name} | {ours:.0f} | {theirs:.0f} | {statistics.median(a / b for a, b in rounds):.2f} |")


if __name__ == "__main__":
    main()
