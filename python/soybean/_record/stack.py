"""What the Python stack says about a call: its line, its module, and which of autograd's wrappers are around it."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

import torch
from torch.utils import checkpoint

from soybean._trace.problems import Line, is_users

MODULE_CALL = torch.nn.Module._call_impl.__code__
REENTRANT_CHECKPOINT = checkpoint.CheckpointFunction.forward.__code__

# Every object that a recording keeps lengthens the pauses of the garbage collector.
_line = functools.lru_cache(maxsize=4096)(Line)


def frames(outermost: FrameType | None) -> Iterator[FrameType]:
    """From the caller's outwards."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not outermost:
        yield frame
        frame = frame.f_back


def whereabouts(outermost: FrameType | None, modules: Mapping[int, str]) -> tuple[Line | None, str]:
    """The innermost line that is neither PyTorch's nor ours, and the name of the innermost of `modules` that is
    running."""
    line = module = None
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not outermost and (line is None or module is None):
        code = frame.f_code
        if code is MODULE_CALL:
            module = modules.get(id(frame.f_locals["self"])) if module is None else module
        elif line is None and is_users(code.co_filename):
            line = _line(code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return line, module or ""


def running_function(outermost: FrameType | None) -> tuple[Any, list[Any]]:
    """The class of the innermost autograd.Function whose forward pass is under way, with its variables; if it can be
    told."""
    for frame in frames(outermost):
        if frame.f_code.co_name in ("forward", "setup_context") and frame.f_code is not REENTRANT_CHECKPOINT:
            values = list(frame.f_locals.values())
            for value in values:
                if isinstance(value, torch.autograd.function.BackwardCFunction):
                    return value._forward_cls, values
    return None, []


def checkpoint_turn(outermost: FrameType | None) -> tuple[str, Any]:
    """What a reentrant checkpoint's own code is doing: "__enter__" or "__exit__" for its no_grad, with its arguments,
    or "other". It is empty for a call from any other code."""
    turn = "other"
    for frame in frames(outermost):
        code = frame.f_code
        if code is REENTRANT_CHECKPOINT:
            return turn, frame.f_locals["args"]
        if is_users(code.co_filename) or code is MODULE_CALL:
            break
        if code.co_filename == checkpoint.__file__:
            return "other", ()
        turn = code.co_name if code.co_name in ("__enter__", "__exit__") else turn
    return "", ()


def checkpoints_around(outermost: FrameType | None) -> int:
    """How many more times PyTorch's backward pass would run the present code."""
    return sum(
        frame.f_code.co_filename == checkpoint.__file__ and "use_reentrant" in frame.f_code.co_varnames
        for frame in frames(outermost)
        if "gen" in frame.f_code.co_varnames
    )


def running_module(outermost: FrameType | None) -> Any:
    return next((frame.f_locals["self"] for frame in frames(outermost) if frame.f_code is MODULE_CALL), None)
