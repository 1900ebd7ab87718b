"""What each rank runs for lora_ranks.py: LoRA through SoyBean, or under one of PyTorch's splits. Rank 0 prints JSON."""

import argparse
import json
import math
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import peft
import torch
import transformers
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

from harness import positive
from pytorch_llama import IGNORED, padded_batch

WARM_UP_STEPS = 2
RANK = int(os.environ.get("RANK", "0"))

REPORT: dict[str, float] = {}

Batch = dict[str, torch.Tensor]
# Takes a step, and returns this rank's term of the loss.
Step = Callable[[], float]


def optimizer_of(module: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW([p for p in module.parameters() if p.requires_grad], 1e-3, fused=True)


def through_soybean(model: Any, batch: Batch, args: argparse.Namespace) -> Step:
    import soybean

    options = {"devices": "cpu:1", "threads": 1, "memory_limit": args.memory_limit, "topology": args.topology}
    options["trace"] = args.trace
    step = soybean.parallelize(model, optimizer_of(model), lambda model, x: model(**x).loss, batch, **options)
    if args.topology:
        REPORT["predicted"] = step.plan.predicted_seconds
    return lambda: step(batch)


def under_fsdp(model: Any, batch: Batch, args: argparse.Namespace) -> Step:
    """It gathers each block again for the backward pass, as a model that does not fit must."""
    mesh = init_device_mesh("cpu", (2,))
    for module in (*model.get_base_model().model.layers, model):
        fully_shard(module, mesh=mesh)
    optimizer, own = optimizer_of(model), {name: x.chunk(2)[RANK] for name, x in batch.items()}

    def step() -> float:
        optimizer.zero_grad()
        loss = model(**own, use_cache=False).loss
        loss.backward()
        optimizer.step()
        return float(loss.detach()) / 2

    return step


class Stage(nn.Module):  # type: ignore[misc]
    """One of two with equal FLOPs, the head's counted. Both hold the tied table."""

    def __init__(self, llama: Any) -> None:
        super().__init__()
        layers = llama.model.layers
        head = llama.lm_head.weight.numel() / sum(p.numel() for p in layers[0].parameters())
        cut = round((len(layers) + head) / 2)
        self.before = nn.Identity() if RANK else llama.model.embed_tokens
        self.layers = layers[cut:] if RANK else layers[:cut]
        self.after = nn.Sequential(llama.model.norm, llama.lm_head) if RANK else nn.Identity()
        self.rotary = llama.model.rotary_emb

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.before(x)
        rotation = self.rotary(x, torch.arange(x.shape[1])[None])
        for layer in self.layers:
            x = layer(x, position_embeddings=rotation)
        return self.after(x)


def under_pipelining(model: Any, batch: Batch, args: argparse.Namespace) -> Step:
    def loss(scores: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(scores.flatten(0, 1), labels.flatten()) / args.microbatches

    stage = Stage(model.get_base_model())
    schedule = Schedule1F1B(
        PipelineStage(stage, RANK, 2, torch.device("cpu")), args.microbatches, loss, scale_grads=False
    )
    optimizer, following = optimizer_of(stage), nn.functional.pad(batch["labels"], (0, 1), value=IGNORED)[:, 1:]

    def step() -> float:
        optimizer.zero_grad()
        losses: list[torch.Tensor] = []
        if RANK:
            schedule.step(target=following, losses=losses, return_outputs=False)
        else:
            schedule.step(batch["input_ids"], return_outputs=False)
        optimizer.step()
        return math.fsum(float(each.detach()) for each in losses)

    return step


SIDES = {"soybean": through_soybean, "fsdp2": under_fsdp, "pipelining": under_pipelining}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("side", choices=SIDES)
    for name in ("--rows", "--length", "--steps", "--microbatches"):
        parser.add_argument(name, type=positive)
    parser.add_argument("--memory-limit")
    parser.add_argument("--topology")
    parser.add_argument("--trace")
    args = parser.parse_args()
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[RANK]])
    torch.set_num_threads(1)
    if args.side != "soybean":
        distributed.init_process_group("gloo")

    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear")).train()
    step = SIDES[args.side](model, padded_batch([args.length] * args.rows, model.config.vocab_size), args)
    times = []
    for _ in range(WARM_UP_STEPS + args.steps):
        start = time.perf_counter()
        loss = torch.tensor(step())
        if distributed.is_initialized():
            distributed.all_reduce(loss)
        times.append(time.perf_counter() - start)
    if RANK == 0:
        print(json.dumps(REPORT | {"seconds": statistics.median(times[WARM_UP_STEPS:]), "loss": float(loss)}))
    if distributed.is_initialized():
        distributed.destroy_process_group()


if __name__ == "__main__":
    main()
