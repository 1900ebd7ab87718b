"""The arguments of one step: tensors, the tuples, lists and mappings that hold them, and anything else."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

import torch

from soybean._native import InputError


def _rebuilt(value: Any, function: Callable[[torch.Tensor], torch.Tensor], copies: bool = False) -> Any:
    """With `function` applied to each tensor. Unless it `copies`, a container in which nothing changes stays the
    script's own."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, Mapping):
        changes = {key: new for key, item in value.items() if (new := _rebuilt(item, function, copies)) is not item}
        if not changes and not (copies and isinstance(value, MutableMapping)):
            return value
        changed = copy.copy(value) if isinstance(value, MutableMapping) else dict(value)
        changed.update(changes)
        return changed
    if isinstance(value, (tuple, list)):
        items = [_rebuilt(item, function, copies) for item in value]
        is_same = all(new is old for new, old in zip(items, value, strict=True))
        return (
            value if is_same and not (copies and type(value) is list) else getattr(value, "_make", type(value))(items)
        )
    return value


@dataclass(frozen=True)
class Batch:
    arguments: tuple[Any, ...]
    tensors: list[torch.Tensor]

    @staticmethod
    def of(arguments: Iterable[Any]) -> Batch:
        batch = Batch(tuple(arguments), [])

        def note(x: torch.Tensor) -> torch.Tensor:
            if x.layout == torch.strided and not x.is_nested:
                batch.tensors.append(x)
            return x

        _rebuilt(batch.arguments, note)
        if not any(x.ndim for x in batch.tensors) or batch.samples == 0:
            raise InputError("a step needs at least one tensor, with the samples as its first dimension")
        return batch

    @property
    def samples(self) -> int:
        return next(int(x.shape[0]) for x in self.tensors if x.ndim)

    def with_tensors(self, tensors: Iterable[torch.Tensor]) -> Batch:
        """With others in place of its own."""
        others = dict(zip(map(id, self.tensors), tensors, strict=True))
        return Batch.of(_rebuilt(self.arguments, lambda x: others.get(id(x), x)))

    def copied(self) -> Batch:
        """For a run that does not count, since a loss may pop its labels. The tensors are the same."""
        return Batch(_rebuilt(self.arguments, lambda x: x, copies=True), self.tensors)

    def on(self, device: torch.device) -> Batch:
        """A tensor on the meta device stands for zeros."""
        if all(x.device == device for x in self.tensors):
            return self
        return self.with_tensors(
            torch.zeros_like(x, device=device) if x.is_meta else x.to(device) for x in self.tensors
        )

    def in_words(self) -> str:
        return ", ".join(f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}" for x in self.tensors)
