"""The mode that sees every call of a loss function. It runs those on real tensors, and records the rest."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from soybean._catalogue import Catalogue
from soybean._live import GRADIENTS, OUTLINES, plainly
from soybean._native import InputError
from soybean._record import functions  # noqa: F401
from soybean._record.autograd import Autograd
from soybean._record.deferred import PLAIN, READS, Deferred, become, mapped, tensors_in
from soybean._record.dispatch import Dispatch
from soybean._record.patterns import Pattern, likeness_of
from soybean._record.reals import statistics_of, traits_of, written_by
from soybean._record.recording import Recording
from soybean._record.tree import Node, Operand, Shortcut, Variable
from soybean._record.widening import DTYPE, call_mixed
from soybean._record.writing import Writing
from soybean._stored import NARROW

Tensor = torch.Tensor
Evaluate = Callable[[Recording, Sequence[Variable]], dict[Variable, torch.Tensor]]

# These copy the values of any tensors in a list.
CONSTRUCTORS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}
# They change a tensor's shape in place, and so its variable.
RESHAPES_IN_PLACE = {
    getattr(Tensor, f"{name}_"): getattr(Tensor, name) for name in ("squeeze", "unsqueeze", "t", "transpose", "detach")
}
SPECIAL = {Tensor.data.__get__, Tensor.data.__set__, Tensor.__deepcopy__, *RESHAPES_IN_PLACE, *READS, *CONSTRUCTORS}
SPECIAL |= {*OUTLINES, *GRADIENTS, *Autograd.FUNCTIONS}
PRODUCTS = {torch.mm, torch.spmm, torch.matmul, torch._C._sparse._sparse_mm, Tensor.mm, Tensor.matmul}
# How long another thread waits for a tensor while the loss, which may be waiting for that thread, is still running.
PATIENCE_SECONDS = 10

_is_grad_enabled = torch.is_grad_enabled
# Off inside an autograd.Function, and under inference_mode.
_is_outside_functions = torch._C._is_fwd_grad_enabled
_is_autocast_enabled = torch._C._is_any_autocast_enabled


class Recorder(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """A call of Python's is turned into ATen calls by PyTorch itself, once. The tree then has a shortcut for it."""

    def __init__(self, root: Node, catalogue: Catalogue, samples: int, keeps_casts: bool, evaluate: Evaluate) -> None:
        super().__init__()
        self.recording = Recording(root, catalogue, samples, keeps_casts, self)
        self.writing = Writing(self)
        self.autograd = Autograd(self)
        self.dispatch = Dispatch(self)
        #: Set once the loss has returned, and once its tensors have their values.
        self.has_returned = threading.Event()
        self.has_ended = threading.Event()
        #: The run of a prepared model that it serves, if any. That has a backward pass, and takes autocast for BF16.
        self.owner: Any = None
        self.saw_autocast = False
        self._catalogue = catalogue
        self._evaluate = evaluate
        self._thread = threading.get_ident()
        self._patterns: dict[Hashable, Pattern | None] = {}
        self._plans_on_meta = catalogue.device.type == "meta"

    def check_the_end(self) -> None:
        """For what shows only once the loss has returned."""
        self.writing.check_lent()
        self.autograd.check_frozen()

    def close(self) -> None:
        """It lets go of the step's tensors at once, and not when its cycles are collected."""
        self.recording.close()
        self.writing.targets.clear()
        self._patterns.clear()
        self.has_ended.set()
        self.owner = None
        del self._evaluate, self._catalogue

    def has_ended_for_this_thread(self) -> bool:
        """Any other than the loss's own waits for the values."""
        if threading.get_ident() == self._thread:
            return False
        if not self.has_returned.wait(PATIENCE_SECONDS):
            raise InputError(
                "another thread uses a tensor of the model's while the loss is running, which SoyBean cannot follow"
            )
        return self.has_ended.wait()

    @staticmethod
    def is_ordinary(function: Any) -> bool:
        """Whether `call` can take it."""
        return function not in SPECIAL

    def holds_any(self, args: Any) -> bool:
        return not self.has_returned.is_set() and any(map(self.is_deferred, tensors_in(args)))

    def matrix_of(self, packed: torch.Tensor) -> torch.Tensor | None:
        """The values of a weight that bitsandbytes has quantised, on the loss's own thread."""
        entry = self._catalogue.find_any(packed) if threading.get_ident() == self._thread else None
        recording = self.recording
        return None if entry is None else recording.make(self._catalogue.variable_of(entry, recording.problems))

    def is_deferred(self, x: torch.Tensor) -> bool:
        return type(x) is Deferred or self._catalogue.find(x) is not None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        records_gradient = _is_grad_enabled()
        if _is_outside_functions():
            self.autograd.is_wanted = records_gradient
        elif (result := self.autograd.inside_function(function, args, kwargs)) is not None:
            return result
        if self.writing.targets or self._plans_on_meta:
            return self._with_stand_ins(function, args, kwargs or {})
        if function in SPECIAL:
            return self._special(function, args, kwargs or {})
        return self.call(function, args, kwargs, records_gradient)

    def _with_stand_ins(self, function: Any, args: Any, kwargs: Any) -> Any:
        def stand_in(x: torch.Tensor) -> torch.Tensor:
            # A plan needs no values of those on the meta device.
            if self._plans_on_meta and not self.is_deferred(x) and x.is_meta:
                return torch.zeros_like(x, device="cpu")
            return self.writing.stand_in(x)

        given, named = (args, kwargs) if function in GRADIENTS else mapped(stand_in, (args, kwargs))
        if self._plans_on_meta and function == Tensor.device.__get__:
            return torch.device("cpu")
        if function == Tensor.data.__set__:
            given = (args[0], given[1])
        result = self._special(function, given, named) if function in SPECIAL else self.call(function, given, named)
        if result is not None and result is named.get("out"):
            return kwargs["out"]
        return args[0] if args and result is given[0] else result

    def _outline(self, items: Any, key: list[Any], operands: list[Any], reals: list[int]) -> None:
        """Adds arguments to a key. A real tensor stands there as itself, and its place goes to `reals`."""
        for item in items:
            kind = type(item)
            if kind is Deferred:
                key.append(item._variable)
                operands.append(item)
            elif kind in PLAIN:
                key.append(item)
            elif kind is float or kind is bool:
                key.append((repr(item),))
            elif isinstance(item, Tensor):
                operands.append(item)
                if (entry := self._catalogue.find(item)) is not None:
                    key.append(self._catalogue.variable_of(entry, self.recording.problems))
                else:
                    reals.append(len(key))
                    key.append(item)
            elif isinstance(item, (tuple, list, slice)):
                key.append(kind)
                self._outline(
                    (item.start, item.stop, item.step) if isinstance(item, slice) else item, key, operands, reals
                )
                key.append(kind)
            else:
                # Nothing says that it will mean the same next time.
                key[0] = None

    def call(self, function: Any, args: Any, kwargs: Any, records_gradient: bool | None = None) -> Any:
        key = [function, _is_grad_enabled() if records_gradient is None else records_gradient, _is_autocast_enabled()]
        if key[2] and self.owner is not None:
            self.saw_autocast = self._catalogue.widens = True
        operands: list[Any] = []
        reals: list[int] = []
        self._outline(args, key, operands, reals)
        if kwargs:
            key += kwargs
            self._outline(kwargs.values(), key, operands, reals)
        if len(reals) == len(operands):
            return self.run(function, args, kwargs or {}, operands)
        recording = self.recording
        if reals and function in PRODUCTS and type(args[0]) is not Deferred and args[0].layout != torch.strided:
            return self._sparse_product(*args)
        if reals and (traits_of(function).writes or kwargs):
            # Python may go on to take a view of the tensor that is written, which then needs no input of its own.
            key[0] = None if any(not self.is_deferred(x) for x in written_by(function, args, kwargs or {})) else key[0]
        for place in reals if key[0] is not None else ():
            key[place] = recording.real(key[place])
        whole: Hashable = tuple(key) if key[0] is not None else None
        shortcut = recording.node.shortcuts.get(whole)
        if shortcut is not None and not shortcut.node.is_pruned:
            return recording.take(shortcut, operands)
        # A real tensor's variable does not show its narrow type, and autocast may refuse a call.
        if (
            whole is None
            or self.writing.targets
            or (reals and self._catalogue.widens)
            or (key[2] and self.owner is None)
        ):
            return self._record(function, args, kwargs or {}, whole, operands)
        start, (likeness, variables) = recording.node, likeness_of(key, recording)
        if (pattern := self._patterns.get(likeness)) is not None:
            start.add_shortcut(whole, shortcut := pattern.shortcut_for(variables, recording))
            return recording.take(shortcut, operands)
        result = self._record(function, args, kwargs or {}, whole, operands)
        if (shortcut := start.shortcuts.get(whole)) is not None and shortcut.node is recording.node:
            self._patterns[likeness] = Pattern.of(start, shortcut, variables)
        return result

    def _sparse_product(self, matrix: torch.Tensor, x: torch.Tensor) -> Any:
        """As a graph network multiplies by its adjacency matrix."""
        if matrix.ndim != 2 or x.ndim != 2 or matrix.requires_grad or matrix.shape[1] != len(x):
            raise self.autograd.refusal("a sparse product, but for that of a constant matrix with a dense one")
        with plainly():
            entries = matrix.to_sparse_coo().coalesce()
            rows, columns, values = (each.clone() for each in (*entries.indices(), entries.values()[:, None]))
        for each in (rows, columns, values):
            self.recording.origins.note_argument(each)
        with self:
            return x.new_zeros(len(matrix), x.shape[1]).index_add(0, rows, x.index_select(0, columns) * values)

    def run(self, function: Any, args: Any, kwargs: Any, operands: list[Any]) -> Any:
        """A call on real tensors."""
        if torch._C._are_functorch_transforms_active():
            return function(*args, **kwargs)
        written = written_by(function, args, kwargs) + statistics_of(function, args, kwargs)
        for x in written:
            self.writing.expect(x)
        result = call_mixed(function, args, kwargs, written) if self._catalogue.widens else function(*args, **kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            self.recording.origins.follow(function, args, kwargs, operands, result, written)
        return result

    def _record(self, function: Any, args: Any, kwargs: Any, key: Hashable, operands: list[Any]) -> Any:
        recording = self.recording
        # torch.nn.utils.parametrize does this to a weight, and peft calls that at every step for experts.
        if function is torch.ops.aten.set_.source_Tensor and args[0] is args[1] and not _is_grad_enabled():
            return args[0]
        if any(map(self.writing.reaches_held, written_by(function, args, kwargs))):
            return self.writing.write_held(function, args, kwargs)
        if getattr(function, "__module__", None) == "torch.distributed.distributed_c10d":
            return self._send(function, args, kwargs)
        if isinstance(out := kwargs.get("out"), Tensor):
            result = self.call(function, args, {name: x for name, x in kwargs.items() if name != "out"})
            if result.shape == out.shape:
                return self.call(Tensor.copy_, (out, result), None)
        if isinstance(function, torch._ops.HigherOrderOperator):
            recording.problems.add(f"the op {function.__name__}, which takes a function", recording.line())
            raise recording.problems.error()
        start = recording.node
        recording.numbers, recording.writes = [], []
        numbers, writes = recording.numbers, recording.writes
        with contextlib.nullcontext() if self.owner is None else torch._C._DisableAutocast():
            result, is_pure = self.dispatch.expand(function, args, kwargs)
        if self.owner is None and _is_autocast_enabled():
            recording.refuse_narrow_since(start)
        if key is None or not is_pure:
            return result

        def part(x: torch.Tensor) -> Variable | Operand:
            number = next((i for i, operand in enumerate(operands) if operand is x), None)
            return x._variable if number is None else Operand(number)

        if all(type(x) is Deferred or any(x is y for y in operands) for x in tensors_in(result)):
            start.add_shortcut(key, Shortcut(recording.node, mapped(part, result), tuple(numbers), tuple(writes)))
        return result

    def _send(self, function: Any, args: Any, kwargs: Any) -> Any:
        """For the script's own collectives, through which no gradient passes."""
        if (
            function.__name__ in ("all_reduce", "reduce", "broadcast")
            and type(x := args[0] if args else kwargs["tensor"]) is Deferred
        ):
            if x._variable.view is not None or self.recording.requires_grad(x._variable):
                raise self.autograd.refusal(f"{function.__name__} in place on an output; give it x.detach().clone()")
            [values] = self.read([x])
            with plainly():
                become(x, values.clone())
        args, kwargs = self.with_values((args, kwargs))
        return self.run(function, args, kwargs, tensors_in((args, kwargs)))

    def read(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Their values now, which may cost a forward pass."""
        recording = self.recording
        recording.problems.require_none()
        variables = [recording.variable_of(x) for x in tensors]
        if wanted := [x for x in dict.fromkeys(variables) if x not in recording.known]:
            with plainly():
                recording.known.update(self._evaluate(recording, wanted))
        return [recording.known[x] for x in variables]

    def with_values(self, value: Any, is_wanted: Callable[[torch.Tensor], bool] | None = None) -> Any:
        """With a real tensor for each deferred one, or for each of those that is wanted."""
        deferred = [x for x in tensors_in(value) if self.is_deferred(x) and (is_wanted is None or is_wanted(x))]
        values = dict(zip(map(id, deferred), self.read(deferred), strict=True))
        for x in values.values():
            self.recording.origins.note_argument(x)
        return mapped(lambda x: values.get(id(x), x), value)

    def _special(self, function: Any, args: Any, kwargs: Any) -> Any:
        if function in Autograd.FUNCTIONS:
            return self.autograd.special(function, args, kwargs)
        if function in OUTLINES or function in GRADIENTS:
            if type(args[0] if args else None) is not Deferred:
                answer = function(*args, **kwargs)
                is_widened = function == DTYPE and answer in NARROW and self._catalogue.find(args[0]) is not None
                self._catalogue.widens = self._catalogue.widens or is_widened
                return torch.float32 if is_widened else answer
            with torch._C.DisableTorchFunction():
                return function(*args, **kwargs)
        operands = tensors_in((args, kwargs))
        if function == Tensor.data.__set__:
            return self.writing.set_data(*args)
        if not any(map(self.is_deferred, operands)):
            if function in (Tensor.numpy, Tensor.__array__):
                self.recording.keep_values(args[0])
            return self.run(function, args, kwargs, operands)
        if function in (Tensor.numpy, Tensor.__array__):
            return function(self.writing.lend(args[0]), *args[1:], **kwargs)
        if function is torch.asarray and kwargs.get("requires_grad") is False and isinstance(args[0], Tensor):
            args = (self.call(Tensor.detach, args[:1], None), *args[1:])
        if function == Tensor.data.__get__:
            return self.call(Tensor.detach, args, None)
        if function is Tensor.__deepcopy__:
            return self.call(Tensor.clone, (self.call(Tensor.detach, args[:1], None),), None)
        if function in RESHAPES_IN_PLACE and type(args[0]) is Deferred:
            become(args[0], self.call(RESHAPES_IN_PLACE[function], args, kwargs))
            return args[0]
        if function in READS or (function in CONSTRUCTORS and any(isinstance(x, (tuple, list)) for x in args)):
            args, kwargs = self.with_values((args, kwargs))
            return self.run(function, args, kwargs, tensors_in((args, kwargs)))
        return self.call(function, args, kwargs)
