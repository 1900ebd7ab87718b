"""Which tensors of a model and its optimizer a checkpoint has, under which names, and whether one suits them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from soybean import _optimizer
from soybean._native import InputError
from soybean._trainer import Trainer

# Beside a parameter's states, Adam's count of its updates.
COUNT_KEY = "step"
MOST_FAULTS = 5


class Contents:
    """Made `plainly`. A tensor that has several names in the model has only the first here."""

    def __init__(self, trainer: Trainer) -> None:
        self.optimizer = optimizer = trainer.updates.optimizer
        self.kind = "Adam" if isinstance(optimizer, torch.optim.Adam) else "SGD"
        #: By a parameter's id, its group in the optimizer.
        self.groups = {id(p): group for group in optimizer.param_groups for p in group["params"]}
        #: All parameters, frozen ones too.
        self.parameters: dict[str, torch.Tensor] = {}
        #: Those of a `state_dict`. A complex one is a view of it as pairs of real numbers.
        self.buffers: dict[str, torch.Tensor] = {}
        self._find_tensors(trainer.model)
        entries = trainer.catalogue.entries
        #: The parameters that train, or that have trained.
        self.trained = {
            name: p
            for name, p in self.parameters.items()
            if (id(p) in self.groups and (p.requires_grad or optimizer.state.get(p)))
            or (id(p) in entries and entries[id(p)].name in trainer.changed)
        }

    def _find_tensors(self, model: torch.nn.Module) -> None:
        seen: set[int] = set()

        def add(tensors: dict[str, torch.Tensor], name: str, x: torch.Tensor | None) -> None:
            if x is not None and id(x) not in seen and not torch.nn.parameter.is_lazy(x) and x.layout == torch.strided:
                seen.add(id(x))
                # torch.compile wraps a module in another.
                tensors[name.replace("_orig_mod.", "").lstrip(".")] = torch.view_as_real(x) if x.is_complex() else x

        for path, module in model.named_modules():
            for key, parameter in module._parameters.items():
                add(self.parameters, f"{path}.{key}", parameter)
            for key, buffer in module._buffers.items():
                if key not in module._non_persistent_buffers_set:
                    add(self.buffers, f"{path}.{key}", buffer)
        for number, parameter in enumerate(_optimizer.parameters_of(self.optimizer)):
            add(self.parameters, f"optimizer's parameter {number}", parameter)

    def _shape_for(self, name: str) -> list[int] | None:
        """None for a name that has no place here."""
        if (x := self.parameters.get(name, self.buffers.get(name))) is not None:
            return list(x.shape)
        owner, _, key = name.rpartition(".")
        keys = (*_optimizer.STATES[2], COUNT_KEY) if self.kind == "Adam" else _optimizer.STATES[1]
        if key not in keys or id(self.parameters.get(owner)) not in self.groups:
            return None
        return [] if key == COUNT_KEY else list(self.parameters[owner].shape)

    def require_match(self, shapes: Mapping[str, Sequence[int]], kind: str, folder: object) -> None:
        """Raises InputError unless a checkpoint with these tensors, of such an optimizer, suits."""
        faults = [f"it was trained with {kind}, and this optimizer is {self.kind}"] if kind != self.kind else []
        faults += [f"it has no {name}" for name in self.trained | self.buffers if name not in shapes]
        for name, shape in shapes.items() if kind == self.kind else ():
            if (wanted := self._shape_for(name)) is None:
                faults.append(f"it has {name}, which the model and the optimizer lack")
            elif wanted != shape:
                faults.append(f"its {name} has shape {shape}, and not {wanted}")
        if faults:
            more = f"; and {len(faults) - MOST_FAULTS} more" if len(faults) > MOST_FAULTS else ""
            raise InputError(
                f"the checkpoint in {folder} is of another model or optimizer, so nothing was loaded: "
                f"{'; '.join(faults[:MOST_FAULTS])}{more}. Build both as they were when it was saved, with the same "
                "parameters frozen."
            )
