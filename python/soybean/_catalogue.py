"""The tensors of a model and its optimizer that an engine is to hold, as a recording sees them."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from soybean._live import Held, overlapping, plainly
from soybean._optimizer import parameters_of
from soybean._record.shapes import without_elements
from soybean._record.tree import Variable
from soybean._state import State
from soybean._trace.problems import Problems, defined_at

CPU = torch.device("cpu")


@dataclass(eq=False, repr=False, slots=True)
class Entry:
    name: str
    held: Held
    bit: int
    is_statistic: bool = False
    # As it is read without and with requires_grad.
    variables: tuple[Variable, ...] = ()


class Catalogue:
    """It looks through the model again only when a step meets a parameter that it does not know."""

    def __init__(self, model: torch.nn.Module, optimizer: torch.optim.Optimizer, state: State, runs: bool) -> None:
        self.model = model
        self.runs = runs
        #: By the tensor's id.
        self.entries: dict[int, Entry] = {}
        #: The layers' names, by the module's id.
        self.modules: dict[int, str] = {}
        #: For a batch norm's running mean, its module.
        self.norms: dict[str, torch.nn.Module] = {}
        #: Set when the engine may hold tensors that are gone, or have another shape.
        self.is_outdated = False
        self.device = CPU
        self._pinned: list[Any] | None = None
        self._optimizer = optimizer
        self._state = state
        self._others: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        self._bits = itertools.count()
        self._taken: set[str] = set()
        self.scan()

    def _named(self) -> Iterator[tuple[str, torch.Tensor]]:
        yield from self.model.named_parameters()
        for path, module in self.model.named_modules():
            self.modules[id(module)] = path or "model"
            if isinstance(module, torch.nn.modules.batchnorm._BatchNorm) and module.running_mean is not None:
                for key in ("running_mean", "running_var"):
                    yield f"{path}.{key}".lstrip("."), getattr(module, key)
                    self.entries[id(getattr(module, key))].is_statistic = True
                self.norms[self.entries[id(module.running_mean)].name] = module
        for number, parameter in enumerate(parameters_of(self._optimizer)):
            yield f"optimizer's parameter {number}", parameter

    def scan(self) -> None:
        with self._state.lock, plainly():
            self._forget([key for key, entry in self.entries.items() if entry.held.reference() is None])
            self.modules, self.norms = {}, {}
            found = set()
            for name, x in self._named():
                found.add(id(x))
                # Whole numbers never train, so they are inputs like any buffer.
                if x.is_floating_point() or x.is_complex():
                    self.add(name, x)
            self._forget(
                [key for key, entry in self.entries.items() if key not in found and not entry.name.startswith("<")]
            )
            first = next((entry.held.values() for entry in self.entries.values()), None)
            self.device = CPU if first is None else first.device

    def _forget(self, keys: list[int]) -> None:
        for key in keys:
            self.is_outdated = self.is_outdated or bool(self.entries[key].variables)
            del self.entries[key]

    def add(self, name: str, x: torch.Tensor) -> Entry:
        if id(x) not in self.entries:
            names = itertools.chain([name], (f"{name} ({number})" for number in itertools.count(2)))
            name = next(name for name in names if name not in self._taken)
            self._taken.add(name)
            self._state.name(name, x)
            if self._pinned is not None:
                self._pinned.append(x)
            self.entries[id(x)] = Entry(name, self._state.held[name], 1 << next(self._bits))
        return self.entries[id(x)]

    def find(self, x: torch.Tensor) -> Entry | None:
        entry = self.entries.get(id(x))
        if entry is not None and entry.held.reference() is x:
            return entry
        if entry is None and (not isinstance(x, torch.nn.Parameter) or id(x) in self._others):
            return None
        self.scan()
        if id(x) not in self.entries:
            self._others[id(x)] = x
        return self.entries.get(id(x))

    def pin(self, is_pinned: bool) -> None:
        """Keeps the tensors alive during a step, since a loss may drop a parameter that it has used."""
        self._pinned = [entry.held.reference() for entry in self.entries.values()] if is_pinned else None

    def knows(self, x: torch.Tensor) -> bool:
        """Whether it is the model's, or another parameter that a loss has used."""
        return id(x) in self._others or (id(x) in self.entries and self.entries[id(x)].held.reference() is x)

    def adopt(self, x: torch.Tensor) -> None:
        """A running statistic, which the engine must hold to move it."""
        self.scan()
        with self._state.lock, plainly():
            self.add("<a batch norm outside the model>", x).is_statistic = True

    def variable_of(self, entry: Entry, problems: Problems) -> Variable:
        """While a tensor is guarded, nothing about it but `requires_grad` can change."""
        held = entry.held
        if held.hidden is not None and entry.variables and self._state in held.current:
            return entry.variables[held.requires_grad]
        with torch._C.DisableTorchFunction():
            x = held.values()
            self._check(entry.name, x, problems)
            device = CPU if x.is_meta else x.device
            if not entry.variables or entry.variables[0].outline != (
                x.shape,
                x.stride(),
                None,
                None,
                x.dtype,
                torch.strided,
                device,
            ):
                self.is_outdated = self.is_outdated or bool(entry.variables)
                with plainly():
                    meta = without_elements(x)
                entry.variables = tuple(
                    Variable(meta, device, flag, entry.name, sources=entry.bit) for flag in (False, True)
                )
            return entry.variables[bool(x.requires_grad)]

    def _check(self, name: str, x: torch.Tensor, problems: Problems) -> None:
        if torch.nn.parameter.is_lazy(x):
            problems.add("lazy parameters; run the model once first")
            raise problems.error()
        if x.dtype != torch.float32 and (self.runs or x.is_complex()):
            problems.add(f"weights of type {x.dtype}; call model.float(), and pass precision='bf16' to train in that")
        if x.is_meta and self.runs:
            problems.add("weights on the meta device, which only soybean.plan takes")
            raise problems.error()
        if x.device != self.device:
            self.scan()
            if x.device != self.device:
                problems.add("weights on several devices; SoyBean places them itself")
        if x.requires_grad and torch.is_grad_enabled():
            owner: Any = self._state.held[name].reference()
            for hooks in (owner._backward_hooks, owner._post_accumulate_grad_hooks):
                for hook in hooks.values() if hooks else ():
                    problems.add(f"a hook on the gradient of {name}", defined_at(hook))

    def check_memory(self, names: Iterable[str], trained: Container[str], problems: Problems) -> None:
        """Each is trained by itself, so no two may be one."""
        tensors = {name: self._state.held[name].values() for name in names}
        for first, second in overlapping(tensors):
            # Columns of one matrix lie among each other, and share nothing.
            a, b = tensors[first], tensors[second]
            is_shared = a.data_ptr() == b.data_ptr() or a.is_contiguous() or b.is_contiguous()
            if is_shared and (first in trained or second in trained):
                problems.add(f"{second}, which shares its memory with {first}; tie them as one Parameter")
