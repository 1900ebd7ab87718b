"""Times steps on a PyTorch device. A GPU is not made to wait between them, as it is not in a training loop."""

import time
from itertools import pairwise
from typing import Any

import torch


class Clock:
    """The first step begins when this is made, and each `tick` ends one."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._marks = [self._now()]

    def _now(self) -> Any:
        if self._device.type != "cuda":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def tick(self) -> None:
        self._marks.append(self._now())

    def seconds(self) -> list[float]:
        """The length of each step."""
        if self._device.type != "cuda":
            return [end - start for start, end in pairwise(self._marks)]
        torch.cuda.synchronize(self._device)
        return [start.elapsed_time(end) / 1e3 for start, end in pairwise(self._marks)]
