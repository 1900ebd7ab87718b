"""Adds a region to the engine's graph."""

from __future__ import annotations

import itertools
import math
from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from soybean import _native, _ranks
from soybean._foreign.kernel import Kernel
from soybean._foreign.layout import Pack, Slot, packed
from soybean._foreign.probe import Findings, Places, probe
from soybean._foreign.region import Region
from soybean._foreign.samples import RECURRENT
from soybean._native import InputError, Tensor
from soybean._record.deferred import mapped
from soybean._record.shapes import frozen
from soybean._record.tree import SampleAxis
from soybean._rules.movement import joined, sliced
from soybean._trace.calls import RESHAPES, Call
from soybean._trace.host import Host
from soybean._trace.value import MOST_DIMS, Value

if TYPE_CHECKING:
    from soybean._trace.reading import Reading

# The plan knows such ops by this start of their names.
PREFIX = "PyTorch's "
MOST_OPERANDS = 7
MOST_KNOWN = 1024
WHOLE_VIEWS = RESHAPES | {"permute", "transpose", "t", "alias", "detach", "contiguous"}

_known: OrderedDict[Hashable, Findings] = OrderedDict()


def _check(region: Region) -> None:
    for call in region.calls:
        if call.problem or call.moves_statistics:
            raise InputError(call.problem or "a batch norm with running statistics, among tensors that are not float32")
        source = call.inputs[0]
        while call.name.startswith("as_strided") and getattr(source.op, "is_view", False):
            if source.name not in WHOLE_VIEWS:
                raise InputError(f"{call.name} on a part of a tensor; call .clone() on that first")
            source = source.inputs[0]


def _guesses(r: Reading, region: Region, terms: Mapping[Call, Any]) -> list[Places]:
    """Where the inputs have the samples. A real tensor, such as a state of zeros, may have them unknown to us."""
    known = {x: SampleAxis(*at) for x, term in terms.items() if isinstance(term, Value) and (at := term.batch_place())}
    if not known:
        return []
    lead, place = next(iter(known.items()))
    hosts = {x: term for x, term in terms.items() if isinstance(term, Host) and term.shape}
    known |= {x: at for x, term in hosts.items() if (at := r.place_of(term)) is not None}
    size = lead.meta.shape[place.dim]
    more: dict[Call, SampleAxis] = {}
    for x, term in hosts.items():
        from_end = place.dim + len(term.shape) - lead.meta.ndim
        dims = [1] if region.lead.name in RECURRENT else [from_end, place.dim, 0]
        dims = [dim for dim in dims if 0 <= dim < len(term.shape) and term.shape[dim] == size]
        more |= {x: SampleAxis(dims[0], place.before)} if dims and x not in known else {}
    return [known | more, known] if more else [known]


def _findings(
    r: Reading, region: Region, hosts: Mapping[Call, Host], trained: set[Call], guesses: Sequence[Places]
) -> Findings:
    """Like layers are probed once. All ranks go by the first one's."""
    capture = r.capture
    numbers = {call: number for number, call in enumerate([*region.inputs, *region.calls])}
    key = (
        tuple((call.op, call.needs_gradient) for call in region.calls),
        frozen([mapped(lambda x: (numbers[x],), (call.args, call.kwargs), Call) for call in region.calls]),
        tuple((x.meta is None or (x.meta.shape, x.meta.dtype), x in trained, x in hosts) for x in region.inputs),
        tuple(tuple((numbers[x], place) for x, place in guess.items()) for guess in guesses),
        (*map(numbers.get, region.outputs), capture.samples, capture.host.device),
    )
    if key not in capture.findings:
        if key not in _known:
            values = {x: host.value if host.is_constant else capture.host.values[host] for x, host in hosts.items()}
            _known[key] = probe(region, values, trained, guesses, capture.samples, capture.host.device)
        found = _known[key]
        if len(_known) > MOST_KNOWN:
            _known.popitem(last=False)
        capture.findings[key] = found if capture.only_plans else _ranks.leaders_object(found)
    findings: Findings = capture.findings[key]
    return findings


