"""Times GPT-2's training step under one of PyTorch's splits, on CPU ranks over Gloo, and prints the median as JSON.

First the split trains a tiny GPT-2 without dropout. Unless its losses and gradient norms are those of one process,
nothing is timed. The norms are compared because AdamW would hide a gradient of the wrong scale.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import torch
from torch import distributed
from torch.distributed.tensor import DTensor

import loopback
from harness import positive
from pytorch_gpt2 import Gpt2, Gpt2Model
from pytorch_splits import SPLITS, Whole

CHECKED_STEPS, TOLERANCE = 5, 1e-4


def train(
    split: Whole, optimizer: torch.optim.Optimizer, clip_norm: float, batches: torch.Tensor
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Takes a step on each pair of ids and labels, and yields this rank's term of the loss, and the gradients' norm."""
    for ids, labels in batches:
        optimizer.zero_grad()
        loss, norm = split.backward(ids, labels), torch.zeros(())
        if clip_norm:
            norm = split.gradient_norm()
            torch.nn.utils.clip_grads_with_norm_(split.updated, clip_norm, norm, foreach=True)
        optimizer.step()
        yield loss, norm.full_tensor() if isinstance(norm, DTensor) else norm


def train_tiny(kind: type[Whole], ranks: int) -> torch.Tensor:
    """Each step's loss and norm. The vocabulary is a prime, so that its shares are uneven, as GPT-2's are."""
    config = {"vocab_size": 131, "n_positions": 12, "n_embd": 16 * ranks, "n_layer": 2 * ranks, "n_head": 2 * ranks}
    shape = (2 * ranks, 9)
    torch.manual_seed(0)
    # One batch throughout makes the loss fall fast, so that a wrong update shows.
    batches = torch.randint(config["vocab_size"], (2, *shape)).expand(CHECKED_STEPS, -1, -1, -1)
    split = kind(Gpt2(config | dict.fromkeys(("embd_pdrop", "attn_pdrop", "resid_pdrop"), 0.0)), shape)
    optimizer = torch.optim.AdamW(split.updated, lr=3e-3, fused=True)
    return torch.tensor(list(train(split, optimizer, 0.1, batches)))


def check(name: str, ranks: int) -> float:
    """The largest relative difference from one process."""
    expected, found = train_tiny(Whole, ranks), train_tiny(SPLITS[name], ranks)
    losses = found[:, 0].contiguous()
    distributed.all_reduce(losses)
    found[:, 0] = losses
    error = float((found / expected - 1).abs().max())
    if not error <= TOLERANCE:
        raise RuntimeError(f"{name} has the losses and norms {found.tolist()}, and one process {expected.tolist()}")
    return error


def run_rank(rank: int, args: argparse.Namespace, meeting_file: Path) -> None:
    torch.set_num_threads(max(args.threads // args.ranks, 1))
    store = distributed.FileStore(str(meeting_file), args.ranks)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=args.ranks)
    error = check(args.split, args.ranks)

    torch.manual_seed(0)
    model = Gpt2Model(args.model, args.context, dropout=True)
    shape = (args.batch, model.label_shape[0])
    batches = torch.randint(model.classes, (args.warmup + args.steps, 2, *shape))
    split = SPLITS[args.split](model.network, shape)
    optimizer = model.make_optimizer(fused=True, tensors=split.updated)
    distributed.barrier()
    sent_before, marks = loopback.bytes_sent(), [time.perf_counter()]
    for _ in train(split, optimizer, model.file["train"].get("clip_norm", 0), batches):
        marks.append(time.perf_counter())
    distributed.barrier()
    if rank == 0:
        report = {
            "seconds_per_step": statistics.median(end - start for start, end in pairwise(marks[args.warmup :])),
            "loopback_bytes_per_step": (loopback.bytes_sent() - sent_before) / len(batches),  # by any program
            "difference_from_one_process": error,
            "version": torch.__version__,
        }
        print(json.dumps(report), flush=True)
    distributed.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", type=Path, help="the model file of a GPT-2")
    add("--split", choices=SPLITS, required=True, help="tp is tensor parallelism, and pp pipelining")
    add("--batch", type=positive, required=True, help="the rows of all ranks together")
    add("--context", type=positive, help="the tokens in a row (default: the file's)")
    add("--ranks", type=positive, default=2, help="default: %(default)s")
    add("--threads", type=positive, default=torch.get_num_threads(), help="of all ranks together")
    add("--steps", type=positive, default=5, help="timed steps (default: %(default)s)")
    add("--warmup", type=positive, default=2, help="untimed steps before them (default: %(default)s)")
    args = parser.parse_args()
    if args.ranks < 2:
        parser.error("--ranks 1 has nothing to split; use pytorch_step.py")

    # The ranks meet through a file and talk over loopback, so nothing listens on a network.
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (args, Path(folder) / "ranks"), nprocs=args.ranks)


if __name__ == "__main__":
    main()
