"""Chooses the tokens that a step needs, and deals them into rows."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from soybean._rules.masks import MaskForm

# A row may be this long though no sample is. On a GPU, attention's work grows with the square of that.
LONG_ROW = 1024
# The labelled tokens get rows of their own, of a multiple of this share of the length.
LATE_SHARES = 4


class Sight(NamedTuple):
    """What the queries see under one mask. The tensors are [samples, positions], on the host."""

    form: MaskForm
    keys: torch.Tensor
    segments: torch.Tensor


class Rows(NamedTuple):
    """For each place of each row, its token's sample and position, and whether it has a token at all."""

    samples: torch.Tensor
    positions: torch.Tensor
    is_used: torch.Tensor


def _rounded(length: int) -> int:
    """There are eight lengths from one power of two to the next, so that batches share a few programs."""
    step = max(2 ** (length.bit_length() - 4), 16)
    return -(-length // step) * step


def spans_needed(counts: torch.Tensor, sights: Sequence[Sight]) -> dict[int, range]:
    """By sample, from the first position that a token which `counts` can see, to the last."""
    before = after = counts
    for sight in sights:
        before, after = before | sight.keys, after if sight.form.is_causal else after | sight.keys
    firsts, lasts = before.byte().argmax(1).tolist(), after.flip(1).byte().argmax(1).tolist()
    return {i: range(firsts[i], counts.shape[1] - lasts[i]) for i in counts.any(1).nonzero()[:, 0].tolist()}


def _dealt(spans: dict[int, range], count: int) -> list[list[int]]:
    """The longest first, each to the shortest row."""
    rows: list[list[int]] = [[] for _ in range(count)]
    heap = [(0, row) for row in range(count)]
    for sample in sorted(spans, key=lambda sample: -len(spans[sample])):
        length, row = heap[0]
        rows[row].append(sample)
        heapq.heapreplace(heap, (length + len(spans[sample]), row))
    return rows


def rows_for(spans: dict[int, range], parts: int, most: int) -> Rows | None:
    """As few as will do, and a multiple of `parts`. None if they would have over `most` places."""
    lengths = list(map(len, spans.values()))
    longest = max(_rounded(max(lengths)), LONG_ROW)
    for count in itertools.count(math.ceil(sum(lengths) / (longest * parts)) * parts, parts):
        rows = _dealt(spans, count)
        if (needed := max(sum(len(spans[sample]) for sample in row) for row in rows)) <= longest:
            break
    if (length := min(_rounded(needed), most // count)) < max(needed, 2):
        return None
    places = torch.zeros(3, count, length, dtype=torch.long, device="cpu")
    for number, row in enumerate(rows):
        start = 0
        for sample in row:
            own = places[:, number, start : (start := start + len(spans[sample]))]
            own[0], own[1], own[2] = sample, torch.arange(spans[sample].start, spans[sample].stop, device="cpu"), 1
    return Rows(places[0], places[1], places[2].bool())


def counted_in(rows: Rows, counts: torch.Tensor) -> tuple[Rows, torch.Tensor] | None:
    """Shorter rows of only the tokens that count, with the place of each in `rows`; None if few would be left out."""
    flags = counts[rows.samples, rows.positions] & rows.is_used
    step = -(-flags.shape[1] // LATE_SHARES)
    length = max(-(-int(flags.sum(1).max()) // step) * step, 2)
    if length >= flags.shape[1]:
        return None
    places = flags.byte().sort(dim=1, descending=True, stable=True).indices[:, :length]
    return Rows(*(x.gather(1, places) for x in (rows.samples, rows.positions, flags))), places


def segments_in(rows: Rows, sight: Sight) -> torch.Tensor:
    """The places that have no token are one of their own."""
    own = sight.segments[rows.samples, rows.positions] + rows.samples * (sight.segments.shape[1] + 1)
    own = own.masked_fill(~rows.is_used, -1)
    return (own.diff(dim=1, prepend=own[:, :1]) != 0).cumsum(1)
