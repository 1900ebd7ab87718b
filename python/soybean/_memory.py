"""What PyTorch's side of a run takes of the host's memory, and what the script could do to save the devices'."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence

import torch

from soybean import _loading, _pages, _quantised
from soybean._catalogue import Catalogue
from soybean._live import plainly
from soybean._native import InputError, NoRoomError
from soybean._optimizer import Updates


def as_text(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.3g} MiB"


def host_bytes(catalogue: Catalogue, updates: Updates, moments: int, outside: Sequence[torch.Tensor]) -> int:
    """At most: with the optimizer's state fetched, and a batch of weights on its way. A weight on the meta device is
    taken to be in a file. Those `outside` the engine's optimizer also have a gradient, and two of state."""
    largest = 0
    with plainly():
        total = sum((3 - moments) * x.nbytes for x in outside if not x.is_cuda)
        for entry in catalogue.entries.values():
            if (x := entry.held.values()) is None or torch.nn.parameter.is_lazy(x):
                continue
            is_trained = x.requires_grad and entry.name in updates.places
            largest = max(largest, 4 * x.numel() if is_trained else x.nbytes)
            if is_trained and not x.is_cuda:
                total += (1 + moments) * (x.nbytes + 4 * x.numel() * (x.itemsize == 2))
            elif x.is_cpu and not _pages.is_as_in_file(x):
                total += x.nbytes
    return total + largest + min(_loading.BATCH_BYTES, len(catalogue.entries) * largest)


def _saved_by_quantising(catalogue: Catalogue) -> int:
    forms = _quantised.quantisable(catalogue.model)
    with plainly():
        weights = {key: entry.held.values() for key, entry in catalogue.entries.items() if key in forms}
        return sum(x.nbytes - 4 * math.prod(forms[key].words) for key, x in weights.items() if not x.requires_grad)


@contextlib.contextmanager
def advising(catalogue: Catalogue) -> Iterator[None]:
    """Adds to the planner's advice for a model that does not fit."""
    try:
        yield
    except NoRoomError as error:
        text = str(error).replace("--strategy auto", "strategy='auto'").replace("--batch", "the batch")
        if not catalogue.quantises and (saved := _saved_by_quantising(catalogue)) > 0:
            text += " quantize='nf4' would keep the frozen layers in 4 bits, "
            text += f"which saves {as_text(saved)} over all devices."
        raise InputError(text) from None
