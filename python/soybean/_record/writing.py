"""Writes that cross the border: of deferred values to a real tensor, and of anything to a parameter."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any

import torch

from soybean._catalogue import Entry
from soybean._live import is_on_held_memory, plainly
from soybean._record.deferred import Deferred, become, mapped, tensors_in
from soybean._record.effects import Writes
from soybean._record.reals import written_by
from soybean._record.tree import Node, Variable
from soybean._record.widening import call_mixed
from soybean._stored import NARROW
from soybean._trace.calls import name_of
from soybean._trace.problems import Line

if TYPE_CHECKING:
    from soybean._record.recorder import Recorder

aten = torch.ops.aten


def _storage_of(x: torch.Tensor) -> int:
    with torch._C.DisableTorchFunction():
        return int(x.untyped_storage()._cdata) if x.layout == torch.strided and not x.is_nested else 0


class Writing:
    def __init__(self, recorder: Recorder) -> None:
        #: By storage, each real tensor that has been given deferred values, and the deferred one that stands in for it.
        self.targets: dict[int, tuple[weakref.ref[torch.Tensor], Deferred]] = {}
        #: Of the tensors that were there before the step.
        self.writes = Writes()
        # For each array that NumPy has been given: its tensor, the variable that that is a copy of, and where.
        self._lent: list[tuple[torch.Tensor, torch.Tensor, Variable, Node, Line | None]] = []
        self._recorder = recorder
        self._recording = recorder.recording

    def _refuse(self, cause: str) -> Exception:
        self._recording.problems.add(cause, self._recording.line())
        return self._recording.problems.error()

    def expect(self, x: torch.Tensor) -> None:
        """Before PyTorch writes to a real tensor."""
        if not _storage_of(x):
            return
        origins = self._recording.origins
        if is_on_held_memory(x):
            for entry in [entry for entry in self._recording.catalogue.entries.values() if entry.held.overlaps(x)]:
                self._settle(entry)
                entry.held.use()
        self._recording.keep_values(x)
        if not origins[x].is_new:
            with torch.no_grad():
                self.writes.expect(origins.root_of(x))

    def lend(self, x: torch.Tensor) -> torch.Tensor:
        """A copy of a deferred tensor's values, for NumPy."""
        recording = self._recording
        [values] = self._recorder.read([x])
        self._lent.append((values.clone(), values, recording.variable_of(x).root, recording.node, recording.line()))
        return self._lent[-1][0]

    def check_lent(self) -> None:
        """In PyTorch, a write to such an array changes the tensor."""
        for copy, values, root, node, line in self._lent:
            if not torch.allclose(copy, values, 0, 0, equal_nan=True) and (
                root.name or root.requires_grad or any(x.root is root for x in self._recording.operands(since=node))
            ):
                self._recording.problems.add("a write to the array of a weight or an output; copy it first", line)
        self._lent.clear()

    def defer(self, x: torch.Tensor) -> torch.Tensor:
        """From now on a real tensor's memory has deferred values. Returns what stands in for `x`."""
        root = self._recording.origins.root_of(x)
        self.expect(root)
        values = root.detach().clone()
        self._recording.origins.note(values, self._recording.origins[root].copied())
        self.targets[_storage_of(root)] = (weakref.ref(root), self._recording.apply(aten.clone.default, (values,), {}))
        return self.stand_in(x)

    def is_target(self, x: torch.Tensor) -> bool:
        return bool(self.targets) and _storage_of(x) in self.targets

    def stand_in(self, x: torch.Tensor) -> torch.Tensor:
        """`x` itself, unless it is a real tensor whose memory has deferred values."""
        if not self.targets or type(x) is Deferred or (target := self.targets.get(_storage_of(x))) is None:
            return x
        root = target[0]()
        if root is None:
            del self.targets[_storage_of(x)]
        if root is None or x is root:
            return x if root is None else target[1]
        view = self._recording.origins[x].view
        if view is None:
            raise self._refuse(
                "a write of a model's output to a tensor that shares its memory with one from outside the loss"
            )
        again = self._recorder.__torch_function__(view.function, (), view.args, view.kwargs)
        return tensors_in(again)[view.number]

    def kept_targets(self) -> list[tuple[torch.Tensor, Variable]]:
        """Those that outlive the loss, and so must get their values."""
        return [(root, x._variable) for reference, x in self.targets.values() if (root := reference()) is not None]

    def entry_behind(self, x: torch.Tensor) -> Entry | None:
        if type(x) is not Deferred:
            return self._recording.catalogue.find(x)
        name = x._variable.root.name
        return (
            next(entry for entry in self._recording.catalogue.entries.values() if entry.name == name) if name else None
        )

    def is_on_held(self, x: torch.Tensor) -> bool:
        return bool(x._variable.root.name) if type(x) is Deferred else self._recording.catalogue.find(x) is not None

    def reaches_held(self, x: torch.Tensor) -> bool:
        """Also for a real tensor that is another on the same memory."""
        return self.is_on_held(x) or (type(x) is not Deferred and bool(_storage_of(x)) and is_on_held_memory(x))

    def alias_of(self, x: torch.Tensor) -> torch.Tensor:
        """For a view of a parameter: the same view of PyTorch's own."""
        entry = self.entry_behind(x)
        assert entry is not None

        def real(variable: Variable) -> Any:
            if variable.view is None:
                return entry.held.use().detach()
            node, number = variable.view
            return tensors_in(node.op(real(node.args[0]), *node.args[1:], **node.kwargs))[number]

        with plainly():
            return real(self._recording.variable_of(x)).detach()

    def _settle(self, entry: Entry) -> None:
        """Before a parameter is changed, every tensor that was computed from its old values gets its own."""
        recording = self._recording
        affected = [x for x in recording.alive() if (x._variable.sources | x._variable.root.sources) & entry.bit]
        stand_ins = [x for _, x in self.targets.values()]
        # A batch norm's statistics are moved only when the loss has returned.
        moves = [node for node in recording.node.since_backward() if name_of(node.op) == "batch_norm" and node.args[5]]
        is_pending = any(
            node.args[3] and (node.args[0].sources | node.args[3].sources | node.args[4].sources) & entry.bit
            for node in moves
        )
        if is_pending or any(recording.requires_grad(x._variable) or any(x is y for y in stand_ins) for x in affected):
            raise self._refuse(f"a change to {entry.name} after the loss has used it")
        views = [x for x in affected if x._variable.root.name]
        others = [x for x in affected if not x._variable.root.name]
        values = [*map(self.alias_of, views), *self._recorder.read(others)]
        for x, value in zip(views + others, values, strict=True):
            with plainly():
                become(x, value.detach())
            recording.origins.note_argument(x)
        recording.known.clear()

    def write_held(self, function: Any, args: Any, kwargs: Any) -> Any:
        """PyTorch itself changes a parameter, and the step then starts from the new values."""
        written = written_by(function, args, kwargs)
        if torch.is_grad_enabled() and any(
            type(x) is Deferred and self._recording.requires_grad(x._variable) for x in written
        ):
            raise self._refuse("a write in place to a view of a parameter that requires a gradient")
        entries = [entry for x in written if (entry := self.entry_behind(x)) is not None]
        args, kwargs = self._recorder.with_values((args, kwargs), lambda x: not self.is_on_held(x))
        for x in [x for x in written if not self.is_on_held(x)]:
            self.expect(x)
        for entry in entries:
            self._settle(entry)
        args, kwargs = mapped(lambda x: self.alias_of(x) if type(x) is Deferred else x, (args, kwargs))
        for x in tensors_in((args, kwargs)):
            if (entry := self._recording.catalogue.find(x)) is not None:
                entry.held.use()
        with plainly():
            for entry in entries:
                self.writes.expect(entry.held.values())
        targets = written_by(function, args, kwargs)
        return (
            call_mixed(function, args, kwargs, targets)
            if self._recording.catalogue.widens
            else function(*args, **kwargs)
        )

    def set_data(self, x: torch.Tensor, value: torch.Tensor) -> None:
        recorder = self._recorder
        if type(x) is Deferred and not self.is_on_held(x):
            # It keeps its place in the gradient, and no longer shares its memory.
            changed = recorder.call(torch.Tensor.clone, (x,), None, None)
            with torch.no_grad():
                recorder.call(torch.Tensor.copy_, (changed, value), None)
            if x.shape != value.shape or x.dtype != value.dtype:
                raise self._refuse("a .data of another shape or type for a model's output")
            return become(x, changed)
        entry = self.entry_behind(x)
        is_alias = recorder.is_deferred(value) and self.is_on_held(value) and self.stand_in(x) is x
        if entry is None and not is_alias and (recorder.is_deferred(value) or self.stand_in(x) is not x):
            if x.shape == value.shape and x.dtype == value.dtype and self.stand_in(x) is x:
                self.set_data(x, x.detach().clone())
            if x.shape == value.shape and x.dtype == value.dtype:
                with torch.no_grad():
                    recorder.call(torch.Tensor.copy_, (self.stand_in(x), value), None)
                return None
        if recorder.is_deferred(value):
            value = self.alias_of(value) if self.is_on_held(value) else recorder.read([value])[0].clone()
        if entry is not None:
            self._settle(entry)
            own = entry.held.use()
            # What the loss has computed from a 16-bit weight only looks like float32.
            value = value.to(own.dtype) if own.dtype in NARROW and value.dtype == torch.float32 else value
        self._recording.keep_values(x)
        with plainly():
            self.writes.expect(x)
            x.data = value
        return None
