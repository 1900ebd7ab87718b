#!/usr/bin/env python3
"""Predicts some published runs on a few cards, whose sources docs/predictions.md gives. Nothing is fitted to them.

The interpreter needs the wheel, transformers and peft.
"""

import json
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import peft
import torch
import transformers

import soybean
from harness import duration, table
from lora_step import loss

SIZES = ("model_type", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size")
MODELS: dict[str, tuple[tuple[Any, ...], dict[str, Any]]] = {
    "Qwen2.5-0.5B": (("qwen2", 896, 4864, 24, 14, 151936), {"num_key_value_heads": 2, "tie_word_embeddings": True}),
    "Llama 3.1 8B": (("llama", 4096, 14336, 32, 32, 128256), {"num_key_value_heads": 8}),
    "Llama 2 7B": (("llama", 4096, 11008, 32, 32, 32000), {}),
    "OPT-350M": (("gpt2", 1024, 4096, 24, 16, 50272), {"n_positions": 2048, "attn_pdrop": 0}),
}
# The catalogue's, but for its memory's bandwidth.
SLOWER_H100 = {"flops": {"fp32": 50e12, "bf16": 0.52 * 989e12}, "attention": 0.6, "memory_bandwidth": 0.85 * 2.4e12}
SLOWER_H100 |= {"kernel_latency": 4e-6, "multiprocessors": 132, "name": "h100"}
PAIRS = [
    {"devices": ["rtx-3090"] * 2, "link": {"bandwidth": 49.8e9, "latency": 10e-6}},
    {"devices": ["titan-rtx"] * 2, "link": {"bandwidth": 10.8e9, "latency": 15e-6}},
]


class Run(NamedTuple):
    model: str
    cards: str
    machines: list[Any]
    strategy: str
    rows: int
    length: int
    microbatches: int
    seconds: float
    precision: str = "bf16"
    rank: int = 0
    adapted: str = "all-linear"


def machine(card: Any, count: int) -> list[Any]:
    return [{"devices": [card] * count}]


RUNS = [
    Run("Qwen2.5-0.5B", "RTX 4090", machine("rtx-4090", 1), "data=1", 512, 1024, 32, 13.158),
    Run("Qwen2.5-0.5B", "4 RTX 4090", machine("rtx-4090", 4), "data=4", 512, 1024, 8, 3.387),
    Run("Llama 3.1 8B", "8 H100 of 2.4 TB/s", machine(SLOWER_H100, 8), "fsdp=8", 16, 8192, 1, 2.457),
    Run("OPT-350M", "2 RTX 3090, 2 Titan RTX", PAIRS, "tensor=2,pipeline=2", 256, 2048, 128, 119.839, "fp32"),
    Run("OPT-350M", "2 RTX 3090, 2 Titan RTX", PAIRS, "data=2,tensor=2", 256, 2048, 64, 91.78, "fp32"),
    Run("Llama 2 7B", "2 RTX 3090", machine("rtx-3090", 2), "data=2,recompute", 8, 2048, 1, 6.883, rank=64),
    Run("Llama 2 7B", "2 RTX 3090", machine("rtx-3090", 2), "fsdp=2,recompute", 8, 2048, 1, 10.672, rank=64),
    Run(
        "Llama 3.1 8B",
        "RTX 4090",
        machine("rtx-4090", 1),
        "recompute,data=1",
        2,
        2048,
        1,
        1.329,
        rank=8,
        adapted=r".*(q|v|o|gate|up|down)_proj",
    ),
]


def predict(run: Run) -> float:
    sizes, more = MODELS[run.model]
    config = transformers.AutoConfig.for_model(**dict(zip(SIZES, sizes, strict=True)), **more, use_cache=False)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16 if run.rank else torch.float32
        )
        if run.rank:
            model = peft.get_peft_model(model, peft.LoraConfig(r=run.rank, target_modules=run.adapted))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
    ids = torch.zeros(run.rows, run.length, dtype=torch.long)
    with tempfile.TemporaryDirectory() as folder:
        topology = Path(folder, "cards.yaml")
        network = {"bandwidth": 115.7e6, "latency": 100e-6}
        topology.write_text(json.dumps({"version": 2, "machines": run.machines, "network": network}))
        options: dict[str, Any] = {
            "strategy": run.strategy,
            "microbatches": run.microbatches,
            "precision": run.precision,
        }
        example = [{"input_ids": ids, "labels": ids}]
        plan = soybean.plan(model.train(), optimizer, loss, example, topology=topology, memory_limit="1TiB", **options)
    return float(plan.predicted_seconds)


def row_for(run: Run) -> list[str]:
    seconds, name = predict(run), run.model + (f", LoRA of rank {run.rank}" if run.rank else "")
    return [
        name,
        run.cards,
        run.strategy,
        duration(run.seconds),
        duration(seconds),
        f"{seconds / run.seconds - 1:+.0%}",
    ]


if __name__ == "__main__":
    print(table(["model", "cards", "strategy", "published", "predicted", "error"], map(row_for, RUNS), labels=3))
