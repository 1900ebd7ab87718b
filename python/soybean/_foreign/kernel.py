"""What a worker's thread does for a region."""

from __future__ import annotations

import contextlib
import threading
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks

from soybean._foreign.layout import Pack, Slot, parts_of
from soybean._foreign.probe import ALIGNMENT, part_of
from soybean._foreign.region import Region
from soybean._foreign.watch import Watch, gradients_of
from soybean._loading import wait_for
from soybean._native import ForeignCall
from soybean._record.deferred import tensors_in
from soybean._record.tree import SampleAxis
from soybean._trace.calls import MOST_EXACT, Call
from soybean._trace.host import RefusedBatch

# The global generators serve one worker at a time.
_drawing = threading.Lock()


class CallBacks:
    """What the kernels of one capture share with the thread that runs its steps."""

    def __init__(self) -> None:
        #: The real tensors and numbers of the step under way, which do not pass through the engine.
        self.values: Mapping[str, Any] = {}
        #: The first error. Every later kernel of the step only writes zeros.
        self.failure: BaseException | None = None
        #: By kernel, thread and first sample, the forward passes whose backward pass is yet to come.
        self.graphs: dict[tuple[int, int, int], _Graph] = {}
        self.has_set_threads = False

    @contextlib.contextmanager
    def during(self, values: Mapping[str, Any]) -> Iterator[None]:
        wait_for(tensors_in(list(values.values())))
        self.values, self.failure, self.has_set_threads = values, None, False
        threads = torch.get_num_threads()
        try:
            yield
        finally:
            self.values = {}
            self.graphs.clear()
            # A worker's count is also what any new thread starts with.
            if self.has_set_threads:
                torch.set_num_threads(threads)


