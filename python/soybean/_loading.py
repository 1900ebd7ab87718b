"""Gives the engine tensors from PyTorch's memory, each worker reading only its own tiles."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator

import torch

from soybean import _native, _pages
from soybean._stored import Weight

# No more than this, and one tensor, of a mapped file or of a GPU's tensors is in a rank's memory at once.
BATCH_BYTES = 2**26


def wait_for(tensors: Iterable[torch.Tensor]) -> None:
    """The engine's streams know nothing of PyTorch's. No step may be under way."""
    for device in {x.device for x in tensors if x.is_cuda}:
        torch.cuda.current_stream(device).synchronize()


def is_dense(x: torch.Tensor) -> bool:
    return bool(x.is_contiguous() and x.dtype == torch.float32)


def _batches(names: Iterable[str], weight_of: Callable[[str], Weight]) -> Iterator[dict[str, Weight]]:
    batch: dict[str, Weight] = {}
    size = 0
    for name in names:
        batch[name] = weight_of(name)
        # It goes by elements, since a tensor may be in float32 on one rank and in 16 bits on another.
        size += batch[name].values.numel()
        if size >= BATCH_BYTES // 4:
            yield batch
            batch, size = {}, 0
    if batch:
        yield batch


def _may_be_lent(weight: Weight) -> bool:
    """A file's pages are better copied and let go, since reading them in place could wait for the disk."""
    x = weight.values
    return weight.form is None and x.is_cpu and x.is_contiguous() and not _pages.is_as_in_file(x)


def write(
    session: _native.Session,
    names: Iterable[str],
    weight_of: Callable[[str], Weight],
    zeros: Collection[str],
    loans: dict[str, torch.UntypedStorage],
) -> None:
    """All ranks call it at once. Raises InputError for a weight that cannot be quantised. CPU workers may read a frozen
    weight in place, so `loans` keeps its memory."""
    if zeros:
        session.write({}, list(zeros))
    for batch in _batches(names, weight_of):
        direct = {
            name: x
            for name, weight in batch.items()
            if weight.form is None and (x := weight.values).is_cuda and is_dense(x) and session.is_direct(name)
        }
        wait_for(direct.values())
        session.write(direct, [])
        lent = [name for name, weight in batch.items() if _may_be_lent(weight)]
        for name in batch:
            loans.pop(name, None)
        loans.update({name: batch[name].values.untyped_storage() for name in lent})
        session.write_from({name: weight.source() for name, weight in batch.items() if name not in direct}, lent)
        for weight in batch.values():
            _pages.let_go(weight.values)
