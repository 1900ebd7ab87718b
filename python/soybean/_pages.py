"""Tensors that lie in a mapped file, as `from_pretrained` leaves them, and so take no memory until they are read."""

from __future__ import annotations

import mmap
from typing import Any

import numpy
import torch

from soybean import _native

# The flags of a page in Linux's pagemap.
PRESENT, SWAPPED, OF_FILE = (numpy.uint64(1 << bit) for bit in (63, 62, 61))
# A smaller tensor is not worth asking about.
LEAST_BYTES = 2**16


def _pages_of(x: torch.Tensor) -> tuple[range, Any] | None:
    """Their numbers and flags; None unless the process has written to none of them."""
    if not (x.is_cpu and x.is_contiguous() and x.nbytes >= LEAST_BYTES):
        return None
    pages = range(x.data_ptr() // mmap.PAGESIZE, (x.data_ptr() + x.nbytes - 1) // mmap.PAGESIZE + 1)
    try:
        flags = numpy.fromfile("/proc/self/pagemap", numpy.uint64, len(pages), offset=8 * pages.start)
    except OSError:
        return None
    is_own = (flags & (PRESENT | SWAPPED) != 0) & (flags & OF_FILE == 0)
    return None if len(flags) < len(pages) or is_own.any() else (pages, flags)


def is_as_in_file(x: torch.Tensor) -> bool:
    return _pages_of(x) is not None and not x.is_shared()


def let_go(x: torch.Tensor) -> None:
    """Drops its pages from the process's memory, if the file has them all as they are."""
    if (found := _pages_of(x)) is not None and (found[1] & OF_FILE).any():
        # The first and the last page are its neighbours' too.
        _native.unmap_pages((found[0].start + 1) * mmap.PAGESIZE, (len(found[0]) - 2) * mmap.PAGESIZE)