class _Graph:
    """PyTorch's graph of one forward pass. What that saves lies in the engine's memory, which the plan counts."""

    def __init__(self, tiles: Sequence[torch.Tensor], kept: torch.Tensor, real: Sequence[torch.Tensor]) -> None:
        # The engine may have these elsewhere in the backward pass.
        self.memories = [*tiles, kept]
        self.outputs: list[list[Any]] = []
        self.leaves: list[Any] = []
        self._inputs = {x.data_ptr(): number for number, x in enumerate(tiles)}
        self._real = {x.untyped_storage().data_ptr() for x in real if x.layout == torch.strided}
        self._copied: dict[Any, tuple[Any, torch.Tensor]] = {}
        self._used = 0

    def pack(self, x: torch.Tensor) -> Any:
        with torch._C.DisableTorchFunction():
            x = x.data
            is_plain = x.layout == torch.strided and not (x.is_conj() or x.is_neg() or x.is_quantized)
            if not is_plain or x.device != self.memories[-1].device or not x.numel():
                return x
            start = x.untyped_storage().data_ptr()
            if start in self._inputs and x.dtype == torch.float32:
                return self._inputs[start], x.dtype, x.shape, x.stride(), x.storage_offset()
            return x if start in self._real else self._copy(x)

    def _copy(self, x: torch.Tensor) -> Any:
        key = x.data_ptr(), x.dtype, x.shape, x.stride()
        if key not in self._copied:
            if self._used + x.nbytes > self.memories[-1].nbytes // ALIGNMENT * ALIGNMENT:
                return x
            place = -1, x.dtype, x.shape, torch.empty_like(x, device="meta").stride(), self._used // x.itemsize
            self.unpack(place).copy_(x)
            self._copied[key] = place, x
            self._used += -(-x.nbytes // ALIGNMENT) * ALIGNMENT
        return self._copied[key][0]

    def unpack(self, saved: Any) -> torch.Tensor:
        if isinstance(saved, torch.Tensor):
            return saved
        number, dtype, *outline = saved
        with torch._C.DisableTorchFunction():
            flat = self.memories[number].data.view(-1)
            whole = flat if dtype == torch.float32 else flat[: len(flat) // 4 * 4].view(dtype)
            return whole.as_strided(*outline)

    def end_forward(self) -> None:
        self._copied.clear()


@dataclass(eq=False, repr=False)
class Kernel:
    region: Region
    inputs: Sequence[Pack]
    outputs: Sequence[Pack]
    # The real inputs: the name of each among a step's values, and where it has the samples, if the region is split.
    hosts: Mapping[Call, tuple[str, SampleAxis | None]]
    # The inputs that a gradient is wanted for.
    trained: Collection[Call]
    draws: bool
    # Where the script has its model.
    home: torch.device
    shared: CallBacks = field(default_factory=CallBacks)

    def __call__(self, call: ForeignCall) -> None:
        device = torch.device("cpu") if call.gpu < 0 else torch.device("cuda", call.gpu)
        stream = torch.cuda.ExternalStream(call.stream, device) if call.gpu >= 0 else None
        with contextlib.nullcontext() if stream is None else torch.cuda.stream(stream):
            try:
                if self.shared.failure is None:
                    with self._as_on(call, device):
                        return self._backward(call) if call.is_gradient else self._forward(call, device)
            except BaseException as error:
                self.shared.failure = self.shared.failure or self._named(error, call.is_gradient)
            for tile in tensors_in(call.input_gradients if call.is_gradient else call.outputs):
                tile.zero_()
        return None

    def _named(self, error: BaseException, is_gradient: bool) -> BaseException:
        if isinstance(error, RefusedBatch):
            return error
        what = f"the backward pass of {self.region.lead.name}" if is_gradient else self.region.lead.name
        named = RefusedBatch(f"{what} fails on this batch, at {self.region.lead.line}: {error}")
        named.__cause__ = error
        return named

    @contextlib.contextmanager
    def _as_on(self, call: ForeignCall, device: torch.device) -> Iterator[None]:
        if device.type == "cpu" and torch.get_num_threads() != call.threads:
            self.shared.has_set_threads = True
            torch.set_num_threads(call.threads)
        with contextlib.ExitStack() as modes:
            modes.enter_context(torch.autograd.set_multithreading_enabled(False))
            if self.draws:
                modes.enter_context(_drawing)
                modes.enter_context(torch.random.fork_rng([device] if call.gpu >= 0 else []))
                # A forward pass that runs again draws the same.
                seed = zlib.crc32(repr((call.seed, call.samples, self.region.lead.key, call.is_gradient)).encode())
                (torch.cuda.default_generators[call.gpu] if call.gpu >= 0 else torch.default_generator).manual_seed(
                    seed
                )
            if self.region.has_functions and device.type != self.home.type:
                modes.enter_context(device)
            yield

    def _watched(self) -> Any:
        return Watch() if self.region.has_functions else contextlib.nullcontext()

    def _real_inputs(self, call: ForeignCall, device: torch.device) -> dict[Call, Any]:
        values = {}
        for x, (name, place) in self.hosts.items():
            value = self.shared.values[name]
            if place is not None:
                value = part_of(value, place, self.inputs[0][0].batch, *call.samples)
            moves = isinstance(value, torch.Tensor) and value.device.type == self.home.type
            values[x] = value.to(device) if moves and x not in self.region.stay_on_host else value
        return values

    def _taken(self, slot: Slot, rows: torch.Tensor) -> torch.Tensor:
        meta = slot.call.meta
        x = slot.taken(rows if slot.call in self.trained else rows.detach()).to(meta.dtype)
        if slot.place is None and any(call.name.startswith("as_strided") for call in self.region.calls):
            return x.new_empty_strided(meta.shape, meta.stride()).copy_(x)
        return x.contiguous()

    def _forward(self, call: ForeignCall, device: torch.device) -> None:
        first, end = call.samples
        samples, tiles, values = end - first, call.inputs, self._real_inputs(call, device)
        graph = _Graph(tiles, call.kept, tensors_in(list(values.values())))
        with torch.set_grad_enabled(bool(self.trained)), saved_tensors_hooks(graph.pack, graph.unpack):
            for pack, tile in zip(self.inputs, tiles, strict=True):
                graph.leaves.append(tile.requires_grad_(any(slot.call in self.trained for slot in pack)))
                for slot, rows in zip(pack, parts_of(pack, tile, samples), strict=True):
                    values[slot.call] = self._taken(slot, rows)
            with self._watched():
                results = dict(zip(self.region.outputs, self.region.run(values, device), strict=True))
            for pack, tile in zip(self.outputs, call.outputs, strict=True):
                parts = zip(pack, parts_of(pack, tile, samples), strict=True)
                graph.outputs.append([self._give(slot, results[slot.call], rows) for slot, rows in parts])
        graph.end_forward()
        if self.trained:
            self.shared.graphs[id(self), threading.get_ident(), first] = graph

    def _give(self, slot: Slot, y: torch.Tensor, rows: torch.Tensor) -> Any:
        """Returns where the backward pass starts, if anywhere."""
        if y.numel() != rows.numel() or (slot.place is None and y.shape != slot.own_shape):
            raise ValueError(f"it gives a tensor of shape {list(y.shape)}, and has given {list(slot.call.meta.shape)}")
        laid = slot.by_sample(y, len(rows))
        rows.view(laid.shape).copy_(laid.detach())
        if not y.is_floating_point() and y.dtype != torch.bool and rows.abs().max() >= MOST_EXACT:
            raise ValueError(f"it gives a whole number of {MOST_EXACT} or more, which SoyBean cannot hold exactly")
        return (get_gradient_edge(laid), laid.shape, laid.dtype) if laid.requires_grad else None

    def _backward(self, call: ForeignCall) -> None:
        first, end = call.samples
        graph = self.shared.graphs.pop((id(self), threading.get_ident(), first), None)
        tiles, edges, given = call.input_gradients, [], []
        found: dict[int, Any] = {}
        if graph is not None:
            graph.memories = [*call.inputs, call.kept]
            for pack, tile, starts in zip(self.outputs, call.outputs, graph.outputs, strict=True):
                for rows, start in zip(() if tile is None else parts_of(pack, tile, end - first), starts, strict=False):
                    if start is not None:
                        edges.append(start[0])
                        given.append(rows.reshape(start[1]).to(start[2], copy=self.region.has_functions))
            wanted = [i for i, leaf in enumerate(graph.leaves) if leaf.requires_grad and tiles[i] is not None]
            with self._watched():
                found = dict(zip(wanted, gradients_of(edges, given, [graph.leaves[i] for i in wanted]), strict=True))
        for number, tile in enumerate(tiles):
            if tile is not None:
                tile.zero_() if found.get(number) is None else tile.copy_(found[number])
