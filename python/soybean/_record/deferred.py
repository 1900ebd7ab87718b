"""A tensor that depends on a parameter, while the step that computes it has not yet run."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NoReturn

import torch

from soybean._native import InputError
from soybean._record.tree import Variable

if TYPE_CHECKING:
    from soybean._record.recorder import Recorder

# The commonest arguments that hold no tensor, and are equal only if they mean the same.
PLAIN = {int, str, type(None), type(...), torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size}
# These hand a tensor's values to Python.
READS = {
    *(getattr(torch.Tensor, name) for name in ("item", "tolist", "numpy", "data_ptr", "untyped_storage", "storage")),
    *(getattr(torch.Tensor, f"__{name}__") for name in ("repr", "format", "bool", "int", "float", "complex", "index")),
    *(getattr(torch.Tensor, f"__{name}__") for name in ("array", "dlpack", "reduce_ex", "contains")),
}


class Deferred(torch.Tensor):  # type: ignore[misc]
    """It has a shape, a type and a device, but no elements. Its commonest attributes are answered without PyTorch."""

    _variable: Variable
    _recorder: Recorder

    @property
    def shape(self) -> Any:
        return self._variable.outline[0]

    @property
    def dtype(self) -> Any:
        return self._variable.outline[4]

    @property
    def device(self) -> Any:
        return self._variable.device

    @property
    def ndim(self) -> int:
        return len(self._variable.outline[0])

    @property
    def requires_grad(self) -> Any:
        """PyTorch's own functions may ask too, where no mode listens."""
        if torch._C._is_torch_function_all_disabled():
            return self._recorder.recording.requires_grad(self._variable)
        return torch.Tensor.requires_grad.__get__(self)

    @requires_grad.setter
    def requires_grad(self, flag: bool) -> None:
        torch.Tensor.requires_grad.__set__(self, flag)

    def dim(self) -> int:
        return len(self._variable.outline[0])

    def backward(
        self, gradient: Any = None, retain_graph: Any = None, create_graph: bool = False, inputs: Any = None
    ) -> None:
        """It is no call of PyTorch's, so that a recording can stop listening."""
        self._recorder.autograd.backward(self, gradient, retain_graph, create_graph, inputs=inputs)

    # The recorder sees nearly every call first. These get the rest: another thread's, and those made in C++.

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder = _first_of(args, kwargs)._recorder
        if recorder.has_ended_for_this_thread():
            return function(*args, **(kwargs or {}))
        return recorder.__torch_function__(function, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return cls.__torch_function__(op, types, args, kwargs)


class Expired(torch.Tensor):  # type: ignore[misc]
    """A deferred tensor whose step never ran."""

    def __repr__(self) -> str:
        return "<a tensor of a step that did not run>"

    @classmethod
    def __torch_function__(cls, *given: Any, **named: Any) -> NoReturn:
        raise InputError("this tensor has no values, since the step that was to compute it did not run")

    @classmethod
    def __torch_dispatch__(cls, *given: Any, **named: Any) -> NoReturn:
        cls.__torch_function__()


def tensors_in(value: Any) -> list[Any]:
    """Those in any tuples, lists, slices and dicts."""
    found: list[Any] = []
    _find_tensors((value,), found)
    return found


def _find_tensors(items: Any, found: list[Any]) -> None:
    for item in items:
        if type(item) is Deferred:
            found.append(item)
        elif type(item) in PLAIN:
            continue
        elif isinstance(item, (tuple, list)):
            _find_tensors(item, found)
        elif isinstance(item, torch.Tensor):
            found.append(item)
        elif isinstance(item, (dict, slice)):
            _find_tensors(item.values() if isinstance(item, dict) else (item.start, item.stop, item.step), found)


def mapped(function: Any, value: Any, kind: Any = torch.Tensor) -> Any:
    """With `function` applied to each tensor in it, or to each object of another kind."""
    if type(value) is tuple:
        return tuple([x if type(x) is int else mapped(function, x, kind) for x in value])
    if isinstance(value, kind):
        return function(value)
    if type(value) in PLAIN:
        return value
    if isinstance(value, dict):
        return {key: mapped(function, item, kind) for key, item in value.items()} if value else {}
    if isinstance(value, slice):
        return slice(*mapped(function, (value.start, value.stop, value.step), kind))
    if isinstance(value, (tuple, list)):
        return getattr(value, "_make", type(value))([mapped(function, item, kind) for item in value])
    return value


def _first_of(args: Any, kwargs: Any) -> Deferred:
    return next(x for x in tensors_in((args, kwargs)) if type(x) is Deferred)


def become(x: Deferred, other: torch.Tensor | None) -> None:
    """Makes the script's object `other`, a new tensor that nothing else holds; or with none, one that says so."""
    variable = getattr(other, "_variable", None)
    kind: Any = type(other)
    if other is None or x._use_count() > 1:
        variable, kind = None, Expired
    else:
        torch._C._swap_tensor_impl(x, other)
        other.__class__ = Expired
    x.__class__ = kind
    if variable is None:
        del x._variable, x._recorder
    else:
        x._variable = variable
