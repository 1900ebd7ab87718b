"""The arguments of one step: tensors, and the tuples, lists and mappings that hold them."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy
import torch

from soybean._native import InputError

PLAIN_TYPES = (type(None), bool, int, float, str)


def _outline(value: Any, tensors: list[torch.Tensor]) -> tuple[Any, Any]:
    if isinstance(value, torch.Tensor):
        if value.layout != torch.strided or value.is_nested or value.numel() == 0:
            raise InputError("a step cannot take a sparse, nested or empty tensor")
        tensors.append(value)
        return torch.Tensor, None
    if isinstance(value, Mapping):
        # Of the kinds of dict, only those whose entries are attributes too differ to a reader.
        is_dict = isinstance(value, dict) and not any(
            isinstance(key, str) and getattr(value, key, ...) is item for key, item in value.items()
        )
        kind = dict if is_dict else type(value)
        return kind, tuple((key, _outline(item, tensors)) for key, item in value.items())
    if isinstance(value, (tuple, list)):
        return type(value), tuple(_outline(item, tensors) for item in value)
    value = value.item() if isinstance(value, numpy.generic) else value
    if isinstance(value, PLAIN_TYPES):
        return type(value), value
    raise InputError(
        f"a step takes tensors, numbers, strings, and tuples, lists and mappings of them, not {type(value).__name__}"
    )


def _filled(outline: Any, tensors: Iterator[torch.Tensor]) -> Any:
    kind, contents = outline
    if kind is torch.Tensor:
        return next(tensors)
    if issubclass(kind, Mapping):
        return kind({key: _filled(item, tensors) for key, item in contents})
    if issubclass(kind, (tuple, list)):
        return getattr(kind, "_make", kind)(_filled(item, tensors) for item in contents)
    return contents


@dataclass(frozen=True)
class Batch:
    # All but the tensors.
    outline: Hashable
    tensors: list[torch.Tensor]

    @staticmethod
    def of(arguments: Iterable[Any]) -> Batch:
        tensors: list[torch.Tensor] = []
        batch = Batch(_outline(tuple(arguments), tensors), tensors)
        if not any(x.ndim for x in tensors):
            raise InputError("a step needs at least one tensor, with the samples as its first dimension")
        return batch

    @property
    def samples(self) -> int:
        return next(int(x.shape[0]) for x in self.tensors if x.ndim)

    @property
    def form(self) -> Hashable:
        """Batches of one form share a trace."""
        return self.outline, tuple((x.shape, x.dtype) for x in self.tensors)

    def arguments(self, tensors: Iterable[torch.Tensor]) -> tuple[Any, ...]:
        """With others in place of its own."""
        return tuple(_filled(self.outline, iter(tensors)))

    def in_words(self) -> str:
        return ", ".join(f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}" for x in self.tensors)
