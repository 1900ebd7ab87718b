#!/usr/bin/env python3
"""Measures how long step.save holds a LoRA step up.

    benchmarks/save_step.py --folder /disk/scratch

A step alone takes turns with a save and the step after it, which shares the cores with the write. The interpreter needs
the wheel, transformers and peft. It runs under mpirun too. The model is downloaded unless it is a folder.
"""

import argparse
import shutil
import statistics
import threading
import time
from pathlib import Path

import peft
import torch
import transformers

import soybean
from harness import duration, mebibytes, median_ratio
from lora_step import loss
from pytorch_llama import padded_batch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--folder", type=Path, default=Path(), help="where the checkpoint's own folder is made")
    parser.add_argument("--steps", type=int, default=20, help="of each kind")
    args = parser.parse_args()
    folder = args.folder / "save-step-benchmark"
    if folder.exists():
        parser.error(f"{folder} exists")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear")).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-4)
    batch = padded_batch([128] * 4, model.config.vocab_size)
    step = soybean.parallelize(model, optimizer, loss, batch, devices="cpu")
    step(batch)
    step.save(folder, wait=True)

    alone, calls, together = [], [], []
    for _ in range(args.steps):
        start = time.perf_counter()
        step(batch)
        alone.append(time.perf_counter() - start)
        start = time.perf_counter()
        step.save(folder)
        calls.append(time.perf_counter() - start)
        step(batch)
        together.append(time.perf_counter() - start)
        for thread in threading.enumerate():
            if thread.name == "soybean checkpoint":
                thread.join()
    if soybean.rank() == 0:
        print(f"a checkpoint of {mebibytes(sum(path.stat().st_size for path in folder.iterdir()))}")
        print(f"a step on 4 rows of 128 tokens: {duration(statistics.median(alone))}")
        print(f"the call of save: {duration(statistics.median(calls))}, {median_ratio(calls, alone):.1%} of a step")
        print(f"a save and a step: {median_ratio(together, alone):.3f} times a step alone")
        shutil.rmtree(folder)


if __name__ == "__main__":
    main()
