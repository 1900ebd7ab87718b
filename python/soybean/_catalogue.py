"""The tensors of a model and its optimizer that an engine is to hold, as a recording sees them."""

from __future__ import annotations

import contextlib
import itertools
import math
import weakref
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from soybean import _quantised
from soybean._blocks.experts import shapes_of
from soybean._blocks.standing_in import Blocks
from soybean._live import Held, overlapping, plainly
from soybean._native import InputError
from soybean._optimizer import parameters_of
from soybean._record.tree import Variable
from soybean._state import State
from soybean._stored import NARROW, Nf4
from soybean._trace.problems import Problems, defined_at

CPU = torch.device("cpu")


@dataclass(eq=False, repr=False, slots=True)
class Entry:
    name: str
    held: Held
    bit: int
    is_statistic: bool = False
    # Whether it is bitsandbytes' codes. They are a real tensor to the script; only their layer reads them as a matrix.
    is_packed: bool = False
    # As it is read without and with requires_grad.
    variables: tuple[Variable, ...] = ()


class Catalogue:
    """It looks through the model again only when a step meets a parameter that it does not know."""

    def __init__(
        self, model: torch.nn.Module, optimizer: torch.optim.Optimizer, state: State, runs: bool, quantises: bool
    ) -> None:
        self.model = model
        self.runs = runs
        #: By the tensor's id.
        self.entries: dict[int, Entry] = {}
        #: The layers' names, by the module's id.
        self.modules: dict[int, str] = {}
        #: For a batch norm's running mean, its module.
        self.norms: dict[str, torch.nn.Module] = {}
        #: bitsandbytes' 4-bit layers, with their weights.
        self.packed: dict[Any, torch.Tensor] = {}
        #: The places of the 16-bit buffers that the engine does not hold.
        self.narrow_buffers: list[tuple[dict[str, Any], str]] = []
        #: Whether any tensor has had 16 bits, so that a loss sees that type as float32.
        self.widens = False
        #: Whether it takes in any other parameter that a gradient could reach.
        self.adopts = False
        #: Set when the engine may hold tensors that are gone, or have another shape.
        self.is_outdated = False
        self.device = CPU
        self._pinned: list[Any] | None = None
        self._optimizer = optimizer
        self._state = state
        self._others: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        self._bits = itertools.count()
        self._taken: set[str] = set()
        self.quantises = quantises
        self.scan()
        if quantises and not state.forms:
            raise InputError(
                "quantize='nf4' is for frozen linear layers, and the model has none but for its head. Freeze the "
                "base first, as peft.get_peft_model does."
            )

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
            _quantised.require_known(self.model)
            for layer, weight in self.packed.items():
                _quantised.keep_weight(layer, weight)
            self.packed = {layer: layer.weight for layer in self.model.modules() if _quantised.is_packed(layer)}
            forms = _quantised.quantisable(self.model._modules.get("", self.model)) if self.quantises else {}
            for x in parameters_of(self._optimizer) if forms else ():
                if x.requires_grad:
                    forms.pop(id(x), None)
            forms |= {id(layer.weight): _quantised.packed_form(layer.weight) for layer in self.packed}
            self.blocks = Blocks(self.model)
            self._layouts = {key: shape for each in self.blocks.experts for key, shape in shapes_of(each).items()}
            found = set()
            for name, x in self._named():
                found.add(id(x))
                # Whole numbers never train, so they are inputs like any buffer.
                if x.is_floating_point() or x.is_complex() or id(x) in forms:
                    self.add(name, x, forms.get(id(x)))
            self._forget(
                [key for key, entry in self.entries.items() if key not in found and not entry.name.startswith("<")]
            )
            self.narrow_buffers = [
                (module._buffers, key)
                for module in self.model.modules()
                for key, x in module._buffers.items()
                if self.widens and x is not None and x.dtype in NARROW and id(x) not in self.entries
            ]
            first = next((entry.held.values() for entry in self.entries.values()), None)
            self.device = CPU if first is None else first.device

    def _forget(self, keys: list[int]) -> None:
        for key in keys:
            self.is_outdated = self.is_outdated or bool(self.entries[key].variables)
            del self.entries[key]

    def add(self, name: str, x: torch.Tensor, form: Nf4 | None = None) -> Entry:
        if id(x) not in self.entries:
            names = itertools.chain([name], (f"{name} ({number})" for number in itertools.count(2)))
            name = next(name for name in names if name not in self._taken)
            self._taken.add(name)
            self._state.name(name, x)
            if self._pinned is not None:
                self._pinned.append(x)
            self.entries[id(x)] = Entry(name, self._state.held[name], 1 << next(self._bits))
            self.widens = self.widens or x.dtype in NARROW
            if form is not None:
                self._state.forms[name] = form
                self.entries[id(x)].is_packed = bool(form.packed_run)
        return self.entries[id(x)]

    def is_narrow(self) -> bool:
        """Whether most of the weights have 16 bits or fewer."""
        balance = 0
        with plainly():
            for entry in self.entries.values():
                x, form = entry.held.values(), self._state.forms.get(entry.name)
                count = math.prod(form.shape) if form else 0 if torch.nn.parameter.is_lazy(x) else x.numel()
                balance += count if form or x.dtype in NARROW else -count
        return balance > 0

    def find(self, x: torch.Tensor) -> Entry | None:
        if id(x) not in self.entries and isinstance(x, torch.nn.Parameter) and x.dtype == torch.uint8:
            return None
        entry = self.find_any(x)
        return None if entry is None or entry.is_packed else entry

    def find_any(self, x: torch.Tensor) -> Entry | None:
        """It finds a packed one too."""
        entry = self.entries.get(id(x))
        if entry is not None and entry.held.reference() is x:
            return entry
        if entry is None and not isinstance(x, torch.nn.Parameter):
            return None
        is_adopted = self.adopts and torch.is_grad_enabled() and isinstance(x, torch.nn.Parameter) and x.requires_grad
        if entry is not None or id(x) not in self._others:
            self.scan()
        if id(x) not in self.entries and is_adopted:
            with self._state.lock, plainly():
                self.add("<a parameter outside the model>", x)
        if id(x) not in self.entries:
            self._others[id(x)] = x
        return self.entries.get(id(x))

    @contextlib.contextmanager
    def as_recorded(self, matrix_of: Callable[[torch.Tensor], torch.Tensor | None]) -> Iterator[None]:
        """Puts what the engine has in place of the model's quantised layers and blocks."""
        with _quantised.as_plain_layers(self.packed, matrix_of), self.blocks.standing_in():
            yield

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
            self._check(entry, x, problems)
            device = CPU if x.is_meta else x.device
            stored = self._stored_form(entry, x)
            if isinstance(stored, Nf4):
                outline = (torch.Size(stored.shape), torch.empty(stored.shape, device="meta").stride(), torch.float32)
            else:
                outline = (x.shape, x.stride(), torch.float32 if x.dtype in NARROW else x.dtype)
            old = entry.variables[0] if entry.variables else None
            if old is None or (*old.outline[:2], old.outline[4], old.device, old.stored) != (*outline, device, stored):
                self.is_outdated = self.is_outdated or old is not None
                with plainly():
                    meta = torch.empty_strided(*outline[:2], dtype=outline[2], device="meta")
                laid = self._layouts.get(held.key, ())
                laid = laid if math.prod(laid) == meta.numel() else ()
                entry.variables = tuple(
                    Variable(meta, device, flag, entry.name, sources=entry.bit, stored=stored, laid_as=laid)
                    for flag in (False, True)
                )
            return entry.variables[bool(x.requires_grad)]

    def _stored_form(self, entry: Entry, x: torch.Tensor) -> Nf4 | torch.dtype | None:
        forms = self._state.forms
        self.widens = self.widens or x.dtype in NARROW
        if entry.is_packed:
            forms[entry.name] = _quantised.packed_form(entry.held.reference())
        elif entry.name in forms and forms[entry.name].shape != x.shape:
            forms[entry.name] = forms[entry.name].reshaped(x.shape)
        return forms.get(entry.name, x.dtype if x.dtype in NARROW and not entry.is_statistic else None)

    def _check(self, entry: Entry, x: torch.Tensor, problems: Problems) -> None:
        name = entry.name
        if torch.nn.parameter.is_lazy(x):
            problems.add("lazy parameters; run the model once first")
            raise problems.error()
        if x.dtype not in (torch.float32, *NARROW) and not entry.is_packed and (self.runs or x.is_complex()):
            problems.add(f"weights of type {x.dtype}; SoyBean has float32, bfloat16, float16 and NF4")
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
