#!/usr/bin/env python3
"""Plans QLoRA on Llama 3 8B and 70B and on Qwen3-30B-A3B, for consumer cards on gigabit Ethernet. All figures are predictions.

The rows have 2,048 tokens, the adapters have rank 8 on every linear layer, and the optimizer is AdamW.
"""

import tempfile
import time
from pathlib import Path

import peft
import torch
import transformers

import soybean
from harness import duration, table
from lora_step import loss

LLAMAS = {"8B": (4096, 14336, 32, 32), "70B": (8192, 28672, 64, 80)}
# The model, the cards, the GiB of each, and the rows of a batch.
CASES = [("8B", 1, 10, 2), ("70B", 3, 24, 8), ("70B", 2, 24, 8)]


def row_for(name: str, cards: int, gibibytes: int, rows: int) -> list[object]:
    keys = ("hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers")
    config = transformers.LlamaConfig(
        **dict(zip(keys, LLAMAS[name], strict=True)), num_key_value_heads=8, vocab_size=128256
    )
    with torch.device("meta"):
        base = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model = peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules="all-linear")).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
    ids = torch.zeros(rows, 2048, dtype=torch.long)
    links = f"{{name: gigabit Ethernet, parts: {cards}, bandwidth: 117e6, latency: 100e-6}}" if cards > 1 else ""
    case: list[object] = [name, f"{cards} of {gibibytes} GiB", rows]
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        topology = Path(folder, "cards.yaml")
        topology.write_text(
            f"device: {{flops: 50e12, memory_bandwidth: 800e9, memory: {gibibytes}GiB}}\nlinks: [{links}]\n"
        )
        try:
            plan = soybean.plan(
                model, optimizer, loss, [{"input_ids": ids, "labels": ids}], topology=topology, quantize="nf4"
            )
        except soybean.InputError as error:
            return [*case, str(error), "", "", "", duration(time.perf_counter() - start)]
    sizes = (f"{count / 2**30:.2f} GiB" for count in (plan.peak_memory_bytes, plan.workspace_bytes))
    return [
        *case,
        *sizes,
        f"{plan.stages} by {plan.microbatches}",
        duration(plan.predicted_seconds),
        duration(time.perf_counter() - start),
    ]


if __name__ == "__main__":
    header = ["model", "cards", "rows", "memory", "workspace", "stages by micro-batches", "a step", "planning took"]
    print(table(header, [row_for(*case) for case in CASES], labels=2))
