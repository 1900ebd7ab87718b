#!/usr/bin/env python3
"""Sets `auto` beside the best hand-made hybrid that fits, in BF16. All figures are predictions.

It tries every hybrid, with and without recomputation, in each power of two of micro-batches.
"""

import argparse
import itertools
import json
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import harness
from harness import duration, table
from search_time_llama import CONFIG

SMALL = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True}
MODELS = {"Llama 1B": CONFIG | SMALL, "Llama 8B": CONFIG | {"num_hidden_layers": 32}}
# The model, the batch and the cards of each machine. Gigabit Ethernet joins the machines.
CASES = [
    ("Llama 8B", 32, [["h100"] * 8]),
    ("Llama 1B", 16, [["rtx-4090"] * 4]),
    ("Llama 1B", 16, [["rtx-3090"], ["rtx-3090"]]),
    ("Llama 1B", 16, [["rtx-3090", "rtx-3060"]]),
    ("Llama 1B", 16, [["rtx-3090", "rtx-3060"], ["rtx-3090"]]),
    ("vgg16", 64, [["rtx-4090"] * 4]),
]


def hybrids(devices: int) -> Iterator[str]:
    for data, tensor in itertools.product(range(1, devices + 1), repeat=2):
        for word in ("data", "fsdp")[: 1 + (data > 1)] if devices % (data * tensor) == 0 else ():
            counts = {word: data, "tensor": tensor, "pipeline": devices // data // tensor}
            yield ",".join(f"{name}={count}" for name, count in counts.items() if count > 1)


def row_for(args: argparse.Namespace, folder: Path, name: str, batch: int, cards: list[list[str]]) -> list[object]:
    topology = {"network": {"bandwidth": 117e6, "latency": 100e-6}, "machines": [{"devices": own} for own in cards]}
    (folder / "cards.yaml").write_text(json.dumps(topology))
    (folder / "config.json").write_text(json.dumps(MODELS.get(name)))
    words = ["plan", *([folder, "--context", 2048] if name in MODELS else [name]), "--batch", batch]
    words += ["--precision", "bf16", "--topology", folder / "cards.yaml"]

    def seconds_of(choice: tuple[str, int]) -> tuple[float, str, int]:
        for strategy in (choice[0], f"{choice[0]},recompute"):
            flags = ["--strategy", strategy, "--set", f"train.microbatches={choice[1]}"]
            try:
                return harness.soybean(args, *words, *flags).report["predicted_seconds"], strategy, choice[1]
            except harness.ProgramError as error:
                if "the limit is" not in error.reason:
                    raise
        return float("inf"), "none fits", 0

    choices = itertools.product(hybrids(sum(map(len, cards))), (2**i for i in range(batch.bit_length())))
    with ThreadPoolExecutor(harness.cores()) as pool:
        best, strategy, parts = min(pool.map(seconds_of, choices))
    auto: Any = harness.soybean(args, *words).report["predicted_seconds"]
    machines = "; ".join(" + ".join(f"{own.count(card)} {card}" for card in dict.fromkeys(own)) for own in cards)
    rival = [f"{strategy} in {parts}", duration(best)] if parts else [strategy, ""]
    return [f"{name}, batch {batch}", machines, *rival, duration(auto), f"{best / auto:.2f}" if parts else ""]


def main() -> None:
    args = harness.make_parser(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        rows = [row_for(args, Path(folder), *case) for case in CASES]
    print(table(["model", "machines", "the best hybrid, in micro-batches", "its step", "auto's", "speed-up"], rows, 3))


if __name__ == "__main__":
    main()
