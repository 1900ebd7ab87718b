"""Keeps a tensor of the script's right while an engine has a copy of it.

From the moment that an engine has it, the script's object is *guarded*: it has another class, through which every use
passes. A use fetches any newer values, tells the engines that their copies may no longer be right, and gives the object
its own class back. So between steps it costs one call, and the tensor is then PyTorch's own.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from soybean._native import InputError
from soybean._record.deferred import Deferred, mapped, tensors_in

if TYPE_CHECKING:
    from soybean._state import State

Key = TypeVar("Key")

# These neither read nor write a tensor's elements.
OUTLINE_ATTRIBUTES = "shape dtype device layout ndim requires_grad is_leaf grad_fn is_cuda is_cpu is_meta is_sparse"
OUTLINE_ATTRIBUTES += " is_nested is_quantized is_mkldnn is_mps is_xpu itemsize nbytes"
OUTLINE_METHODS = "size dim ndimension numel nelement stride element_size is_floating_point is_complex is_contiguous"
OUTLINE_METHODS += " get_device storage_offset __len__"
OUTLINES = {
    *(getattr(torch.Tensor, name).__get__ for name in OUTLINE_ATTRIBUTES.split()),
    *(getattr(torch.Tensor, name) for name in OUTLINE_METHODS.split()),
    *(torch.numel, torch.is_floating_point, torch.is_complex),
}
GRADIENTS = {torch.Tensor.grad.__get__, torch.Tensor.grad.__set__, torch.Tensor._version.__get__}
GRADIENT_FLAGS = {torch.Tensor.requires_grad.__set__, torch.Tensor.requires_grad_}
ZEROINGS = {torch.Tensor.zero_, torch._foreach_zero_}
NEW_PARAMETER = torch.nn.Parameter.__new__.__code__


class _Thread(threading.local):
    #: The recorder of the loss that is running on this thread.
    recorder: Any = None
    #: A prepared model's run that has not ended, whether or not it is recording at the moment.
    open_run: Any = None


this_thread = _Thread()
_all: dict[int, Held] = {}
# By storage, how many of PyTorch's tensors on it are held ones or their guards.
_known_on: Counter[int] = Counter()
_exchanging = threading.RLock()
os.register_at_fork(before=_exchanging.acquire, after_in_parent=_exchanging.release, after_in_child=_exchanging.release)


@contextlib.contextmanager
def plainly() -> Iterator[None]:
    """For our own work on tensors, which may start anywhere: inside a recording, or from the garbage collector."""
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch.inference_mode(False),
        torch._C._DisableAutocast(),
        torch.no_grad(),
    ):
        yield


class Held:
    """A parameter, a statistic or an optimizer's state. All engines that hold a tensor share one of these for it."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.key = id(tensor)
        self.reference = weakref.ref(tensor, self._forget)
        #: While it is guarded: a tensor that has all that was the script's, but for the object.
        self.hidden: torch.Tensor | None = None
        self.requires_grad = False
        self.dtype = torch.float32
        #: The states whose engines have the latest values.
        self.current: set[State] = set()
        #: The state whose engine changed it last, and whether PyTorch's memory is yet to get those values.
        self.owner: State | None = None
        self.is_stale = False
        #: Whether another held tensor has any of the same memory.
        self.has_twin = False
        #: For a 16-bit tensor, the float32 values that it was last rounded from.
        self.master: torch.Tensor | None = None
        self._storage = self._counted = 0
        self.note_storage()

    @staticmethod
    def of(tensor: torch.Tensor) -> Held:
        return _all.get(id(tensor)) or _all.setdefault(id(tensor), Held(tensor))

    def _forget(self, _: object) -> None:
        _all.pop(self.key, None)
        _known_on[self._storage] -= self._counted
        self.hidden, self.master, self.is_stale, self._counted = None, None, False, 0

    def values(self) -> Any:
        """PyTorch's memory, whatever it has; None once the script has dropped the tensor."""
        return self.reference() if self.hidden is None else self.hidden

    def take(self, values: torch.Tensor) -> None:
        """Sets PyTorch's memory. It keeps the tensor that it is given if that has more bits."""
        x = self.values().detach().copy_(values)
        self.master = values.cpu() if x.itemsize < values.itemsize else None

    def unrounded(self) -> torch.Tensor:
        """PyTorch's values, with the master's further bits in each element that the script has not changed. Without
        those, a script that looked at its weights after each step would round small updates away."""
        x, master = self.values().detach(), self.master
        if master is None or master.shape != x.shape or x.itemsize != 2:
            return x
        master = master.to(x.device)
        return torch.where(master.to(x.dtype) == x, master, x)

    def note_storage(self) -> None:
        x = self.values()
        _known_on[self._storage] -= self._counted
        if not _known_on[self._storage]:
            del _known_on[self._storage]
        is_plain = x.layout == torch.strided and not torch.nn.parameter.is_lazy(x)
        self._storage = x.untyped_storage()._cdata if is_plain else 0
        self._counted = 1 + (self.hidden is not None)
        _known_on[self._storage] += self._counted

    def has_neighbours(self) -> bool:
        """Other held tensors on its storage, as in a flat buffer or a mapped file."""
        return bool(self._storage) and _known_on[self._storage] > self._counted

    def has_aliases(self) -> bool:
        """Whether anything can reach its memory without passing the guard."""
        # The storage's own Python object is one user.
        return self.has_twin or bool(torch._C._storage_Use_Count(self._storage) > _known_on[self._storage] + 1)

    def guard(self) -> bool:
        """Returns whether every use from now on will be seen."""
        x = self.reference()
        if x is None:
            return True
        if self.hidden is None:
            if x._use_count() > 1 or x._backward_hooks or x._post_accumulate_grad_hooks or (x.is_cpu and x.is_shared()):
                return False
            self.requires_grad, self.dtype = x.requires_grad, x.dtype
            other = torch.Tensor._make_subclass(_guarded(x.__class__), x, x.requires_grad)
            with _exchanging:
                self.hidden = self._exchange(x, other)
                self.note_storage()
        return not self.has_aliases()

    @staticmethod
    def _exchange(x: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
        torch._C._swap_tensor_impl(x, other)
        x.__class__, other.__class__ = type(other), type(x)
        return other

    def fetch(self) -> None:
        """Gives PyTorch's memory the latest values. Raises InputError if this rank has only a part of them."""
        if (owner := self.owner) is not None and self.is_stale:
            owner.fetch(self)
        if self.is_stale:
            raise InputError(
                "the latest values of this tensor were on several ranks, and are gone. Call step.sync() on every rank "
                "before the optimizer's state is replaced, or the step is dropped."
            )

    def use(self) -> torch.Tensor:
        """The script is about to read or write it. Returns the tensor to do that on."""
        with plainly():
            for state in {*self.current, *filter(None, [self.owner])}:
                with state.lock:
                    if state is self.owner:
                        self.fetch()
                    state.note_use(self)
            self.fetch()
            return self.unguard()

    def unguard(self) -> torch.Tensor:
        with _exchanging:
            x, hidden = self.reference(), self.hidden
            # C++ may hold the guard's own tensor, as a call that is under way does.
            if x is not None and hidden is not None and x._use_count() == 1 and hidden._use_count() == 1:
                self.hidden = None
                self._exchange(x, hidden)
                self.note_storage()
            return self.values()

    def overlaps(self, x: torch.Tensor) -> bool:
        own = self.values()
        return own is not None and torch._C._is_alias_of(own, x) and bool(overlapping({0: own, 1: x}))


def held_of(x: torch.Tensor) -> Held | None:
    return _all.get(id(x))


def overlapping(tensors: Mapping[Key, torch.Tensor]) -> list[tuple[Key, Key]]:
    """Pairs whose spans of memory meet. Each tensor that meets another is in some pair."""
    spans: list[tuple[int, int, Key]] = []
    for key, x in tensors.items():
        if x.layout == torch.strided and x.numel() and not x.is_meta:
            last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
            spans.append((x.data_ptr(), x.data_ptr() + x.itemsize * (last + 1), key))
    spans.sort(key=lambda span: span[0])
    furthest: Iterator[tuple[int, int, Key]] = itertools.accumulate(spans, lambda a, b: a if a[1] >= b[1] else b)
    return [(a[2], b[2]) for a, b in zip(furthest, spans[1:], strict=False) if b[0] < a[1]]


def note_storages() -> None:
    """Before any are guarded. One that was not may have been given other memory."""
    everyone = [held for held in list(_all.values()) if held.values() is not None]
    for held in everyone:
        if held.hidden is None:
            held.note_storage()
    neighbours = {held: held.values() for held in everyone if held.has_neighbours()}
    twins = {held for pair in overlapping(neighbours) for held in pair}
    for held in everyone:
        held.has_twin = held in twins


def is_on_held_memory(x: torch.Tensor) -> bool:
    return _known_on.get(x.untyped_storage()._cdata, 0) > 0


def _used(x: torch.Tensor) -> torch.Tensor:
    return _all[id(x)].use() if isinstance(x, Guard) else x


class Guard:
    """The first base of a guarded tensor's class. Its commonest attributes are answered without PyTorch."""

    @property
    def grad(self) -> Any:
        with torch._C.DisableTorchFunction():
            return _all[id(self)].values().grad

    @grad.setter
    def grad(self, gradient: Any) -> None:
        if type(gradient) is Deferred:
            raise InputError("a .grad cannot be set to a model's output before its backward pass")
        with torch._C.DisableTorchFunction():
            _all[id(self)].values().grad = gradient

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    @property
    def dtype(self) -> Any:
        dtype = _all[id(self)].dtype
        # A loss sees a 16-bit weight as float32.
        return dtype if dtype.itemsize > 2 else torch.Tensor.dtype.__get__(self)

    @classmethod
    @torch._disable_dynamo  # type: ignore[untyped-decorator]
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for x in tensors_in(args) if function in ZEROINGS else ():
            if isinstance(x, Guard) and (owner := _all[id(x)].owner) is not None and not owner.keeps_past:
                _all[id(x)].is_stale = False
        if not (args and isinstance(args[0], Guard)) or not (
            function in OUTLINES or function in GRADIENTS or function in GRADIENT_FLAGS
        ):
            args, kwargs = mapped(_used, (args, kwargs))
            # A container that we do not know may still have one, which the dispatcher then meets.
            if any(isinstance(x, Guard) for x in tensors_in((args, kwargs))) or set(types) - {cls}:
                return function(*args, **kwargs)
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        held = _all[id(args[0])]
        with _exchanging, torch._C.DisableTorchFunction():
            result = function(own := held.values(), *args[1:], **kwargs)
            if function in GRADIENT_FLAGS:
                function(*args, **kwargs)
                held.requires_grad = held.values().requires_grad
        return args[0] if result is own else result

    @classmethod
    @torch._disable_dynamo  # type: ignore[untyped-decorator]
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """For C++ that takes a tensor without asking its class, as torch.tensor does."""
        if this_thread.recorder is not None and this_thread.recorder.holds_any(args):
            return this_thread.recorder.__torch_function__(op, types, args, kwargs)
        args, kwargs = mapped(_used, (args, kwargs or {}))
        return op(*args, **kwargs)

    def detach(self) -> Any:
        """Parameter(x) requires it to keep any class that is not PyTorch's own."""
        if sys._getframe(1).f_code is not NEW_PARAMETER:
            return torch.Tensor.detach(self)
        return torch.Tensor._make_subclass(type(x := _used(self)), x)

    def __deepcopy__(self, memo: Any) -> Any:
        return _used(self).__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _used(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(_used(self))


@functools.cache
def _guarded(kind: type) -> type:
    return type(kind.__name__, (Guard, kind), {"__module__": kind.__module__})


def _before_set_data(keys: Any, x: torch.Tensor, data: torch.Tensor) -> Any:
    """In `x.data = data`, PyTorch asks only the class of `x`. This op is all that sees `data`."""
    _used(data)
    op = torch.ops.aten._has_compatible_shallow_copy_type.default
    return op.redispatch(keys.remove(torch.DispatchKey.PythonTLSSnapshot), x, data)


# Only tensors with a `__torch_dispatch__` have that key.
_library = torch.library.Library("aten", "IMPL")
_library.impl("_has_compatible_shallow_copy_type", _before_set_data, "PythonTLSSnapshot", with_keyset=True)
