"""Times PyTorch's training step on a SoyBean model file, and prints the median as JSON.

The benchmarks run this in a process of its own, because glibc reads its allocator's settings at start-up.
Several devices share the batch through DistributedDataParallel, or pytorch_hybrid.py, with a process for each.
As in `soybean bench`, a GPU gets each step's batch from pinned host memory, unless --resident keeps one there.
"""

import argparse
import json
import math
import os
import re
import statistics
import tempfile
from collections.abc import Iterator
from itertools import repeat
from pathlib import Path
from typing import Any

import torch
import yaml
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook

import loopback
from pytorch_clock import Clock
from pytorch_gpt2 import Gpt2Model
from pytorch_model import Model

MEMORY_FORMATS = {"contiguous": torch.contiguous_format, "channels_last": torch.channels_last}
COMPILE_MODES = ("default", "reduce-overhead", "max-autotune")


def send_as_bf16(group: Any, bucket: torch.distributed.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """DDP takes PyTorch's hook itself only in a build with NCCL, though it works over Gloo too."""
    return bf16_compress_hook(group, bucket)


def place(model: Model, device: torch.device, args: argparse.Namespace) -> torch.nn.Module:
    """Moves the network to the device, and returns the module that trains it together with any other ranks."""
    network = model.network.to(device, memory_format=MEMORY_FORMATS[args.memory_format])
    if not torch.distributed.is_initialized():
        return network
    if args.hybrid:
        from pytorch_hybrid import Hybrid  # DTensor takes a while to import

        network = Hybrid(network, args.batch, device)
    else:
        network = torch.nn.parallel.DistributedDataParallel(network, gradient_as_bucket_view=True)
    if args.precision == "bf16":
        for module in network.modules():
            if isinstance(module, torch.nn.parallel.DistributedDataParallel):
                module.register_comm_hook(None, send_as_bf16)
    torch.distributed.barrier()  # the first weights have arrived, so what is sent next belongs to the steps
    return network


def uploads(x: torch.Tensor, device: torch.device) -> Iterator[torch.Tensor]:
    """A fresh copy of `x` on the GPU for each step. The next one travels on a side stream while a step runs."""
    x = x.pin_memory()
    main, side = torch.cuda.current_stream(device), torch.cuda.Stream(device)
    current, following = x.to(device), x.to(device)
    while True:
        main.wait_stream(side)  # `current` has arrived
        side.wait_stream(main)  # the step before has finished with `following`
        with torch.cuda.stream(side):
            following.copy_(x, non_blocking=True)
        yield current
        current, following = following, current


def time_steps(
    model: Model, network: torch.nn.Module, batch: int, device: torch.device, args: argparse.Namespace
) -> list[float]:
    """The seconds that each step takes on a batch of noise, those that warm up included."""
    optimizer = model.make_optimizer(fused=True, tensors=getattr(network, "updated", ()))
    if args.compile:
        # A break in the graph would quietly slow PyTorch down. DDP needs its breaks, to overlap its transfers.
        network = torch.compile(network, mode=args.compile, fullgraph=len(args.devices) == 1)
    x = model.draw_samples(batch)
    if x.dim() == 4:
        x = x.contiguous(memory_format=MEMORY_FORMATS[args.memory_format])
    inputs = uploads(x, device) if device.type == "cuda" and not args.resident else repeat(x.to(device))
    # Fixed labels would be memorised, and the vanishing gradients would run at the speed of denormals.
    labels = torch.randint(model.classes, (args.warmup + args.steps, batch, *model.label_shape), device=device)
    clip_norm = model.file["train"].get("clip_norm", 0)

    clock = Clock(device)
    for y in labels:
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, enabled=args.precision == "bf16"):
            loss = model.loss(network, next(inputs), y)
        loss.backward()
        if clip_norm:
            torch.nn.utils.clip_grad_norm_(network.parameters(), clip_norm)
        optimizer.step()
        clock.tick()
    return clock.seconds()


def share(args: argparse.Namespace, rank: int) -> int:
    """A rank's samples. DTensor deals out equal chunks, and leaves the last rank short."""
    samples, ranks = range(args.batch), len(args.devices)
    chunk = math.ceil(args.batch / ranks)
    return len(samples[rank * chunk :][:chunk] if args.hybrid else samples[rank::ranks])


