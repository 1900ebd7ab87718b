"""Meets PyTorch's optimizers and its clipping, wherever a script calls them on gradients that an engine has."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from soybean import _optimizer
from soybean._accumulator import Accumulator, accumulators
from soybean._live import Guard, held_of, plainly
from soybean._open_run import open_run
from soybean._signals import in_one_piece


class _Thread(threading.local):
    def __init__(self) -> None:
        # Gives an optimizer its parameters back, and then lets signals through.
        self.hiding = contextlib.ExitStack()


_this_thread = _Thread()


def _concerned(optimizer: Any) -> list[Accumulator]:
    parameters = _optimizer.parameters_of(optimizer)
    return [each for each in accumulators() if any(map(each.collects, parameters))]


def _ready(optimizer: Any, updates: bool) -> None:
    """Once the gradients are complete. If it `updates` the parameters itself, PyTorch's step then finds none."""
    if (run := open_run()) is not None:
        run.before_update(_optimizer.parameters_of(optimizer))
    concerned = _concerned(optimizer)
    with contextlib.ExitStack() as hiding:
        hiding.enter_context(in_one_piece())
        if updates and any(each.update(optimizer) for each in concerned):
            for group in optimizer.param_groups:
                hiding.callback(group.__setitem__, "params", group["params"])
                group["params"] = []
            _this_thread.hiding = hiding.pop_all()
            return
    for each in concerned:
        each.fetch_for(optimizer)


def _before_step(optimizer: Any, args: Any, kwargs: Any) -> Any:
    _this_thread.hiding.close()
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
    _this_thread.hiding.close()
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


def _wrap_inside(decorated: Any, wrap: Callable[[Any], Any]) -> None:
    """Wraps the function within its decorator, so that this holds for all who have imported it already. These two are
    the halves of `clip_grad_norm_`, which Accelerate calls apart."""
    for cell in decorated.__closure__ or ():
        if cell.cell_contents is getattr(decorated, "__wrapped__", None):
            cell.cell_contents = wrap(cell.cell_contents)


@functools.cache
def install() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
    _wrap_inside(torch.nn.utils.get_total_norm, _with_our_norm)
    _wrap_inside(torch.nn.utils.clip_grads_with_norm_, _with_our_scaling)
