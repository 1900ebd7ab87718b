"""A loss on 16-bit weights sees them, and all that it computes from them, as float32.

The script's other 16-bit tensors keep their type, so a call may now mix the two where in PyTorch it did not.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from soybean._record.deferred import mapped, tensors_in
from soybean._stored import NARROW

DTYPE = torch.Tensor.dtype.__get__


def without_narrow_types(arguments: Any) -> Any:
    return mapped(lambda dtype: torch.float32 if dtype in NARROW else dtype, arguments, torch.dtype)


def call_mixed(function: Any, args: Any, kwargs: Any, written: Sequence[torch.Tensor]) -> Any:
    """A call on real tensors. Where PyTorch refuses their types, they take that of what is written, or else float32."""
    try:
        return function(*args, **kwargs)
    except RuntimeError:
        types = {x.dtype for x in tensors_in((args, kwargs))}
        if torch.float32 not in types or types.isdisjoint(NARROW):
            raise
    wanted = written[0].dtype if written else torch.float32

    def converted(x: torch.Tensor) -> torch.Tensor:
        return x.to(wanted) if x.dtype == torch.float32 or x.dtype in NARROW else x

    args, kwargs = mapped(converted, (args, kwargs))
    return function(*args, **kwargs)
