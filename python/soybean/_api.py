"""The two calls that a script starts from."""

from __future__ import annotations

import math
import os
from typing import Any

import torch

from soybean import _ranks
from soybean._batch import Batch
from soybean._engine import Engine, Options
from soybean._native import InputError
from soybean._plan import Plan
from soybean._state import State
from soybean._step import Step
from soybean._trace.export import Loss
from soybean._tracer import Tracer


def _require(name: str, value: Any, kinds: Any, words: str, least: float | None = None) -> None:
    is_right = isinstance(value, kinds) and not isinstance(value, bool)
    if not is_right or (least is not None and not least <= value < 2**31):
        raise InputError(f"{name} must be {words}, not {value!r:.80}")


def _example_of(model: Any, optimizer: Any, loss: Any, example: Any) -> Batch:
    _require("model", model, torch.nn.Module, "a torch.nn.Module")
    _require("optimizer", optimizer, torch.optim.Optimizer, "a torch.optim.Optimizer")
    if isinstance(model, (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)):
        raise InputError(f"pass the model itself, without {type(model).__name__}: SoyBean splits it")
    if any(type(module).__module__.startswith("torch.jit") for module in model.modules()):
        raise InputError("pass the model as it was before torch.jit compiled it")
    if not callable(loss) or isinstance(loss, torch.nn.modules.loss._Loss):
        raise InputError(
            "loss must be a function of the model and a batch, as in lambda model, x, y: criterion(model(x), y)"
        )
    return Batch.of(example if type(example) in (tuple, list) else [example])


def _options_of(
    devices: Any,
    threads: Any,
    strategy: Any,
    topology: Any,
    memory_limit: Any,
    precision: Any,
    microbatches: Any,
    clip_norm: Any,
    seed: Any,
) -> Options:
    _require("devices", devices, str | int | torch.device | None, "a string such as 'cpu:4', 'cuda' or 'cuda:0,1'")
    _require("threads", threads, int, "a whole number of at least 0", 0)
    _require("strategy", strategy, str, "a string such as 'auto' or 'data'")
    _require("topology", topology, str | os.PathLike | None, "a name or a path")
    _require("memory_limit", memory_limit, str | int | None, "a size such as '16GiB', or a number of bytes")
    _require("precision", precision, str | None, "'fp32', 'tf32' or 'bf16'")
    _require("microbatches", microbatches, int, "a whole number of at least 1", 1)
    # An infinite limit is a way to be told the norm.
    is_unlimited = clip_norm == math.inf
    _require("clip_norm", 0 if is_unlimited else clip_norm or 0, int | float, "a number of at least 0", 0)
    _require("seed", seed, int, "a whole number")
    devices, topology, memory_limit = (None if x is None else str(x) for x in (devices, topology, memory_limit))
    clip_norm = torch.finfo(torch.float32).max if is_unlimited else float(clip_norm or 0)
    return Options(devices, threads, strategy, topology, memory_limit, precision, microbatches, clip_norm, seed % 2**64)


def parallelize(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    loss: Loss,
    example: Any,
    *,
    devices: str | torch.device | None = None,
    threads: int = 0,
    strategy: str = "auto",
    topology: str | os.PathLike[str] | None = None,
    memory_limit: str | int | None = None,
    precision: str | None = None,
    microbatches: int = 1,
    clip_norm: float | None = None,
    seed: int | None = None,
    local_batch: bool = False,
) -> Step:
    """Plans how to split a model over devices, and returns what trains it there.

    A call of the result stands for `zero_grad`, the loss, `backward`, any clipping and `optimizer.step`. The model and
    the optimizer keep their old values until `sync`. Dropout draws other masks than PyTorch's.

    Args:
        model: With float32 weights, on the CPU or one GPU.
        optimizer: SGD, Adam or AdamW. Its rates and other numbers are read at each step.
        loss: Called as `loss(model, *batch)`, it returns a tensor of one number.
        example: A batch: a tuple of those arguments, or the only one.
        devices: Those of each rank, as in "cpu:4", "cuda" or "cuda:0,1". By default all GPUs, or else the CPU.
        threads: Of each CPU worker; 0 shares the cores equally.
        strategy: "auto", or a baseline such as "data", "fsdp", "tensor" or "pipeline".
        topology: The name or the file of one, such as `soybean profile` writes.
        memory_limit: For each device, as in "16GiB".
        precision: "fp32", "tf32" or "bf16".
        microbatches: The parts of a batch whose gradients are accumulated.
        clip_norm: As `clip_grad_norm_` on the optimizer's parameters.
        seed: For dropout and other noise. By default it is `torch.initial_seed()`.
        local_batch: Under a launcher, whether each rank passes its own part of a batch, and not the whole.

    Raises:
        InputError: With every op, option, hook or branch that cannot be honoured, and its line.
    """
    batch = _example_of(model, optimizer, loss, example)
    seed = _ranks.leaders(torch.initial_seed()) if seed is None else seed
    options = _options_of(devices, threads, strategy, topology, memory_limit, precision, microbatches, clip_norm, seed)
    return Step(model, optimizer, loss, batch, options, local_batch)


def plan(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    loss: Loss,
    example: Any,
    *,
    devices: str | int | torch.device | None = None,
    threads: int = 0,
    strategy: str = "auto",
    topology: str | os.PathLike[str] | None = None,
    memory_limit: str | int | None = None,
    precision: str | None = None,
    microbatches: int = 1,
    clip_norm: float | None = None,
    seed: int | None = None,
    local_batch: bool = False,
) -> Plan:
    """The plan that `parallelize` would make for a whole batch. It runs nothing, and asks no other rank.

    The model may be on the meta device. The devices need not be present: give their number, or only a topology.
    """
    batch = _example_of(model, optimizer, loss, example)
    options = _options_of(
        devices, threads, strategy, topology, memory_limit, precision, microbatches, clip_norm, seed or 0
    )
    state = State(model, optimizer)
    capture = Tracer(model, optimizer, loss, state.tensors, runs=False).capture(batch, trains=True)
    return Plan(Engine(capture, state.updates, {}, options, runs=False).trainer, type(model).__name__)
