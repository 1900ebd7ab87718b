"""Runs PyTorch's ops away from the script, and watches what they do."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch.autograd.graph import _engine_run_backward

from soybean._live import OUTLINES, Guard
from soybean._record.deferred import READS, Deferred, tensors_in
from soybean._record.effects import generators_kept, global_generators

Result = TypeVar("Result")


class OutOfReach(Exception):
    """A Function does what it could not do rightly on a worker."""


class Watch(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """For the code of an autograd.Function."""

    def __init__(self, is_held: Callable[[torch.Tensor], bool] = lambda x: False) -> None:
        super().__init__()
        #: Whether it has handed values to Python, or to a kernel that PyTorch does not know.
        self.has_read = False
        self._is_held = is_held

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.has_read = self.has_read or function in READS
        for x in () if function in OUTLINES else tensors_in((args, kwargs)):
            if isinstance(x, (Deferred, Guard)) or self._is_held(x):
                raise OutOfReach("uses a parameter or an output that is not among its arguments")
        return function(*args, **(kwargs or {}))


def on_own_thread(work: Callable[[], Result], device: torch.device) -> Result:
    """There it meets none of the script's modes. The global generators are put back afterwards."""

    def run() -> Result:
        with generators_kept(global_generators(device)), torch.autograd.set_multithreading_enabled(False):
            return work()

    if device.type == "cuda":
        torch.cuda.synchronize(device)
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(run).result()


def gradients_of(outputs: Sequence[Any], given: Sequence[torch.Tensor], inputs: Sequence[Any]) -> Sequence[Any]:
    """As torch.autograd.grad, which would take a Watch off the stack."""
    if not outputs or not inputs:
        return [None] * len(inputs)
    return tuple(_engine_run_backward(tuple(outputs), tuple(given), False, False, tuple(inputs), True, False))


def drawn_like(meta: torch.Tensor, device: torch.device, generator: torch.Generator) -> torch.Tensor:
    """Values that most ops accept: between 0 and 1, and zero for an index."""
    if not (meta.is_floating_point() or meta.is_complex() or meta.dtype == torch.bool):
        return torch.zeros(meta.shape, dtype=meta.dtype, device=device)
    kind = torch.complex64 if meta.is_complex() else torch.float32
    values = torch.rand(meta.shape, generator=generator, dtype=kind, device="cpu").mul_(0.8).add_(0.1)
    return (values > 0.5 if meta.dtype == torch.bool else values).to(device, meta.dtype)
