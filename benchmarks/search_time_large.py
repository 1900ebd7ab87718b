#!/usr/bin/env python3
"""Times `soybean.plan` on large models, from the call to the printed plan.

The rows have 2,048 tokens, and the weights are in BF16. The interpreter needs the wheel, transformers and peft.
"""

import json
import tempfile
import time
from pathlib import Path

import peft
import torch
import transformers

import soybean
from harness import describe_machine, duration, table
from lora_step import loss
from qlora_plans import MODELS, SIZES

# The model, whether it has adapters, the rows, the network's bytes a second, and the cards of each machine.
CASES = [
    ("Llama 3 8B", True, 8, 117e6, [["rtx-3090", "rtx-3060"], ["rtx-3090"]]),
    ("Llama 3 70B", False, 128, 400e9, [["h100"] * 8] * 8),
]


def row_for(name: str, has_lora: bool, rows: int, network: float, cards: list[list[str]]) -> list[object]:
    settings, sizes = MODELS[name]
    config = transformers.AutoConfig.for_model(**settings, **dict(zip(SIZES, sizes, strict=True)), use_cache=False)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear")) if has_lora else model
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
    ids = torch.zeros(rows, 2048, dtype=torch.long)
    with tempfile.TemporaryDirectory() as folder:
        topology, machines = Path(folder, "cards.yaml"), [{"devices": own} for own in cards]
        topology.write_text(json.dumps({"network": {"bandwidth": network, "latency": 5e-5}, "machines": machines}))
        start = time.perf_counter()
        plan = soybean.plan(model.train(), optimizer, loss, [{"input_ids": ids, "labels": ids}], topology=topology)
        lines = len(str(plan).splitlines())
    times = duration(time.perf_counter() - start), duration(plan.search_seconds)
    return [name + " with LoRA" * has_lora, plan.devices, *times, lines, duration(plan.predicted_seconds)]


if __name__ == "__main__":
    header = ["model", "devices", "in all", "search", "lines printed", "predicted step"]
    print(f"{describe_machine()}\n\n{table(header, [row_for(*case) for case in CASES])}")
