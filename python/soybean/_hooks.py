"""Hooks that no trace of the forward pass can see."""

from __future__ import annotations

import torch
from torch.nn.modules import module as modules

from soybean._trace.problems import Problems, defined_at

GLOBAL_HOOKS = (
    modules._global_forward_hooks,
    modules._global_forward_pre_hooks,
    modules._global_backward_hooks,
    modules._global_backward_pre_hooks,
)


def check_hooks(model: torch.nn.Module, problems: Problems) -> None:
    for hook in (hook for hooks in GLOBAL_HOOKS for hook in hooks.values()):
        problems.add("a hook on all modules", defined_at(hook))
    for name, module in model.named_modules():
        for hook in (*module._backward_hooks.values(), *module._backward_pre_hooks.values()):
            problems.add(f"a backward hook on {name or 'the model'}", defined_at(hook))
    for name, parameter in model.named_parameters():
        for hooks in (parameter._backward_hooks, parameter._post_accumulate_grad_hooks):
            for hook in hooks.values() if hooks else ():
                problems.add(f"a hook on the gradient of {name}", defined_at(hook))
