#!/usr/bin/env python3
"""Plans QLoRA on large models for consumer cards on gigabit Ethernet. All figures are predictions.

The rows have 2,048 tokens, the adapters have rank 8 on every linear layer and expert, and the optimizer is AdamW.
"""

import sys
import tempfile
import time
from pathlib import Path

import peft
import torch
import transformers

import soybean
from harness import duration, table
from lora_step import loss

SIZES = ("hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers")
LLAMA = {"model_type": "llama", "num_key_value_heads": 8, "vocab_size": 128256}
QWEN = {"model_type": "qwen3_moe", "num_key_value_heads": 4, "head_dim": 128, "num_experts": 128}
MODELS = {
    "Llama 3 8B": (LLAMA, (4096, 14336, 32, 32)),
    "Llama 3 70B": (LLAMA, (8192, 28672, 64, 80)),
    "Qwen3-30B-A3B": (QWEN | {"num_experts_per_tok": 8, "moe_intermediate_size": 768}, (2048, 6144, 32, 48)),
}
# The model, the GiB of each card, and the rows of a batch.
CASES = [("Llama 3 8B", [10], 2), ("Llama 3 70B", [24] * 3, 8), ("Llama 3 70B", [24] * 2, 8)]
CASES += [("Qwen3-30B-A3B", [24, 12], 4)]


def row_for(name: str, cards: list[int], rows: int) -> list[object]:
    settings, sizes = MODELS[name]
    config = transformers.AutoConfig.for_model(**settings, **dict(zip(SIZES, sizes, strict=True)))
    with torch.device("meta"):
        base = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model = peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules=r".*_proj")).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
    ids = torch.zeros(rows, 2048, dtype=torch.long)
    link = f"{{name: gigabit Ethernet, parts: {len(cards)}, bandwidth: 117e6, latency: 100e-6}}"
    devices = ", ".join(f"{{flops: 50e12, memory_bandwidth: 800e9, memory: {size}GiB}}" for size in cards)
    case: list[object] = [name, " + ".join(map(str, cards)) + " GiB", rows]
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        topology = Path(folder, "cards.yaml")
        topology.write_text(f"devices: [{devices}]\nlinks: [{link if len(cards) > 1 else ''}]\n")
        try:
            plan = soybean.plan(
                model, optimizer, loss, [{"input_ids": ids, "labels": ids}], topology=topology, quantize="nf4"
            )
        except soybean.InputError as error:
            return [*case, str(error), "", "", "", duration(time.perf_counter() - start)]
    memory = (f"{count / 2**30:.2f} GiB" for count in (plan.peak_memory_bytes, plan.workspace_bytes))
    return [
        *case,
        *memory,
        f"{plan.stages} by {plan.microbatches}",
        duration(plan.predicted_seconds),
        duration(time.perf_counter() - start),
    ]


if __name__ == "__main__":
    header = ["model", "cards", "rows", "memory", "workspace", "stages by micro-batches", "a step", "planning took"]
    chosen = [case for case in CASES if case[0] in (sys.argv[1:] or MODELS)]
    print(table(header, [row_for(*case) for case in chosen], labels=2))