def open_model(args: argparse.Namespace) -> Model:
    if not args.model.suffix and not args.model.is_file():
        from pytorch_vision import VisionModel  # only these need torchvision

        return VisionModel(args.model.name)
    is_transformer = "config" in yaml.safe_load(args.model.read_text())
    return Gpt2Model(args.model, args.context, not args.no_dropout) if is_transformer else Model(args.model)


def run_rank(rank: int, args: argparse.Namespace, meeting_file: Path) -> None:
    device, ranks = args.devices[rank], len(args.devices)
    torch.manual_seed(rank)
    torch.backends.cudnn.benchmark = True
    if args.precision:
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = args.precision != "fp32"
    if args.threads:
        torch.set_num_threads(max(args.threads // ranks, 1))
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if ranks > 1:
        backend = "nccl" if device.type == "cuda" else "gloo"
        store = torch.distributed.FileStore(str(meeting_file), ranks)
        torch.distributed.init_process_group(backend, store=store, rank=rank, world_size=ranks)

    batch = share(args, rank)
    model = open_model(args)
    network = place(model, device, args)
    sent_before = loopback.bytes_sent()
    seconds = time_steps(model, network, batch, device, args)
    if rank == 0:
        report = {
            "seconds_per_step": statistics.median(seconds[args.warmup :]),
            "loopback_bytes_per_step": (loopback.bytes_sent() - sent_before) / len(seconds),  # by any program
            "version": torch.__version__,
            "ranks": ranks,
        }
        print(json.dumps(report), flush=True)
    if ranks > 1:
        torch.distributed.destroy_process_group()


def devices(text: str) -> list[torch.device]:
    if re.fullmatch(r"cpu(:[1-9]\d*)?", text):
        return [torch.device("cpu")] * int(text[4:] or 1)
    if not re.fullmatch(r"cuda(:\d+(,\d+)*)?", text):
        raise argparse.ArgumentTypeError(f"expected cpu, cpu:N, cuda or a list such as cuda:0,1,2, found {text}")
    count = torch.cuda.device_count()
    # NCCL refuses two ranks on one GPU.
    gpus = range(count) if text == "cuda" else sorted({int(word) for word in text[5:].split(",")})
    if not gpus or gpus[-1] >= count:
        raise argparse.ArgumentTypeError(f"{text}: PyTorch {torch.__version__} finds {count} GPUs")
    return [torch.device("cuda", gpu) for gpu in gpus]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a model file, or the name of a classifier in torchvision")
    parser.add_argument("--batch", type=int, required=True, help="of all devices together")
    parser.add_argument("--steps", type=int, default=5, help="timed steps (default: %(default)s)")
    parser.add_argument("--warmup", type=int, default=2, help="untimed steps before them (default: %(default)s)")
    parser.add_argument("--devices", type=devices, default="cpu", help="cpu (the default), cpu:N, cuda or cuda:0,1,2")
    parser.add_argument("--threads", type=int, help="of all processes together (default: PyTorch's choice)")
    parser.add_argument(
        "--precision",
        choices=("fp32", "tf32", "bf16"),
        help="bf16 is autocast, and DDP sends BF16 gradients (default: float32, with TF32 in a GPU's convolutions)",
    )
    parser.add_argument("--compile", nargs="?", const="default", choices=COMPILE_MODES, help="use torch.compile")
    parser.add_argument("--context", type=int, help="for GPT-2, the tokens in a row (default: the file's)")
    parser.add_argument("--no-dropout", action="store_true", help="for GPT-2")
    parser.add_argument("--resident", action="store_true", help="keep one batch on the GPU, and upload no more")
    parser.add_argument("--memory-format", choices=MEMORY_FORMATS, default="contiguous")
    parser.add_argument("--hybrid", action="store_true", help="split the linear layers' weights, not their batch")
    args = parser.parse_args()
    if args.compile and args.hybrid:
        parser.error("--hybrid is timed only in eager mode; leave out --compile")
    if args.compile and args.warmup < 1:
        parser.error("--compile needs a --warmup of 1 or more, since the first step compiles")
    if share(args, len(args.devices) - 1) == 0:
        parser.error(f"--batch {args.batch} leaves one of the {len(args.devices)} devices without a sample")

    # The ranks meet through a file and talk over loopback, so nothing listens on a network.
    os.environ.update(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    with tempfile.TemporaryDirectory() as folder:
        meeting_file = Path(folder) / "ranks"
        if len(args.devices) == 1:
            run_rank(0, args, meeting_file)
        else:
            torch.multiprocessing.spawn(run_rank, (args, meeting_file), nprocs=len(args.devices))


if __name__ == "__main__":
    main()
