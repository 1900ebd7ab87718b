"""Names the backward hooks of modules, of which a recording sees only the workings."""

from __future__ import annotations

import torch
from torch.nn.modules import module as modules

from soybean._trace.problems import Problems, defined_at


def check_hooks(model: torch.nn.Module, problems: Problems) -> None:
    for hook in (*modules._global_backward_hooks.values(), *modules._global_backward_pre_hooks.values()):
        problems.add("a backward hook on all modules", defined_at(hook))
    for name, module in model.named_modules():
        for hook in (*module._backward_hooks.values(), *module._backward_pre_hooks.values()):
            problems.add(f"a backward hook on {name or 'the model'}", defined_at(hook))
