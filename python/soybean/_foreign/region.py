"""The calls that PyTorch makes in one go."""

from __future__ import annotations

import heapq
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from soybean._foreign.applied import Applied
from soybean._record.deferred import tensors_in
from soybean._trace.calls import CASTS, DETACHES, Call
from soybean._trace.host import replay

# PyTorch reads these on the host, wherever the op runs.
ON_HOST = {"lengths", "batch_sizes", "input_lengths", "target_lengths"}
# It is told of each call, with the values of its inputs and its result.
Listener = Callable[[Call, Sequence[Any], Any], None]


def _is_foreign(dtype: torch.dtype) -> bool:
    return dtype is not torch.float32 and bool(dtype.is_complex or dtype.is_floating_point)


def has_foreign_type(call: Call) -> bool:
    """Whether the engine's float32 cannot stand for it."""
    if type(call.meta) is torch.Tensor:
        return _is_foreign(call.meta.dtype)
    return any(_is_foreign(x.dtype) for x in tensors_in(call.meta))


@dataclass(eq=False, repr=False)
class Region:
    """One call with its parts, or all that a tensor of a foreign type passes through."""

    calls: Sequence[Call]
    # The tensors among them that the engine is given.
    outputs: Sequence[Call]
    inputs: list[Call] = field(init=False)

    def __post_init__(self) -> None:
        own = set(self.calls)
        self.inputs = list(dict.fromkeys(x for call in self.calls for x in call.inputs if x not in own))

    @cached_property
    def lead(self) -> Call:
        """The call that it is known by."""
        return next((call for call in self.calls if call.name not in CASTS | {"getitem"}), self.calls[0])

    @cached_property
    def has_functions(self) -> bool:
        return any(isinstance(call.op, Applied) for call in self.calls)

    @cached_property
    def stay_on_host(self) -> set[Call]:
        named = (item for call in self.calls if hasattr(call.op, "_schema") for item in call.arguments().items())
        return {x for name, x in named if name in ON_HOST and isinstance(x, Call)}

    def run(self, given: Mapping[Call, Any], device: torch.device, listener: Listener | None = None) -> list[Any]:
        """Raises RefusedBatch."""
        values = dict(given)
        for call in self.calls:
            inputs = [values[x] for x in call.inputs]
            with torch.set_grad_enabled(torch.is_grad_enabled() and call.needs_gradient):
                result = replay(call, _own_copies(call, inputs), device, moves=True)
            is_cut = isinstance(result, torch.Tensor) and (not call.needs_gradient or call.name in DETACHES)
            values[call] = result.detach() if is_cut else result
            if listener is not None:
                listener(call, inputs, result)
        return [values[call] for call in self.outputs]


def _own_copies(call: Call, inputs: Sequence[Any]) -> Sequence[Any]:
    """A Function may write to what it is given, or keep it. A weight is spared the copy unless it may be kept."""
    if not isinstance(call.op, Applied):
        return inputs
    spared = [x.meta is None or (bool(x.leaf and x.leaf.name) and not call.op.stashes) for x in call.inputs]
    return [x if is_spared else x.clone() for x, is_spared in zip(inputs, spared, strict=True)]


def _closed(members: set[Call], calls: Sequence[Call], readers: Mapping[Call, Sequence[Call]]) -> set[Call]:
    """With every call on a way from one of them to another, and with all parts of those that have several."""
    below: set[Call] = set()
    for call in calls:
        if call in members or not below.isdisjoint(call.inputs):
            below.add(call)
    closed = set(members)
    for call in reversed(calls):
        if call in below and not closed.isdisjoint(readers[call]):
            closed.add(call)
    wholes = {call.inputs[0] for call in closed if call.op is operator.getitem} | closed
    return wholes | {part for call in wholes for part in readers[call] if part.op is operator.getitem}


class Regions:
    """Orders the engine's calls so that those of each region of foreign types come together."""

    def __init__(self, calls: Sequence[Call], foreign: Collection[Call], wanted: Collection[Call]) -> None:
        """The `foreign` calls have a type that cannot leave their region, unless they are `wanted` from the engine."""
        self._wanted = wanted
        self._places = {call: place for place, call in enumerate(calls)}
        self._readers: dict[Call, list[Call]] = defaultdict(list)
        for call in calls:
            for x in call.inputs:
                self._readers[x].append(call)
        groups: dict[Call, set[Call]] = {}
        for call in (call for call in calls if call in foreign):
            self._join(groups, {call, *self._readers[call]})
        pending = list({id(group): group for group in groups.values()}.values())
        while pending:
            group = groups[next(iter(pending.pop()))]
            first, last = min(map(self._places.__getitem__, group)), max(map(self._places.__getitem__, group))
            if (closed := _closed(group, calls[first : last + 1], self._readers)) != group:
                pending.append(self._join(groups, closed))
        regions = {id(group): self._of(group) for group in {id(group): group for group in groups.values()}.values()}
        self._regions = {call: regions[id(group)] for call, group in groups.items()}
        self.order: Sequence[Call | Region] = self._sorted(calls, groups) if groups else calls

    @staticmethod
    def _join(groups: dict[Call, set[Call]], calls: set[Call]) -> set[Call]:
        joined = calls.union(*{id(group): group for call in calls if (group := groups.get(call))}.values())
        groups.update(dict.fromkeys(joined, joined))
        return joined

    def _of(self, members: Collection[Call]) -> Region:
        calls = sorted(members, key=self._places.__getitem__)
        outputs = [
            call
            for call in calls
            if isinstance(call.meta, torch.Tensor)
            and call.meta.numel()
            and (call in self._wanted or any(reader not in members for reader in self._readers[call]))
        ]
        return Region(calls, outputs)

    def around(self, call: Call) -> Region:
        """For one that is in no other."""
        return self._of({call, *(part for part in self._readers[call] if part.op is operator.getitem)})

    def _sorted(self, calls: Sequence[Call], groups: dict[Call, set[Call]]) -> list[Call | Region]:
        """Each as early as its place and its inputs allow. Regions that wait for each other become one."""
        units: dict[Call, Call | Region] = {call: self._regions.get(call, call) for call in calls}
        waits = {unit: {units[x] for x in unit.inputs if x in units} for unit in units.values()}
        followers = defaultdict(list)
        for unit, earlier in waits.items():
            for other in earlier:
                followers[other].append(unit)
        places = {unit: self._places[call] for call, unit in units.items()}
        ready = [place for unit, place in places.items() if not waits[unit]]
        heapq.heapify(ready)
        order = []
        while ready:
            order.append(unit := units[calls[heapq.heappop(ready)]])
            for follower in followers[unit]:
                waits[follower].discard(unit)
                if not waits[follower]:
                    heapq.heappush(ready, places[follower])
        if len(order) == len(waits):
            return order
        stuck = {call for call, unit in units.items() if isinstance(unit, Region) and waits[unit]}
        while (closed := _closed(self._join(groups, stuck), calls, self._readers)) != stuck:
            stuck = closed
        self._regions.update(dict.fromkeys(stuck, self._of(stuck)))
        return self._sorted(calls, groups)
