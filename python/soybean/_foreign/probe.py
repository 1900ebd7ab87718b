"""Runs a region on random values, to find whether it may be split by sample and what it costs."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from soybean._foreign.applied import Applied
from soybean._foreign.region import Region
from soybean._foreign.samples import Seen, changed_dims, keeps_apart
from soybean._foreign.watch import Watch, drawn_like, gradients_of, on_own_thread
from soybean._record.deferred import mapped, tensors_in
from soybean._record.tree import SampleAxis
from soybean._trace.calls import Call

# By input, where it has the samples.
Places = Mapping[Call, SampleAxis]
# Of a kept tensor, in bytes.
ALIGNMENT = 64


class Findings(NamedTuple):
    # Which of the guesses at the inputs' places holds, and the outputs' places then; None if it must run whole.
    guess: int | None
    outputs: Sequence[SampleAxis]
    # These are for all samples. Time is given as the FLOPs that a large product makes in it.
    kept_bytes: int
    scratch_bytes: int
    flops: float
    gradient_flops: float
    draws: bool


def part_of(x: torch.Tensor, place: SampleAxis, samples: int, first: int, end: int) -> torch.Tensor:
    dim = place.dim
    return x.unflatten(dim, (place.before, samples, -1)).narrow(dim + 1, first, end - first).flatten(dim, dim + 2)


class _Log(TorchDispatchMode):  # type: ignore[misc]
    """The ops below autograd."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[Seen] = []
        self.is_backward = False
        #: The most that the forward pass, or the backward one, has made.
        self.made = [0, 0]
        self._sources: dict[int, tuple[int, torch.Tensor]] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        with torch._C.DisableTorchFunction():
            sources = [self._sources[id(x)][0] for x in tensors_in((args, kwargs)) if id(x) in self._sources]
            self._sources.update({id(x): (len(self.seen), x) for x in tensors_in(result) if self.is_backward})
            seen = Seen.of(op, args, kwargs or {}, result)
            self.seen.append(seen._replace(sources=sources, is_backward=self.is_backward))
            self.made[self.is_backward] += 0 if op.is_view else sum(x.nbytes for x in tensors_in(result))
        return result


@dataclass
class _Pass:
    outputs: list[torch.Tensor]
    # Those given for the outputs, and those found for the inputs.
    given: list[torch.Tensor]
    gradients: dict[Call, Any]
    seconds: tuple[float, float]
    kept_bytes: int
    seen: list[Seen] = field(default_factory=list)
    has_read: bool = False


def _now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


@functools.cache
def _rate_of(device: torch.device) -> float:
    size, times = 4096 if device.type == "cuda" else 512, []
    x = torch.ones(size, size, device=device)
    for _ in range(4):
        start = _now(device)
        x @ x
        times.append(_now(device) - start)
    return 2 * size**3 / min(times)


def _agree(a: torch.Tensor | None, b: torch.Tensor | None) -> bool:
    if a is None or b is None or a.shape != b.shape:
        return a is b
    if not (a.is_floating_point() or a.is_complex()) or not a.numel():
        return bool(torch.equal(a, b))
    size = float(a.detach().abs().nan_to_num(0, 0, 0).max())
    rounding = max(1e-4, 4 * torch.finfo(a.dtype).eps)
    return bool(torch.allclose(a, b, rtol=0, atol=rounding * size, equal_nan=True))


