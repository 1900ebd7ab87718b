"""Where the latest value of each parameter, buffer and optimizer state is: in PyTorch, in the engine, or between."""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch

from soybean import _ranks
from soybean._engine import Engine
from soybean._native import InputError
from soybean._optimizer import STATES, Updates, give_state, parameters_of
from soybean._trace.capture import stamp_of


def tensors_of(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, torch.Tensor]:
    """The model's parameters and buffers, and any other that the optimizer has, each under one name."""
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    known = set(map(id, tensors.values()))
    others = [parameter for parameter in parameters_of(optimizer) if id(parameter) not in known]
    return tensors | {f"optimizer's parameter {i}": parameter for i, parameter in enumerate(others)}


class State:
    """From a sync until the next step, PyTorch's tensors are the latest, and a script may do with them as it likes."""

    def __init__(self, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self.tensors = tensors_of(model, optimizer)
        self.updates = Updates(optimizer, {id(x): name for name, x in self.tensors.items()})
        # Those that steps have changed since the last sync, and the ones among them that no engine holds.
        self.stale: set[str] = set()
        self._parked: dict[str, torch.Tensor] = {}
        self.counted: Counter[str] = Counter()
        self._stamp = self._present_stamp()
        # That of the last conflict which the script was told of.
        self._reported: list[Any] = []

    def take_over(self, earlier: State) -> None:
        """Keeps what that has parked, of the tensors that are still the model's."""
        names = {id(x): name for name, x in self.tensors.items()}
        renamed = {old: names[id(x)] for old, x in earlier.tensors.items() if id(x) in names}
        for key in earlier.stale:
            old, state = earlier._split(key)
            if old in renamed:
                self._parked[renamed[old] + (f".{state}" if state else "")] = earlier._parked[key]
        self.stale = set(self._parked)
        self.counted.update({renamed[old]: count for old, count in earlier.counted.items() if old in renamed})
        counts = dict(zip(map(id, earlier.updates.parameters), earlier.updates.counts, strict=True))
        for place, parameter in enumerate(self.updates.parameters if self.stale else ()):
            self.updates.counts[place] = counts.get(id(parameter), self.updates.counts[place])

    def _split(self, key: str) -> tuple[str, str]:
        """Into the name of a tensor and that of its optimizer's state, if it is one."""
        name, _, state = key.rpartition(".")
        return (key, "") if key in self.tensors else (name, state)

    def _optimizers_tensors(self) -> dict[str, torch.Tensor]:
        states = self.updates.optimizer.state
        return {
            f"{name}.{key}": value
            for name, x in self.tensors.items()
            for key, value in states.get(x, {}).items()
            if isinstance(value, torch.Tensor)
        }

    def _present_stamp(self) -> list[Any]:
        states = self.updates.optimizer.state
        stamps = (None if torch.nn.parameter.is_lazy(x) else stamp_of(x) for x in self.tensors.values())
        return [*stamps, id(states), sum(map(bool, states.values()))]

    def restamp(self) -> None:
        """After a change of our own to PyTorch's tensors."""
        self._stamp = self._present_stamp()

    def changes(self) -> list[str]:
        """The tensors that a script has changed since they were loaded. Raises InputError for any that were stale."""
        stamp = self._present_stamp()
        if not self.stale or stamp == self._stamp:
            return []
        names = [*self.tensors, *["the optimizer's state"] * 2]
        changed = [name for name, old, new in zip(names, self._stamp, stamp, strict=True) if old != new]
        outdated = [name for name in changed if name in self.stale or name not in self.tensors]
        if outdated:
            self._reported = stamp
            raise InputError(
                f"{outdated[0]} was changed while SoyBean had newer values. Call step.sync() before such a change. "
                "Now, step.sync() gives the trained values back, and step.discard() keeps PyTorch's."
            )
        return changed

    def latest(self, key: str) -> torch.Tensor | None:
        """With no engine loaded. None for an optimizer's state that does not exist yet."""
        if key in self._parked:
            return self._parked[key]
        name, state = self._split(key)
        return self.updates.optimizer.state.get(self.tensors[name], {}).get(state) if state else self.tensors[name]

    def blank(self, key: str) -> torch.Tensor:
        with torch.inference_mode(False):
            return torch.empty(self.tensors[self._split(key)[0]].shape, dtype=torch.float32, device="cpu")

    def agree(self) -> None:
        _ranks.adopt_leaders(self.tensors | self._optimizers_tensors())
        self.restamp()

    def load(self, engine: Engine, to_train: bool) -> None:
        """Writes through `.data` cannot be seen, so nothing that was loaded before a sync is trusted after it."""
        if engine.is_loaded:
            return
        if not self.stale:
            self.agree()
            self.updates.read_counts()
        is_whole = to_train or bool(self.stale)
        names = engine.held() if is_whole else set(engine.parameters)
        engine.upload(self.latest, names)
        self.restamp()
        engine.is_loaded = is_whole
        self._parked = {key: value for key, value in self._parked.items() if key not in names}

    def park(self, engine: Engine) -> dict[str, torch.Tensor]:
        """Takes what is stale from the engine and returns it. PyTorch's tensors stay as they are."""
        if engine.is_loaded:
            targets = {key: self.blank(key) for key in self.stale - self._parked.keys()}
            engine.download(targets)
            self._parked |= targets
        engine.is_loaded = False
        return self._parked

    def return_to(self, parked: dict[str, torch.Tensor], engine: Engine) -> None:
        """Undoes what the engine has done since `park`."""
        self._parked = {key: parked[key] for key in self.stale}
        engine.is_loaded = False

    def sync(self, engine: Engine | None) -> None:
        """Raises InputError, the first time, if it would overwrite a change of the script's."""
        if self._present_stamp() != self._reported:
            self.changes()
        counts = dict(zip(map(id, self.updates.parameters), self.updates.counts.tolist(), strict=True))
        targets = {}
        for key in self.stale:
            name, state = self._split(key)
            tensor = self.tensors[name]
            if not state:
                targets[key] = tensor
            elif counts.get(id(tensor)):
                names = next(names for names in STATES if state in names)
                targets[key] = give_state(self.updates.optimizer, tensor, names, counts[id(tensor)])[state]
        for key in targets.keys() & self._parked.keys():
            targets.pop(key).detach().copy_(self._parked[key])
        if engine is not None:
            engine.download(targets)
        for name, count in self.counted.items():
            self.tensors[name].add_(count)
        self.discard(engine)

    def discard(self, engine: Engine | None) -> None:
        """Makes PyTorch's tensors the latest."""
        self.stale.clear()
        self._parked.clear()
        self.counted.clear()
        if engine is not None:
            engine.is_loaded = False
