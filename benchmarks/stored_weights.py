#!/usr/bin/env python3
"""Times a LoRA step of 512 tokens on a base in float32, in 16 bits and in NF4, in turns.

The interpreter needs the wheel, transformers and peft. The model is downloaded unless it is a folder.
"""

import argparse
import statistics
import time
from typing import Any

import peft
import torch
import transformers

import soybean
from harness import describe_machine, duration, mebibytes, median_ratio, table, take_turns
from lora_step import loss
from pytorch_llama import padded_batch

# The type, quantize and precision.
BASES = {
    "float32": (torch.float32, None, "fp32"),
    "bfloat16": (torch.bfloat16, None, "fp32"),
    "float16": (torch.float16, None, "fp32"),
    "NF4": (torch.bfloat16, "nf4", "fp32"),
    "bfloat16, products in BF16": (torch.bfloat16, None, "bf16"),
    "NF4, products in BF16": (torch.bfloat16, "nf4", "bf16"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=8)
    args = parser.parse_args()
    batch = padded_batch([128] * 4, transformers.AutoConfig.from_pretrained(args.model).vocab_size)
    steps: dict[str, Any] = {}
    for name, (dtype, quantize, precision) in BASES.items():
        base = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype)
        model = peft.get_peft_model(base, peft.LoraConfig(r=16, target_modules="all-linear")).train()
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-4)
        steps[name] = soybean.parallelize(
            model, optimizer, loss, batch, devices="cpu", quantize=quantize, precision=precision
        )
        steps[name](batch)
    seconds: dict[str, list[float]] = {name: [] for name in BASES}
    for _, name in take_turns(list(BASES), args.rounds):
        start = time.perf_counter()
        steps[name](batch)
        seconds[name].append(time.perf_counter() - start)
    print(describe_machine())
    rows = (
        [
            name,
            duration(statistics.median(own)),
            f"{median_ratio(own, seconds['float32']):.2f}",
            mebibytes(steps[name].plan.peak_memory_bytes),
        ]
        for name, own in seconds.items()
    )
    print(table(["base", "a step", "of float32's", "planned memory"], rows))


if __name__ == "__main__":
    main()
