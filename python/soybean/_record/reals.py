"""The real tensors of a step: which come from the batch, where their samples lie, and whose views they are."""

from __future__ import annotations

import math
import re
import weakref
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from soybean._record.deferred import tensors_in
from soybean._record.tree import SampleAxis

DRAWS = re.compile(
    r"rand(n|int|perm)?(_like)?|(bernoulli|normal|uniform|random|exponential|geometric|cauchy|log_normal)_?"
    r"|multinomial|poisson|binomial|_standard_gamma|_sample_dirichlet|gumbel_softmax|\w*dropout\w*"
)
WRITES = re.compile(r"\w*[^_]_|__setitem__|__i(add|sub|mul|matmul|div|truediv|floordiv|mod|pow|and|or|xor|[lr]shift)__")
# These keep the elements in their order.
RESHAPES = {"reshape", "reshape_as", "flatten", "ravel", "unflatten"}
# These give each element more dimensions of its own, where others that add dimensions broadcast.
LOOKUPS = {"embedding", "one_hot", "__getitem__", "index", "index_select", "stack"}
REPEATS = {"cat", "concat", "concatenate", "vstack", "repeat", "tile"}


class Traits(NamedTuple):
    name: str
    draws: bool
    writes: bool


@lru_cache(maxsize=4096)
def traits_of(function: Any) -> Traits:
    name = getattr(function, "__name__", "").partition(".")[0]
    return Traits(name, bool(DRAWS.fullmatch(name)), bool(WRITES.fullmatch(name)) and name != "requires_grad_")


def written_by(function: Any, args: Any, kwargs: Any) -> list[Any]:
    traits = traits_of(function)
    if traits.writes or kwargs.get("inplace"):
        return tensors_in(args[0] if args else next(iter(kwargs.values())))
    return tensors_in(kwargs.get("out"))


def statistics_of(function: Any, args: Any, kwargs: Any) -> list[Any]:
    """Those that a batch norm moves, though nothing in its name says so."""
    return tensors_in(args[1:3]) if function is torch.nn.functional.batch_norm and kwargs.get("training") else []


class View(NamedTuple):
    """How a view was made: by a call whose first argument is its parent, as which of the results."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    number: int


@dataclass(slots=True)
class Origin:
    varies: bool = False
    place: SampleAxis | None = None
    view: View | None = None
    # Whether its memory was taken during this step.
    is_new: bool = False
    reference: Any = None

    def copied(self) -> Origin:
        return Origin(self.varies, self.place, None, True)


UNKNOWN = Origin()


def _place_in_view(x: torch.Tensor, place: SampleAxis, y: torch.Tensor, samples: int) -> SampleAxis | None:
    """A sample is as far from the next in memory as it was."""
    step = x.stride(place.dim) * x.shape[place.dim] // (place.before * samples)
    for dim, (size, stride) in enumerate(zip(y.shape, y.stride(), strict=True)):
        if step and stride and step % stride == 0 and size * stride % (step * samples) == 0:
            return SampleAxis(dim, size * stride // (step * samples))
    return None


def place_after(name: str, old: Any, place: SampleAxis, new: Any, samples: int) -> SampleAxis | None:
    """In the result of a call that copies. A mistake here can only keep a batch from running in parts."""
    dim, before = place
    if name in RESHAPES:
        lead = math.prod(old[:dim]) * before
        for at in range(len(new)):
            if lead % math.prod(new[:at]) == 0 and math.prod(new[: at + 1]) % (lead * samples) == 0:
                return SampleAxis(at, lead // math.prod(new[:at]))
        return None
    shift = len(new) - len(old)
    if shift >= 0 and name not in LOOKUPS and new[dim + shift] % old[dim] == 0:
        repeats = new[dim + shift] // old[dim]
        if repeats == 1 or name in REPEATS or name == "repeat_interleave":
            return SampleAxis(dim + shift, before * (repeats if name in REPEATS else 1))
    if new[: dim + 1] == old[: dim + 1]:
        return place
    return SampleAxis(dim + shift, before) if dim + shift >= 0 and new[dim + shift :] == old[dim:] else None


class Origins:
    """It keeps no tensor alive, but for the parents of views that are."""

    def __init__(self, samples: int) -> None:
        self._samples = samples
        self._known: dict[int, Origin] = {}

    def __getitem__(self, x: torch.Tensor) -> Origin:
        return self._known.get(id(x), UNKNOWN)

    def note(self, x: torch.Tensor, origin: Origin) -> None:
        known, key = self._known, id(x)
        origin.reference = weakref.ref(x, lambda _: known.pop(key, None))
        known[key] = origin

    def note_argument(self, x: torch.Tensor) -> None:
        has_samples = x.ndim > 0 and x.numel() > 0 and len(x) % self._samples == 0
        self.note(x, Origin(True, SampleAxis(0, 1) if has_samples else None))

    def root_of(self, x: torch.Tensor) -> torch.Tensor:
        while (view := self[x].view) is not None:
            x = view.args[0]
        return x

    def clear(self) -> None:
        self._known.clear()

    def follow(
        self, function: Any, args: Any, kwargs: Any, operands: list[Any], result: Any, written: list[Any]
    ) -> None:
        """After a call on real tensors."""
        traits = traits_of(function)
        varies = traits.draws or any(self[x].varies for x in operands)
        for x in written if varies else ():
            for each in (x, self.root_of(x)):
                if self[each] is UNKNOWN:
                    self.note(each, Origin())
                self[each].varies = True
                self[each].place = self[each].place or self._place(traits.name, operands, each)
        first = args[0] if args and operands and args[0] is operands[0] else None
        for number, y in enumerate(tensors_in(result)):
            if any(y is x for x in operands) or y.layout != torch.strided or y.is_nested:
                continue
            if first is not None and torch._C._is_alias_of(first, y):
                parent = self[first]
                place = parent.place and _place_in_view(first, parent.place, y, self._samples)
                self.note(y, Origin(varies, place, View(function, args, kwargs, number), parent.is_new))
            else:
                self.note(y, Origin(varies, self._place(traits.name, operands, y) if varies else None, None, True))

    def _place(self, name: str, operands: list[Any], y: torch.Tensor) -> SampleAxis | None:
        for x in operands if y.numel() else ():
            place = self[x].place
            if place and place.dim < x.ndim and (found := place_after(name, x.shape, place, y.shape, self._samples)):
                return found
        return None
