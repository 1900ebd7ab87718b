"""The calls that a script starts from."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from soybean import _hugging_face, _native, _optimizer, _ranks
from soybean._batch import Batch
from soybean._engine import Options
from soybean._native import InputError
from soybean._open_run import finish_open_run
from soybean._plan import Plan
from soybean._prepared import Prepared
from soybean._run import Loss
from soybean._step import Step, run_example, trainer_for


def _require(
    name: str, value: Any, kinds: Any, words: str, least: float | None = None, most: float = 2**31 - 1
) -> None:
    is_right = isinstance(value, kinds) and not isinstance(value, bool)
    if not is_right or (least is not None and not least <= value <= most):
        raise InputError(f"{name} must be {words}, not {value!r:.80}")


def _optimizers_of(model: Any, optimizer: Any) -> list[Any]:
    _require("model", model, torch.nn.Module, "a torch.nn.Module")
    optimizers = list(optimizer) if isinstance(optimizer, (list, tuple)) and optimizer else [optimizer]
    for each in optimizers:
        _require("optimizer", each, torch.optim.Optimizer, "a torch.optim.Optimizer, or a list of them")
    _require_whole(model)
    return optimizers


def _require_whole(model: torch.nn.Module) -> None:
    if isinstance(model, (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)):
        raise InputError(f"pass the model itself, without {type(model).__name__}: SoyBean splits it")
    if any(type(module).__module__.startswith("torch.jit") for module in model.modules()):
        raise InputError("pass the model as it was before torch.jit compiled it")


def _example_of(loss: Any, example: Any) -> Batch:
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


def _for_running(
    options: Options, is_local: bool, trace: Any, model: torch.nn.Module, optimizers: list[Any]
) -> Options:
    """A model on a GPU trains on GPUs or not at all, and leaves PyTorch room there for the optimizer's state."""
    _require("trace", trace, str | os.PathLike | None, "the path of a file to write")
    _native.set_timeout(options.timeout)
    seed = options.seed if options.seeds_noise else _ranks.leaders(torch.initial_seed())
    options = replace(
        options, seed=seed, is_local=is_local, trace=None if trace is None else str(Path(trace).resolve())
    )
    parameters = [x for each in optimizers for x in _optimizer.parameters_of(each)]
    device = next((x.device for x in (*model.parameters(), *parameters)), torch.device("cpu"))
    if device.type != "cuda":
        return options
    torch.cuda.empty_cache()
    return replace(options, devices=options.devices or "cuda", reserved=_optimizer.bytes_to_come(optimizers))


def parallelize(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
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
    trace: str | os.PathLike[str] | None = None,
) -> Step:
    """Plans how to split a model over devices, and returns what trains it there.

    A call of the result stands for `zero_grad`, the loss, `backward`, any clipping and `optimizer.step`. The model and
    the optimizer stay in use as they are, and always show the latest values. Dropout draws other masks than PyTorch's.
    The loss is run once here, on the example.

    Args:
        model: On the CPU or one GPU, with weights in float32, bfloat16, float16 or bitsandbytes' NF4.
        optimizer: Any, or a list of them. SGD, Adam and AdamW run on the devices, and others in PyTorch.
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
        trace: A file for a timeline of the first 20 steps on every device, which ui.perfetto.dev opens.

    Raises:
        InputError: With every op, option or hook that cannot be honoured, and its line.
    """
    optimizers, batch = _optimizers_of(model, optimizer), _example_of(loss, example)
    options = _options_of(
        devices, threads, strategy, topology, memory_limit, precision, quantize, microbatches, clip_norm, timeout, seed
    )
    finish_open_run()
    options = _for_running(options, local_batch, trace, model, optimizers)
    return Step(trainer_for(model, optimizers, options, runs=True), loss, batch)


def plan(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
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
    optimizers, batch = _optimizers_of(model, optimizer), _example_of(loss, example)
    options = _options_of(
        devices, threads, strategy, topology, memory_limit, precision, quantize, microbatches, clip_norm, timeout, seed
    )
    trainer = trainer_for(model, optimizers, options, runs=False)
    run_example(trainer, loss, batch)
    assert trainer.state.session is not None
    return Plan(trainer.state.session, trainer)


def prepare(
    model: Any,
    optimizer: Any = None,
    *,
    devices: str | torch.device | None = None,
    threads: int = 0,
    strategy: str = "auto",
    topology: str | os.PathLike[str] | None = None,
    memory_limit: str | int | None = None,
    precision: str | None = None,
    quantize: str | None = None,
    microbatches: int = 1,
    seed: int | None = None,
    local_batch: bool = False,
    timeout: float = 300,
    trace: str | os.PathLike[str] | None = None,
) -> Any:
    """Has the devices run the forward and backward passes of a script that otherwise stays as it is.

        model, optimizer = soybean.prepare(model, optimizer)
        trainer = soybean.prepare(trainer)

    It returns the very objects that it is given. The keywords are those of `parallelize`.

    Args:
        model: A module, or transformers' Trainer or a subclass of it.
        optimizer: Any, or a list of them. The plan leaves room for their state.
    """
    options = _options_of(
        devices, threads, strategy, topology, memory_limit, precision, quantize, microbatches, None, timeout, seed
    )
    is_trainer = _hugging_face.is_trainer(model)
    if is_trainer and optimizer is not None:
        raise InputError("give the optimizer to the Trainer, and only the Trainer to prepare")
    module = model.model if is_trainer else model
    _require("model", module, torch.nn.Module, "a torch.nn.Module or a Trainer")
    _require_whole(module := getattr(module, "_orig_mod", module))
    optimizers = [] if optimizer is None else _optimizers_of(module, optimizer)
    finish_open_run()
    if (earlier := Prepared.of(module)) is not None:
        earlier.end()
    options = _for_running(options, local_batch, trace, module, optimizers)
    if is_trainer:
        _hugging_face.prepare_trainer(model, options)
    else:
        Prepared(module, optimizers, options)
    return model if optimizer is None else (model, optimizer)


def _prepared(model: Any) -> Prepared:
    if (prepared := Prepared.of(model.model if _hugging_face.is_trainer(model) else model)) is None:
        raise InputError("this model has not been given to soybean.prepare")
    return prepared


def plan_of(model: Any) -> Plan:
    """The plan that a prepared model is using."""
    return _prepared(model).plan()


def sync(model: Any) -> None:
    """Lets any rank use the latest values of a prepared model, its gradients and its optimizer. All ranks call it."""
    _prepared(model).sync()
