"""Copies of a model's weights for PyTorch's own step, of which only those in use take memory."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch


class Copies:
    def __init__(self, make: Callable[[str], torch.Tensor]) -> None:
        """`make` gives a new tensor for a name, with the same values each time."""
        self._make = make
        self._kept: dict[str, torch.Tensor] = {}
        # For the memory of each copy: its name, shape and strides.
        self._made: weakref.WeakKeyDictionary[Any, tuple[str, Any, Any]] = weakref.WeakKeyDictionary()

    def __getitem__(self, name: str) -> torch.Tensor:
        if name in self._kept:
            return self._kept[name]
        copy = self._make(name)
        self._made[copy.untyped_storage()] = (name, copy.shape, copy.stride())
        return copy

    def is_kept(self, name: str) -> bool:
        return name in self._kept

    def keep(self, name: str) -> torch.Tensor:
        return self._kept.setdefault(name, self[name])

    def _outline_of(self, x: torch.Tensor) -> tuple[str, Any, Any] | None:
        return self._made.get(x.untyped_storage()) if x.layout == torch.strided else None

    def keep_if_own(self, x: torch.Tensor) -> bool:
        """Before a write. Returns whether `x` lies in a copy's memory, which then stays."""
        if (outline := self._outline_of(x)) is not None:
            self._kept.setdefault(outline[0], x.detach().as_strided(*outline[1:], 0))
        return outline is not None

    def saved_by_name(self) -> Any:
        """A context in which the backward pass makes a copy again, where it would have kept it."""

        def pack(x: torch.Tensor) -> Any:
            with torch._C.DisableTorchFunction():
                outline = self._outline_of(x)
                if outline is None or outline[0] in self._kept:
                    return x.detach()
                return outline[0], x.shape, x.stride(), x.storage_offset()

        def unpack(saved: Any) -> torch.Tensor:
            with torch._C.DisableTorchFunction():
                return saved if isinstance(saved, torch.Tensor) else self._make(saved[0]).as_strided(*saved[1:])

        return torch.autograd.graph.saved_tensors_hooks(pack, unpack)
