"""Meets PyTorch's optimizers and its clipping, wherever a script calls them on gradients that an engine has."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.utils import clip_grad
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from soybean import _optimizer
from soybean._accumulator import Accumulator, accumulators
from soybean._live import Guard, held_of, plainly
from soybean._open_run import open_run
from soybean._signals import in_one_piece

# Under this key, a group has its parameters while PyTorch is to find none.
HIDDEN_KEY = "soybean_hidden"


def _concerned(optimizer: Any) -> list[Accumulator]:
    parameters = _optimizer.parameters_of(optimizer)
    return [each for each in accumulators() if any(map(each.collects, parameters))]


def _show_parameters(optimizer: Any) -> None:
    for group in optimizer.param_groups:
        if HIDDEN_KEY in group:
            group["params"] = group.pop(HIDDEN_KEY)


def _ready(optimizer: Any, updates: bool) -> None:
    """Once the gradients are complete. If it `updates` the parameters itself, PyTorch's step then finds none."""
    if (run := open_run()) is not None:
        run.before_update(_optimizer.parameters_of(optimizer))
    concerned = _concerned(optimizer)
    with in_one_piece():
        if updates and any(each.update(optimizer) for each in concerned):
            for group in optimizer.param_groups:
                group[HIDDEN_KEY], group["params"] = group["params"], []
            return
    for each in concerned:
        each.fetch_for(optimizer)


def _before_step(optimizer: Any, args: Any, kwargs: Any) -> Any:
    _show_parameters(optimizer)
    if not accumulators():
        return None
    # A GradScaler leaves these for a fused step.
    is_ours = _optimizer.is_plain(optimizer, may_be_patched=True) and getattr(optimizer, "found_inf", None) is None
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure):
        return _ready(optimizer, is_ours)

    def with_gradients() -> Any:
        with torch.enable_grad():
            loss = closure()
        _ready(optimizer, is_ours)
        return loss

    return (
        ((optimizer, with_gradients, *args[2:]), kwargs)
        if len(args) > 1
        else (args, kwargs | {"closure": with_gradients})
    )


def _after_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    _show_parameters(optimizer)
    if (run := open_run()) is not None:
        run.listen()


def _owner_of(gradients: Sequence[Any]) -> Accumulator | None:
    owners = {held.owner for x in gradients if (held := held_of(x)) is not None}
    return next((each for each in accumulators() if each.state in owners), None)


def _fetch(gradients: Sequence[Any]) -> None:
    """All ranks clip at once, so they can give each other their parts."""
    helds = set(map(held_of, gradients))
    for each in accumulators():
        if names := [name for held, name in each.state.names.items() if held in helds]:
            with each.state.turn(), plainly():
                each.state.refresh(names)


def _with_our_norm(total_norm: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(total_norm)
    def ours(tensors: Any, norm_type: float = 2.0, error_if_nonfinite: bool = False, foreach: Any = None) -> Any:
        if isinstance(tensors, list) and (owner := _owner_of(tensors)) is not None:
            if float(norm_type) == 2 and (norm := owner.norm_of(tensors)) is not None:
                tensors = [torch.tensor(norm, dtype=torch.float32, device=tensors[0].device)]
            else:
                _fetch(tensors)
        return total_norm(tensors, norm_type, error_if_nonfinite, foreach)

    return ours


def _with_our_scaling(clip: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(clip)
    def ours(parameters: Any, max_norm: float, total_norm: torch.Tensor, foreach: Any = None) -> None:
        gradients = [x for p in parameters if (x := p.grad) is not None] if isinstance(parameters, list) else []
        if any(isinstance(x, Guard) for x in gradients) and (owner := _owner_of(gradients)) is not None:
            if owner.scale(gradients, float((float(max_norm) / (total_norm + 1e-6)).clamp(max=1))):
                return
            _fetch(gradients)
        clip(parameters, max_norm, total_norm, foreach)

    return ours


@functools.cache
def install() -> None:
    """`clip_grad_norm_` looks its two halves up at each call, however a script has imported it."""
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
    clip_grad._get_total_norm = _with_our_norm(clip_grad._get_total_norm)
    clip_grad._clip_grads_with_norm_ = _with_our_scaling(clip_grad._clip_grads_with_norm_)
