"""The two calls that a script starts from."""

from __future__ import annotations

import math
import os
from dataclasses import replace
from typing import Any

import torch

from soybean import _native, _optimizer, _ranks
from soybean._batch import Batch
from soybean._engine import Options
from soybean._native import InputError
from soybean._plan import Plan
from soybean._run import Loss
from soybean._step import Step, run_example
from soybean._trainer import Trainer


def _require(
    name: str, value: Any, kinds: Any, words: str, least: float | None = None, most: float = 2**31 - 1
) -> None:
    is_right = isinstance(value, kinds) and not isinstance(value, bool)
    if not is_right or (least is not None and not least <= value <= most):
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
    quantize: Any,
    microbatches: Any,
    clip_norm: Any,
    timeout: Any,
    seed: Any,
) -> Options:
    _require("devices", devices, str | int | torch.device | None, "a string such as 'cpu:4', 'cuda' or 'cuda:0,1'")
    _require("threads", threads, int, f"a whole number from 0 to {_native.most_threads}", 0, _native.most_threads)
    _require("timeout", timeout, int | float, "a number of seconds, of at least 1", 1)
    _require("strategy", strategy, str, "a string such as 'auto' or 'data'")
    _require("topology", topology, str | os.PathLike | None, "a name or a path")
    _require("memory_limit", memory_limit, str | int | None, "a size such as '16GiB', or a number of bytes")
    _require("precision", precision, str | None, "'fp32', 'tf32' or 'bf16'")
    if quantize not in (None, "nf4"):
        raise InputError(f"quantize must be 'nf4' or None, not {quantize!r:.80}")
    _require("microbatches", microbatches, int, "a whole number of at least 1", 1)
    # An infinite limit is a way to be told the norm.
    is_unlimited = clip_norm == math.inf
    _require("clip_norm", 0 if is_unlimited else clip_norm or 0, int | float, "a number of at least 0", 0)
    _require("seed", seed, int | None, "a whole number")
    devices, topology, memory_limit = (None if x is None else str(x) for x in (devices, topology, memory_limit))
    clip_norm = torch.finfo(torch.float32).max if is_unlimited else float(clip_norm or 0)
    limits = (memory_limit, precision, microbatches, clip_norm, math.ceil(timeout))
    return Options(devices, threads, strategy, topology, *limits, (seed or 0) % 2**64, seed is not None, quantize)


def _beside_pytorch(options: Options, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> Options:
    """A model on a GPU trains on GPUs or not at all, and leaves PyTorch room there for the optimizer's state."""
    parameters = _optimizer.parameters_of(optimizer)
    device = next((x.device for x in (*model.parameters(), *parameters)), torch.device("cpu"))
    if device.type != "cuda":
        return options
    torch.cuda.empty_cache()
    new = sum(x.nbytes for x in parameters if x.requires_grad and not optimizer.state.get(x))
    return replace(
        options, devices=options.devices or "cuda", reserved={device.index: _optimizer.moments_of(optimizer) * new}
    )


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
    quantize: str | None = None,
    microbatches: int = 1,
    clip_norm: float | None = None,
    seed: int | None = None,
    local_batch: bool = False,
    timeout: float = 300,
) -> Step:
    """Plans how to split a model over devices, and returns what trains it there.

    A call of the result stands for `zero_grad`, the loss, `backward`, any clipping and `optimizer.step`. The model and
    the optimizer stay in use as they are, and always show the latest values. Dropout draws other masks than PyTorch's.
    The loss is run once here, on the example.

    Args:
        model: On the CPU or one GPU, with weights in float32, bfloat16, float16 or bitsandbytes' NF4.
        optimizer: SGD, Adam or AdamW. Its rates and other numbers are read at each step.
        loss: Called as `loss(model, *batch)`, it returns a tensor of one number, and if it likes a dict of results.
        example: A batch: a tuple of those arguments, or the only one.
        devices: Those of each rank, as in "cpu:4", "cuda" or "cuda:0,1". By default all GPUs, or else the CPU, but
            never that for a model on a GPU.
        threads: Of each CPU worker; 0 shares the cores equally.
        strategy: "auto", or a baseline such as "data", "fsdp", "tensor" or "pipeline".
        topology: The name or the file of one, such as `soybean profile` writes.
        memory_limit: For each device, as in "16GiB".
        precision: "fp32", "tf32" or "bf16". By default that last where most weights have 16 bits or fewer, and the
            devices multiply BF16.
        quantize: "nf4" keeps the frozen linear layers, but for the head, in 4 bits.
        microbatches: The parts of a batch whose gradients are accumulated.
        clip_norm: As `clip_grad_norm_` on the optimizer's parameters.
        seed: For dropout, and for what the loss draws from PyTorch's generator. By default dropout goes by
            `torch.initial_seed()`, and the loss draws as it would in PyTorch.
        local_batch: Under a launcher, whether each rank passes its own part of a batch, and not the whole.
        timeout: The seconds that a GPU or a rank may wait for the others.

    Raises:
        InputError: With every op, option or hook that cannot be honoured, and its line.
    """
    batch = _example_of(model, optimizer, loss, example)
    options = _options_of(
        devices, threads, strategy, topology, memory_limit, precision, quantize, microbatches, clip_norm, timeout, seed
    )
    _native.set_timeout(options.timeout)
    seed = options.seed if options.seeds_noise else _ranks.leaders(torch.initial_seed())
    options = _beside_pytorch(replace(options, seed=seed, is_local=local_batch), model, optimizer)
    return Step(Trainer(model, optimizer, options, runs=True), loss, batch)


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
    quantize: str | None = None,
    microbatches: int = 1,
    clip_norm: float | None = None,
    seed: int | None = None,
    local_batch: bool = False,
    timeout: float = 300,
) -> Plan:
    """The plan that `parallelize` would make for a whole batch. It trains nothing, and asks no other rank.

    The model may be on the meta device. The devices need not be present: give their number, or only a topology.
    """
    batch = _example_of(model, optimizer, loss, example)
    options = _options_of(
        devices, threads, strategy, topology, memory_limit, precision, quantize, microbatches, clip_norm, timeout, seed
    )
    trainer = Trainer(model, optimizer, options, runs=False)
    run_example(trainer, loss, batch)
    assert trainer.state.session is not None
    return Plan(trainer.state.session, trainer)
