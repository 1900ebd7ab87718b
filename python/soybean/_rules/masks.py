"""Finds padding, packed documents and a sliding window in the mask that attention is given."""

from __future__ import annotations

from typing import NamedTuple

import torch

from soybean._trace.host import without_repeats


class MaskForm(NamedTuple):
    """What a mask does. Steps whose masks have the same form share a program."""

    is_causal: bool
    hides_keys: bool = False
    has_segments: bool = False
    # A query sees only keys that are fewer than this many positions away; 0 for any.
    window: int = 0

    @property
    def varies(self) -> bool:
        return self.hides_keys or self.has_segments


def _flags(mask: torch.Tensor) -> torch.Tensor:
    """[samples, heads, queries, keys], with a length of 1 along any that it only repeats."""
    mask = without_repeats(mask, by_value=False)
    return (mask if mask.dtype == torch.bool else mask == 0).view(*[1] * (4 - mask.ndim), *mask.shape)


def _any(flags: torch.Tensor, *dims: int) -> torch.Tensor:
    """On a CPU, this is some twenty times as fast as `any`."""
    return flags.view(torch.uint8).amax(dims).view(torch.bool)


def seen_keys(mask: torch.Tensor) -> torch.Tensor:
    """[samples, keys]: whether any query sees the key."""
    return _any(_flags(mask)[:, 0], -2)


def _first_true(flags: torch.Tensor) -> torch.Tensor:
    """Along the last dimension; its length where there is none."""
    found, place = flags.view(torch.uint8).max(-1)
    return place.masked_fill(found == 0, flags.shape[-1])


def segments_of(mask: torch.Tensor) -> torch.Tensor:
    """[samples, positions]: a number for each position, which rises wherever no query sees across to the other side."""
    seen = _flags(mask)[:, 0]
    length = seen.shape[-1]
    # The earliest position that each is linked with, as a query or as a key.
    linked = torch.minimum(_first_true(seen), _first_true(seen.mT))
    earliest_from_here_on = linked.flip(-1).cummin(-1).values.flip(-1)
    return (earliest_from_here_on >= torch.arange(length, device=mask.device)).cumsum(-1)


def _reach(seen: torch.Tensor) -> int:
    """One more than the greatest distance between a query and a key that it sees."""
    queries, keys = seen.shape[-2:]
    anywhere = _any(seen, 0, 1)
    behind = torch.arange(queries, device=seen.device) - _first_true(anywhere)
    ahead = torch.arange(keys, device=seen.device) - _first_true(anywhere.mT)
    return int(max(behind[_any(anywhere, 1)].max(), ahead[_any(anywhere, 0)].max())) + 1


def form_of(mask: torch.Tensor, queries: int, keys: int, has_sinks: bool) -> MaskForm | None:
    """The simplest form that gives exactly this mask, if any does."""
    seen = _flags(mask)
    if mask.dtype != torch.bool:
        # A score that is only lowered still counts where all of its row are, unless a sink takes their weight.
        mask = without_repeats(mask, by_value=False)
        if not ((mask == 0) | (mask <= -1e30)).all() or not (has_sinks or _any(seen, -1).all()):
            return None
    if seen.ndim > 4:
        seen = seen.flatten(0, -4)
    of_keys = seen_keys(seen)[:, None, None]
    hides_keys = not of_keys.all()

    def is_exact(candidate: torch.Tensor) -> bool:
        return not _any(seen ^ candidate)

    if is_exact(of_keys):
        return MaskForm(False, hides_keys)
    triangle = torch.ones(queries, keys, dtype=torch.bool, device=mask.device).tril_()
    if is_exact(of_keys & triangle):
        return MaskForm(True, hides_keys)
    if seen.shape[-2:] != (queries, keys):
        return None

    is_causal = not _any(seen & ~triangle)
    unbounded = triangle if is_causal else torch.ones_like(triangle)
    if queries == keys:
        segments = segments_of(seen)[:, None]
        within = of_keys & (segments.unsqueeze(-1) == segments.unsqueeze(-2))
        # Without a window if that will do: the reach of packed rows is their longest document, which changes.
        if is_exact(within & unbounded):
            return MaskForm(is_causal, hides_keys, True)
    reach = _reach(seen)
    near = unbounded.triu(1 - reach).tril_(reach - 1)
    if is_exact(of_keys & near):
        return MaskForm(is_causal, hides_keys, False, reach)
    return MaskForm(is_causal, hides_keys, True, reach) if queries == keys and is_exact(within & near) else None
