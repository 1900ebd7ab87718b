"""A loss on 16-bit weights sees them, and all that it computes from them, as float32.

So are the model's buffers. The script's other 16-bit tensors keep their type, so a call may now mix the two where in
PyTorch it did not.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from soybean._live import plainly
from soybean._record.deferred import mapped, tensors_in
from soybean._stored import NARROW

DTYPE = torch.Tensor.dtype.__get__


def without_narrow_types(arguments: Any) -> Any:
    return mapped(lambda dtype: torch.float32 if dtype in NARROW else dtype, arguments, torch.dtype)


@contextlib.contextmanager
def buffers_widened(places: Sequence[tuple[dict[str, Any], str]]) -> Iterator[None]:
    """Puts a float32 copy in place of each of a model's 16-bit buffers, which then gets any new values."""
    with plainly():
        narrow = [(own, key, x) for own, key in places if (x := own.get(key)) is not None and x.dtype in NARROW]
        copies = {id(x): x.float() for _, _, x in narrow}
        for own, key, x in narrow:
            own[key] = copies[id(x)]
    try:
        yield
    finally:
        with plainly():
            for own, key, x in narrow:
                if (now := own.get(key)) is copies[id(x)] and now.shape == x.shape:
                    own[key] = x if x.is_meta or torch.equal(now, x) else x.copy_(now)
                elif now is not None and type(now) is torch.Tensor and now.dtype == torch.float32:
                    own[key] = now.to(x.dtype)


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
