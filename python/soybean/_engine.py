"""A plan, and the devices that run captures by it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy
import torch

from soybean import _native
from soybean._optimizer import Updates
from soybean._trace.capture import Capture
from soybean._trace.value import Shape


@dataclass(frozen=True)
class Options:
    devices: str | None
    threads: int
    strategy: str
    topology: str | None
    memory_limit: str | None
    precision: str | None
    microbatches: int
    clip_norm: float
    seed: int


@dataclass(frozen=True)
class Variant:
    """A capture whose programs are ready."""

    number: int
    # The parameters, statistics and optimizer's states that a step of it changes.
    changes: frozenset[str]
    # For each of the optimizer's places, whether it is among those.
    updated: Any


def _in_memory_order(x: torch.Tensor, box: _native.Box) -> torch.Tensor:
    return x[tuple(itertools.starmap(slice, box.ranges))].permute(box.order)


def _elements(tile: _native.Tile) -> torch.Tensor:
    return tile.memory.view(torch.bfloat16 if tile.is_rounded else torch.float32)


def _lies_on_workers(x: torch.Tensor, trainer: _native.Trainer) -> bool:
    return bool(x.is_cuda) and trainer.on_gpus


def _wait_for(tensors: Iterable[torch.Tensor]) -> None:
    """The engine's streams know nothing of PyTorch's."""
    for device in {x.device for x in tensors if x.is_cuda}:
        torch.cuda.synchronize(device)


class Engine:
    def __init__(
        self, planned: Capture, updates: Updates, also: Mapping[str, Shape], options: Options, *, runs: bool = True
    ) -> None:
        """Plans for one capture, and for holding the parameters that others `also` read. It takes no memory yet."""
        self.planned = planned
        self.parameters = {**planned.parameters, **also}
        # Whether it has the latest values of all that it holds.
        self.is_loaded = False
        self._places = places = updates.places
        self._states = updates.states
        self._slots = len(updates.parameters)
        self._variants: dict[Capture, Variant] = {}
        self._numbers = itertools.count(1)
        self._captures = captures = {0: planned}

        def define(builder: _native.Builder) -> None:
            captures[builder.variant()].build(builder, places, also if builder.variant() == 0 else {})

        settings = vars(options) | {"microbatches": min(options.microbatches, planned.samples)}
        self.trainer = _native.Trainer(
            define, _native.Settings(runs=runs, batch=planned.samples, moments=updates.moments, **settings)
        )

    def is_ready_for(self, capture: Capture) -> bool:
        return capture in self._variants

    def prepare(self, capture: Capture) -> Variant:
        """Raises InputError, and loses nothing, if the plan does not suit the capture."""
        if capture in self._variants:
            return self._variants[capture]
        number = 0 if capture is self.planned else next(self._numbers)
        self._captures[number] = capture
        try:
            changed = self.trainer.prepare(number, capture.trains, capture.samples)
            trained = [name for name in changed if name in self._places]
            updated = numpy.zeros(self._slots, bool)
            updated[[self._places[name] for name in trained]] = True
            if number and (updated & ~self.prepare(self.planned).updated).any():
                raise _native.InputError("this step trains parameters that the planned one does not")
        except _native.InputError:
            self._drop(number)
            raise
        states = (f"{name}.{state}" for name in trained for state in self._states)
        return self._variants.setdefault(capture, Variant(number, frozenset([*changed, *states]), updated))

    def _drop(self, number: int) -> None:
        if number:
            self.trainer.forget(number)
            del self._captures[number]

    def forget(self, capture: Capture) -> None:
        if capture in self._variants and capture is not self.planned:
            self._drop(self._variants.pop(capture).number)

    def held(self) -> set[str]:
        return self.parameters.keys() | self.prepare(self.planned).changes

    def upload(self, source: Callable[[str], torch.Tensor | None], names: set[str]) -> None:
        """A tensor that the source lacks is zero. Each tile goes straight from its device to the worker's."""
        written = []
        for tile in self.trainer.tiles():
            if tile.name not in names:
                continue
            whole = source(tile.name)
            written.append(target := _elements(tile))
            if whole is None:
                target.zero_()
                continue
            part = _in_memory_order(whole.detach().view(tile.shape), tile.box)
            if tile.part is None:
                target.view(part.shape).copy_(part)
            else:
                target.copy_(part.reshape(-1)[slice(*tile.part)])
        _wait_for(written)

    def download(self, targets: Mapping[str, torch.Tensor]) -> None:
        """Every rank gets all of each."""
        if _native.ranks() > 1:
            for name, target in sorted(targets.items()):
                whole = torch.empty(target.shape, dtype=torch.float32, device="cpu")
                self.trainer.collect(name, whole)
                target.detach().copy_(whole)
            return
        tiles = [tile for tile in self.trainer.tiles() if tile.name in targets]
        with_masters = {tile.name for tile in tiles if tile.is_master}
        distinct = {(t.name, *t.box.ranges, t.part): t for t in tiles if t.is_master or t.name not in with_masters}
        for tile in distinct.values():
            target = _in_memory_order(targets[tile.name].detach().view(tile.shape), tile.box)
            if tile.part is None:
                target.copy_(_elements(tile).view(target.shape))
            else:
                flat = target.reshape(-1)
                flat[slice(*tile.part)].copy_(_elements(tile))
                if flat.data_ptr() != target.data_ptr() or not target.is_contiguous():
                    target.copy_(flat.view(target.shape))
        _wait_for(targets.values())

    def run(
        self, capture: Capture, inputs: Mapping[str, torch.Tensor], settings: Any, step: int
    ) -> tuple[float, float | None]:
        """The loss, and the gradients' norm if they are clipped. After an error, the engine is of no more use."""
        tiles = []

        def cut_tile(name: str, box: _native.Box) -> torch.Tensor:
            tiles.append(tile := _in_memory_order(inputs[name], box).contiguous())
            _wait_for([tile])
            return tile

        on_host = {name: x.cpu() for name, x in inputs.items() if not _lies_on_workers(x, self.trainer)}
        _wait_for(inputs.values())
        number = self._variants[capture].number
        return self.trainer.run(number, capture.trains, capture.samples, step, on_host, settings, cut_tile)
