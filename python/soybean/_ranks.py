"""Keeps the ranks of a job in agreement. In a job of one, each call returns at once."""

import json
import zlib
from collections.abc import Mapping

import torch

from soybean import _native
from soybean._batch import Batch


def _bytes_of(x: torch.Tensor) -> torch.Tensor:
    return x.detach().cpu().contiguous().reshape(-1).view(torch.uint8)


def _digest(x: torch.Tensor) -> str:
    return f"{zlib.crc32(_bytes_of(x).numpy()):08x}"


def require_same(what: str, value: object) -> None:
    if _native.ranks() > 1:
        _native.require_same(what, _digest(value) if isinstance(value, torch.Tensor) else str(value))


def leaders(number: int) -> int:
    return int(_native.all_gather(str(number), "agreeing on a seed")[0])


def whole_batch(own: Batch, is_local: bool) -> Batch:
    """Raises InputError on every rank unless all have the same, or parts of one that can be joined."""
    if _native.ranks() == 1:
        return own
    require_same("the arguments of a step, but for their tensors", own.outline)
    if not is_local:
        try:
            require_same("the batch", f"{own.in_words()} with checksums {' '.join(map(_digest, own.tensors))}")
        except _native.InputError as error:
            raise _native.InputError(
                f"{error} If each has its own part, as under DDP, pass local_batch=True."
            ) from None
        return own
    require_same("the shapes of a sample", [(x.dtype, list(x.shape[1:]) if x.ndim else x.item()) for x in own.tensors])
    counts = [
        json.loads(text)
        for text in _native.all_gather(str([len(x) if x.ndim else 0 for x in own.tensors]), "joining a batch")
    ]
    return Batch(
        own.outline, [_joined(x, [each[i] for each in counts]) if x.ndim else x for i, x in enumerate(own.tensors)]
    )


def _joined(own: torch.Tensor, rows: list[int]) -> torch.Tensor:
    padded = torch.zeros(len(rows), max(rows), *own.shape[1:], dtype=own.dtype, device="cpu")
    padded[_native.rank(), : len(own)] = own.detach()
    _native.all_gather_bytes(_bytes_of(padded), "joining a batch")
    return torch.cat([part[:count] for part, count in zip(padded, rows, strict=True)])


def adopt_leaders(tensors: Mapping[str, torch.Tensor]) -> None:
    """Gives every rank the values that rank 0 has, as DDP does at its start. Only those that differ travel."""
    if _native.ranks() == 1:
        return
    shapes = json.dumps([(name, list(x.shape), str(x.dtype)) for name, x in tensors.items()])
    require_same("the tensors of the model and the optimizer", f"{len(tensors)} ({zlib.crc32(shapes.encode()):08x})")
    digests = _native.all_gather(" ".join(map(_digest, tensors.values())), "comparing the weights")
    for x, *each in zip(tensors.values(), *map(str.split, digests), strict=True):
        if len(set(each)) > 1:
            raw = _bytes_of(x).clone()
            _native.broadcast(raw, "sharing the weights")
            x.detach().copy_(raw.view(x.dtype).view(x.shape))