class _Probe:
    def __init__(
        self, region: Region, hosts: Mapping[Call, Any], trained: Collection[Call], samples: int, device: torch.device
    ) -> None:
        self._region, self._trained, self._samples, self._device = region, trained, samples, device
        self._generator = torch.Generator().manual_seed(0)
        self._values = {x: hosts[x] if x in hosts else self._drawn(x.meta) for x in region.inputs}

    def _drawn(self, like: torch.Tensor) -> torch.Tensor:
        return drawn_like(like, self._device, self._generator)

    def _pass(self, values: Mapping[Call, Any], given: Any = None, log: _Log | None = None) -> _Pass:
        region, seen, kept = self._region, [], {}
        leaves = {x: values[x].detach().requires_grad_() for x in region.inputs if x in self._trained}
        own = {x.untyped_storage().data_ptr() for x in tensors_in(list(values.values()))}

        def note_kept(x: torch.Tensor) -> torch.Tensor:
            with torch._C.DisableTorchFunction():
                if x.layout == torch.strided and x.untyped_storage().data_ptr() not in own:
                    kept[x.data_ptr(), x.shape, x.stride()] = x.nbytes + ALIGNMENT
                return x.data

        def note_call(call: Call, inputs: Sequence[Any], result: Any) -> None:
            operands = iter(inputs)
            args, kwargs = mapped(lambda _: next(operands), (call.args, call.kwargs), Call)
            seen.append(Seen.of(call.op, args, kwargs, result))

        watch = Watch()
        logging: Any = log or contextlib.nullcontext()
        watching: Any = watch if region.has_functions else contextlib.nullcontext()
        start = _now(self._device)
        with torch.autograd.graph.saved_tensors_hooks(note_kept, lambda x: x), logging, watching:
            outputs = region.run({**values, **leaves}, self._device, note_call)
        forward = _now(self._device) - start
        given = given(outputs) if given else [self._drawn(y) for y in outputs]
        terms = [(y, dy.clone()) for y, dy in zip(outputs, given, strict=True) if y.requires_grad]
        if log:
            log.is_backward = True
        start = _now(self._device)
        with logging, watching:
            found = gradients_of([y for y, _ in terms], [dy for _, dy in terms], list(leaves.values()))
        seconds = forward, _now(self._device) - start
        seen = log.seen if log and region.has_functions else seen
        gradients = dict(zip(leaves, found, strict=True))
        return _Pass(outputs, given, gradients, seconds, sum(kept.values()), seen, watch.has_read)

    def _part(self, places: Places, first: int, end: int) -> dict[Call, Any]:
        return self._values | {x: part_of(self._values[x], at, self._samples, first, end) for x, at in places.items()}

    def _output_places(self, whole: _Pass, places: Places) -> list[SampleAxis] | None:
        """If the arguments and the values both show that the samples do not meet."""
        samples = self._samples
        edges = list(itertools.pairwise(sorted({0, 1, samples // 2, samples})))
        last = self._pass(self._part(places, *edges[-1]), log=_Log() if self._region.has_functions else None)
        if whole.has_read or not keeps_apart(whole.seen, last.seen):
            return None
        found = []
        for y, part in zip(whole.outputs, last.outputs, strict=True):
            dims = changed_dims(y.shape, part.shape)
            befores = sorted({1, *(place.before for place in places.values())}, reverse=True)
            guesses = [SampleAxis(dim, before) for dim in dims for before in befores]
            fitting = [at for at in guesses if len(dims) == 1 and y.shape[at.dim] % (at.before * samples) == 0]
            found += [at for at in fitting if _agree(part_of(y, at, samples, *edges[-1]), part)][:1]
        return found if len(found) == len(whole.outputs) and self._parts_agree(whole, places, found, edges) else None

    def _parts_agree(
        self, whole: _Pass, places: Places, outputs: Sequence[SampleAxis], edges: Sequence[tuple[int, int]]
    ) -> bool:
        sums: dict[Call, Any] = {}
        for first, end in edges:
            cut = functools.partial(part_of, samples=self._samples, first=first, end=end)
            given = list(map(cut, whole.given, outputs))
            part = self._pass(self._part(places, first, end), lambda _, given=given: given)
            pairs = list(zip(map(cut, whole.outputs, outputs), part.outputs, strict=True))
            for x, gradient in part.gradients.items():
                if x in places and whole.gradients[x] is not None:
                    pairs.append((cut(whole.gradients[x], places[x]), gradient))
                else:
                    sums[x] = gradient if sums.get(x) is None else sums[x] + gradient
            if not all(itertools.starmap(_agree, pairs)):
                return False
        return all(_agree(whole.gradients[x], total) for x, total in sums.items())

    def findings(self, guesses: Sequence[Places]) -> Findings:
        log = _Log()
        try:
            logged = self._pass(self._values, log=log)
            timed = self._pass(self._values)
        except Exception:
            # It refuses these values, as a factorisation may. The step's own will show whether anything is wrong.
            size = sum(x.nbytes for call in self._region.calls for x in tensors_in(call.meta))
            draws = any(isinstance(call.op, Applied) or call.is_seeded for call in self._region.calls)
            return Findings(None, (), 2 * size, 2 * size, 25.0 * size, 50.0 * size, draws)
        draws = not all(map(_agree, logged.outputs, timed.outputs)) or any(
            torch.Tag.nondeterministic_seeded in seen.op.tags for seen in log.seen if self._region.has_functions
        )
        draws = draws or any(call.is_seeded for call in self._region.calls)
        # To a power of the root of 2, so that most runs get the same plan.
        flops = [2 ** (round(2 * math.log2(max(each * _rate_of(self._device), 1))) / 2) for each in timed.seconds]
        costs = timed.kept_bytes, max(log.made), flops[0], flops[1], draws
        for number, places in enumerate(() if draws else guesses):
            with contextlib.suppress(Exception):
                if (outputs := self._output_places(logged, places)) is not None:
                    return Findings(number, outputs, *costs)
        return Findings(None, (), *costs)


def probe(
    region: Region,
    hosts: Mapping[Call, Any],
    trained: Collection[Call],
    guesses: Sequence[Places],
    samples: int,
    device: torch.device,
) -> Findings:
    """`hosts` has the values of the real inputs, and a gradient is wanted for the `trained` ones."""
    return on_own_thread(lambda: _Probe(region, hosts, trained, samples, device).findings(guesses), device)