def _row_shape(pack: Pack) -> list[int]:
    shape = [size for size in pack[0].own_shape if size > 1]
    return shape if len(pack) == 1 and len(shape) < MOST_DIMS else [sum(slot.size for slot in pack)]


def _entered(pack: Pack, terms: Mapping[Call, Any]) -> Tensor:
    def rows(slot: Slot, shape: Sequence[int]) -> Value:
        x: Value = terms[slot.call]
        if slot.place is None:
            return x.unbatched().reshape(*shape)
        at, own = slot.place.dim + 1, slot.own_shape
        return x.reshape(*own[:at], slot.batch, *own[at:]).move(at, 0).reshape(slot.batch, *shape)

    if len(pack) > 1:
        return joined([rows(slot, [slot.size]) for slot in pack], -1).dense()
    x = terms[pack[0].call]
    # A weight is read as it lies.
    is_as_it_lies = pack[0].place is None and x.rank <= MOST_DIMS
    return x.whole() if is_as_it_lies else rows(pack[0], _row_shape(pack)).dense()


def _left(pack: Pack, y: Value) -> dict[Call, Value]:
    values = {}
    for slot, end in zip(pack, itertools.accumulate(slot.size for slot in pack), strict=True):
        x = y if len(pack) == 1 else sliced(y, 1, range(end - slot.size, end))
        if slot.place is not None:
            x = x.reshape(slot.batch, *slot.own_shape).move(0, slot.place.dim + 1)
        values[slot.call] = x.reshape(*slot.call.meta.shape)
    return values


def read_region(r: Reading, region: Region, terms: Mapping[Call, Any]) -> dict[Call, Value]:
    """`terms` has a Value or a Host for each input. Returns the outputs."""
    _check(region)
    capture, batch = r.capture, r.graph.batch
    hosts = {x: term for x, term in terms.items() if isinstance(term, Host)}
    is_reached = not capture.reached.isdisjoint(region.outputs)
    trained = {x for x in region.inputs if is_reached and x in capture.reached and x not in hosts}
    guesses = _guesses(r, region, terms)
    found = _findings(r, region, hosts, trained, guesses)
    places = {} if found.guess is None else guesses[found.guess]
    if not places and any(r.place_of(host) for host in hosts.values()):
        r.graph.keep_batch_whole()
    results: Sequence[SampleAxis | None] = found.outputs or [None] * len(region.outputs)
    inputs, outputs = packed(
        [Slot(x, places.get(x), batch) for x in region.inputs if x not in hosts],
        [Slot(y, place, batch) for y, place in zip(region.outputs, results, strict=True)],
        MOST_OPERANDS,
    )
    r.passed.update({f"{host.key} as it is": host for host in hosts.values()})
    named = {x: (f"{host.key} as it is", places.get(x)) for x, host in hosts.items()}
    kernel = Kernel(region, inputs, outputs, named, trained, found.draws, capture.host.device, capture.call_backs)
    rows = batch if places else 1
    # A kept tensor's padding does not shrink with the samples.
    kept = math.ceil(found.kept_bytes / rows / 64) * 16 + (1024 if found.kept_bytes else 0)
    costs = kept, found.scratch_bytes // rows, found.flops / rows, found.gradient_flops / rows
    tensors = _native.foreign(
        [_entered(pack, terms) for pack in inputs],
        PREFIX + region.lead.name,
        [pack[0].place is not None for pack in inputs],
        list(map(_row_shape, outputs)),
        costs,
        kernel,
    )
    r.foreign.append((region.lead, bool(places), found.flops + found.gradient_flops * bool(trained)))
    values: dict[Call, Value] = {}
    for pack, tensor in zip(outputs, tensors, strict=True):
        values |= _left(pack, Value.of(r.graph, tensor, bool(places)))
    return values
