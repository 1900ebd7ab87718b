"""Reads PyTorch's optimizer at each step, and writes its state back."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import numpy
import torch
from torch.optim import optimizer as optimizers

from soybean import _native
from soybean._trace.problems import Problems, defined_at

STATES = ((), ("momentum_buffer",), ("exp_avg", "exp_avg_sq"))
# The columns of a step's settings, as the engine's UpdateSettings has them.
LR, STEP, L2, WEIGHT_DECAY, INTAKE, SQUARE_INTAKE, EPS, MOMENTUM, NESTEROV = range(9)


def kind_of(optimizer: Any) -> Any:
    """SGD or Adam, of which AdamW is one; None for any other step."""
    step = inspect.unwrap(getattr(type(optimizer), "step", kind_of))
    return next((kind for kind in (torch.optim.SGD, torch.optim.Adam) if step is inspect.unwrap(kind.step)), None)


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def hooks_of(optimizer: torch.optim.Optimizer) -> list[Any]:
    own = (optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks)
    shared = (optimizers._global_optimizer_pre_hooks, optimizers._global_optimizer_post_hooks)
    return [hook for hooks in own + shared for hook in hooks.values()]


def check(optimizer: torch.optim.Optimizer, problems: Problems) -> None:
    if kind_of(optimizer) is None:
        problems.add(f"the optimizer {type(optimizer).__name__}; SoyBean has SGD, Adam and AdamW")
    for option in ("amsgrad", "maximize", "differentiable"):
        if any(group.get(option) for group in optimizer.param_groups):
            problems.add(f"the optimizer's option {option}=True")
    for hook in hooks_of(optimizer):
        problems.add("a hook on the optimizer's step", defined_at(hook))
    parameters = parameters_of(optimizer)
    if len(set(map(id, parameters))) < len(parameters):
        problems.add("a parameter that the optimizer has twice")
    if len(parameters) > _native.most_trained:
        problems.add(f"an optimizer of {len(parameters)} tensors; the limit is {_native.most_trained}")


def outline(optimizer: torch.optim.Optimizer) -> tuple[Any, ...]:
    """All that a graph, or `check`, depends on. Numbers such as rates are no part of it."""
    groups = optimizer.param_groups
    return (
        [[id(p) if p.requires_grad else -id(p) for p in group["params"]] for group in groups],
        any(group.get("amsgrad") or group.get("maximize") for group in groups),
        moments_of(optimizer),
        len(hooks_of(optimizer)),
    )


def moments_of(optimizer: torch.optim.Optimizer) -> int:
    if isinstance(optimizer, torch.optim.Adam):
        return 2
    return int(any(group.get("momentum") for group in optimizer.param_groups))


def _row_of(group: Mapping[str, Any]) -> list[float]:
    lr, decay = float(group["lr"]), float(group["weight_decay"])
    if "betas" in group:
        first, second = map(float, group["betas"])
        decays = [0, decay] if group["decoupled_weight_decay"] else [decay, 0]
        return [lr, 0, *decays, 1 - first, 1 - second, group["eps"], 0, 0]
    # With no momentum, Nesterov's update is the plain one.
    momentum = float(group["momentum"])
    intake = 1 - group["dampening"] if momentum else 0
    return [lr, 0, decay, 0, intake, 0, 0, momentum, group["nesterov"] or not momentum]


class Updates:
    """An optimizer of one outline. Each of its parameters has a place in a step's settings."""

    def __init__(self, optimizer: torch.optim.Optimizer, names: Mapping[int, str]) -> None:
        self.optimizer = optimizer
        self.moments = moments_of(optimizer)
        self.states: tuple[str, ...] = STATES[self.moments]
        self.parameters = parameters_of(optimizer)
        self.places = {names[id(p)]: place for place, p in enumerate(self.parameters) if p.requires_grad}
        groups = optimizer.param_groups
        self._groups = numpy.repeat(range(len(groups)), [len(group["params"]) for group in groups])
        # How many updates each has had; for SGD, those with momentum.
        self.counts = numpy.zeros(len(self.parameters), numpy.int64)
        self.read_counts()

    def read_counts(self) -> None:
        for place, parameter in enumerate(self.parameters):
            state = self.optimizer.state.get(parameter, {})
            self.counts[place] = int(state.get("step", state.get("momentum_buffer") is not None))

    def settings(self) -> Any:
        table = numpy.array([_row_of(group) for group in self.optimizer.param_groups], numpy.float32)
        if not numpy.isfinite(table).all():
            raise _native.InputError("the optimizer's rates and other numbers must be finite")
        table = table[self._groups]
        table[:, STEP] = self.counts + 1
        if self.moments == 1:
            # A first buffer is the gradient itself. The engine would take any step 1 for that.
            table[(self.counts == 0) & (table[:, MOMENTUM] != 0), INTAKE] = 1
            table[:, STEP] = 2
        return table

    def count(self, settings: Any, updated: Any) -> None:
        """After a step with these settings, which changed the parameters that are `updated`."""
        self.counts += updated if self.moments == 2 else updated & (settings[:, MOMENTUM] != 0)
        # Schedulers warn if they are stepped before their optimizer.
        self.optimizer._opt_called = True


def give_state(optimizer: torch.optim.Optimizer, parameter: torch.Tensor, names: tuple[str, ...], count: int) -> Any:
    """Makes the state that PyTorch would have after `count` updates, but for the values of `names`, and returns it."""
    state = optimizer.state[parameter]
    if isinstance(optimizer, torch.optim.Adam):
        group = next(group for group in optimizer.param_groups if any(p is parameter for p in group["params"]))
        device = parameter.device if group.get("fused") or group.get("capturable") else "cpu"
        state["step"] = torch.tensor(float(count), dtype=torch.float32, device=device)
    for name in names:
        if state.get(name) is None:
            state[name] = torch.zeros_like(parameter)
    return state
