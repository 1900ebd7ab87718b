"""Keeps signal handlers out of the middle of a step."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

import torch

from soybean._live import this_thread

SIGNALS = tuple(signal.Signals)


@contextlib.contextmanager
def in_one_piece() -> Iterator[None]:
    """Holds signals back, since a handler may save the model or raise. A second Ctrl-C stops a loss that hangs."""
    is_main = threading.current_thread() is threading.main_thread()
    handlers = {number: handler for number in SIGNALS if is_main and callable(handler := signal.getsignal(number))}
    caught: dict[int, Any] = {}

    def hold(number: int, frame: Any) -> None:
        is_in_loss = this_thread.recorder is not None and torch._C._is_torch_function_mode_enabled()
        if number == signal.SIGINT and number in caught and is_in_loss:
            del caught[number]
            raise KeyboardInterrupt
        caught[number] = frame

    for number in handlers:
        signal.signal(number, hold)
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for each, frame in caught.items():
            handlers[signal.Signals(each)](each, frame)
