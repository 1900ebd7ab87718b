#!/usr/bin/env python3
"""Measures each rank's memory while two take LoRA steps on a Llama of 3.2 billion random weights in a BF16 folder.

    benchmarks/large_model.py /disk/scratch

It writes folders of 6 GiB there, and keeps them for the next run. A rank's peak is the most that it had resident,
mapped files included, from its first line until it has saved the adapter. Loading is timed on a narrower model of 6 and
of 60 layers, as the time from `from_pretrained` to the end of a step on 8 tokens.
"""

import argparse
import json
import resource
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from safetensors.torch import save_file

import mpi
import soybean
from harness import describe_machine, duration, mebibytes, resident_bytes, table
from lora_step import loss
from pytorch_llama import padded_batch

LLAMA_3B = {"hidden_size": 3072, "intermediate_size": 8192, "num_attention_heads": 24, "num_hidden_layers": 28}
NARROW = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 8, "vocab_size": 1000}
SHARED = {"num_key_value_heads": 8, "vocab_size": 128256, "tie_word_embeddings": True, "dtype": "bfloat16"}


def write_folder(folder: Path, sizes: dict[str, int]) -> Path:
    """One tensor to a file, so that this process never has the model."""
    index = folder / "model.safetensors.index.json"
    if not index.exists():
        config = transformers.LlamaConfig(**SHARED | sizes, architectures=["LlamaForCausalLM"])
        config.save_pretrained(folder)
        with torch.device("meta"):
            shapes = {name: x.shape for name, x in transformers.LlamaForCausalLM(config).named_parameters()}
        noise = (0.02 * torch.randn(2**24 + 1)).bfloat16()
        for name, shape in shapes.items():
            values = noise.roll(len(name)).repeat(shape.numel() // 2**24 + 1)[: shape.numel()] + (len(shape) == 1)
            save_file({name: values.view(shape)}, folder / f"{name}.safetensors", {"format": "pt"})
        index.write_text(json.dumps({"metadata": {}, "weight_map": {name: f"{name}.safetensors" for name in shapes}}))
    return folder


def train(folder: Path, quantize: str | None, tokens: int, steps: int) -> None:
    """Each rank prints a line of JSON."""
    classes = transformers.LlamaForCausalLM, peft.LoraConfig
    imports, start = resident_bytes(), time.perf_counter()
    torch.manual_seed(0)
    model = peft.get_peft_model(classes[0].from_pretrained(folder), classes[1](r=8)).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-4)
    batch = padded_batch([tokens // 4] * 4, model.config.vocab_size)
    step = soybean.parallelize(model, optimizer, loss, batch, threads=1, quantize=quantize, strategy="pipeline")
    times = []
    for _ in range(steps):
        step(batch)
        times.append(time.perf_counter() - start)
    step.sync()
    if soybean.rank() == 0:
        model.save_pretrained(folder.with_name("adapter"))
    planned = step.plan.peak_memory_bytes + step.plan.workspace_bytes
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    sys.stdout.write(json.dumps({"imports": imports, "peak": peak, "planned": planned, "times": times}) + "\n")


def on_two_ranks(*job: object) -> list[Any]:
    command = [*mpi.launcher("mpirun"), "-np", 2, sys.executable, __file__, job[0], "--job", json.dumps(job[1:])]
    printed = subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True).stdout
    return list(map(json.loads, printed.splitlines()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--job", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        return train(args.scratch, *args.job)
    large = write_folder(args.scratch / "llama-3b", LLAMA_3B)
    narrow = [write_folder(args.scratch / f"depth-{n}", NARROW | {"num_hidden_layers": n}) for n in (6, 60)]
    print(f"{describe_machine()}; the folder has {mebibytes(sum(path.stat().st_size for path in large.iterdir()))}")
    rows = []
    for quantize in (None, "nf4"):
        ranks = on_two_ranks(large, quantize, 256, 2)
        worst = max(ranks, key=lambda rank: rank["peak"] - rank["imports"])
        own, (first, second) = worst["peak"] - worst["imports"], worst["times"]
        shallow, deep = (on_two_ranks(folder, quantize, 8, 1)[0]["times"][0] for folder in narrow)
        sizes = map(mebibytes, (worst["imports"], own, worst["planned"]))
        times = map(duration, (first, second - first))
        rows.append([quantize or "bfloat16", *sizes, f"{own / worst['planned']:.2f}", *times, f"{deep / shallow:.1f}"])
    header = [
        "base",
        "imports",
        "peak beyond them",
        "planned",
        "ratio",
        "to the first loss",
        "a step",
        "10 times as deep",
    ]
    return print(table(header, rows))


if __name__ == "__main__":
    main()
