"""Has transformers' Trainer, or a subclass of it, train a prepared model."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from soybean import _native, _trl
from soybean._engine import Options
from soybean._native import InputError
from soybean._open_run import finish_open_run
from soybean._prepared import Prepared

# Dropout's masks go by the step and the recordings within it, so a resumed run draws those of an unbroken one.
RECORDINGS_PER_STEP = 2**16


def is_trainer(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("transformers.trainer"), "Trainer", ()))


def _require_alone(trainer: Any) -> None:
    args = trainer.args
    others = {
        "DeepSpeed": trainer.is_deepspeed_enabled or args.deepspeed,
        "FSDP": trainer.is_fsdp_enabled or args.fsdp,
        "parallelism_config": getattr(args, "parallelism_config", None),
    }
    for name in (name for name, is_set in others.items() if is_set):
        raise InputError(
            f"this Trainer is set up for {name}, and SoyBean splits the model itself; take that setting out"
        )
    if trainer.model_init is not None:
        raise InputError("a Trainer with model_init makes a new model when it trains; give it the model itself")
    if args.world_size != _native.ranks():
        raise InputError(
            f"this Trainer sees {args.world_size} processes, and SoyBean {_native.ranks()}; start it with torchrun"
        )


def _around(owner: Any, name: str, before: Callable[[], None], after: Callable[[], None] = lambda: None) -> None:
    method = getattr(owner, name)

    @functools.wraps(method)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        before()
        result = method(*args, **kwargs)
        after()
        return result

    setattr(owner, name, wrapped)


def _keep_model_whole(trainer: Any) -> None:
    """The batches stay those that DataParallel or DDP would have had."""
    args, accelerator = trainer.args, trainer.accelerator
    if args.n_gpu > 1:
        args.per_device_train_batch_size *= args.n_gpu
        args.per_device_eval_batch_size *= args.n_gpu
        args._n_gpu = 1
    prepare_model = accelerator.prepare_model
    accelerator.prepare_model = lambda model, device_placement=None, evaluation_mode=False: prepare_model(
        model, device_placement=device_placement, evaluation_mode=True
    )


def prepare_trainer(trainer: Any, options: Options) -> None:
    _require_alone(trainer)
    args = trainer.args
    optimizers = [] if trainer.optimizer is None else [trainer.optimizer]
    prepared = Prepared(getattr(trainer.model, "_orig_mod", trainer.model), optimizers, replace(options, is_local=True))
    engine = prepared.trainer
    engine.announces = args.process_index == 0
    _keep_model_whole(trainer)
    for name in ("train", "evaluate", "predict", "save_model"):
        _around(trainer, name, finish_open_run)

    def before_step() -> None:
        if not engine.optimizers:
            engine.plan_for(trainer.optimizer)
        engine.count = max(engine.count, trainer.state.global_step * RECORDINGS_PER_STEP)

    if hasattr(trainer, "_metrics") and "trl.trainer.utils" in sys.modules:
        _trl.replace_fused_head()
        trainer._soybean_settles_metrics = True
        if args.world_size > 1:
            _trl.postpone_gathering(trainer.accelerator)
        _around(trainer, "training_step", before_step, lambda: _trl.settle_metrics(trainer))
    else:
        _around(trainer, "training_step", before_step)
    if args.world_size > 1:
        # Every rank makes these calls, and so can give the others its parts.
        _around(trainer, "_save_checkpoint", prepared.sync)
        _around(trainer, "_load_best_model", prepared.sync)
        _around(trainer, "train", lambda: None, prepared.sync)
