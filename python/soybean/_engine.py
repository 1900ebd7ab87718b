"""A session of the engine's, and the captures that it has programs for."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from soybean import _native
from soybean._loading import wait_for
from soybean._native import InputError, Mode
from soybean._state import State
from soybean._trace.capture import Capture

# A step of up to so many times the planned one's activations, or trained weights, keeps its plan.
MOST_GROWTH = 1.5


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
    timeout: int
    seed: int
    # Whether the script gave the seed, which is then for the loss's own noise too.
    seeds_noise: bool = False
    quantize: str | None = None
    is_local: bool = False
    is_prepared: bool = False
    trace: str | None = None
    # By GPU, what PyTorch will yet take there.
    reserved: Mapping[int, int] = field(default_factory=dict)

    def settings(self, runs: bool) -> _native.Settings:
        names = (
            "seed",
            "devices",
            "threads",
            "precision",
            "timeout",
            "reserved",
            "strategy",
            "topology",
            "memory_limit",
            "trace",
        )
        return _native.Settings(runs=runs, **{name: getattr(self, name) for name in names})


@dataclass(frozen=True)
class Half:
    """Of a step that is split, as the builder's `split_step` takes it."""

    updated: frozenset[str] = frozenset()
    moments: int = 0
    only_updates: bool = False


FIRST_HALF = Half()


@dataclass(frozen=True)
class Variant:
    """A capture whose programs are ready."""

    kind: _native.StepKind
    # The parameters and statistics that a step of it changes.
    changes: list[str]


def _lies_on_workers(x: torch.Tensor, session: _native.Session) -> bool:
    return bool(x.is_cuda) and session.on_gpus


class Engine:
    def __init__(self, options: Options, state: State, runs: bool) -> None:
        self.options = options
        #: The capture that the plan was made for, and what is counted up whenever there is another plan.
        self.planned: Capture | None = None
        self.plans = 0
        #: Whether a step of training comes in halves. The plan is then made for both together.
        self.splits_steps = False
        self._state = state
        self._runs = runs
        #: Into how many parts the plan cuts a batch.
        self.parts = 1
        self._moments = 0
        self._has_trained = False
        self._variants: dict[tuple[Capture, Half | None], Variant] = {}
        # By variant number, for the engine to build graphs from.
        self._captures: dict[int, tuple[Capture, Half | None]] = {}
        self._numbers = itertools.count(1)

    def plan(self, capture: Capture, moments: int) -> _native.Session:
        """Raises InputError, and loses nothing, if no plan suits it. It takes no memory yet."""
        is_split = (self.splits_steps or bool(capture.foreign)) and capture.mode == Mode.TRAINING
        captures = {0: (capture, Half(frozenset(capture.places), moments) if is_split else None)}

        def define(builder: _native.Builder) -> None:
            own, half = captures[builder.variant()]
            own.build(builder)
            if half is not None:
                builder.split_step(set(half.updated), half.moments, half.only_updates)

        options, state = self.options, self._state
        clip_norm = 0 if self.splits_steps else options.clip_norm
        recipe = _native.Recipe(capture.samples, min(options.microbatches, capture.samples), clip_norm, moments)
        if state.session is None:
            # A later session would write its own first steps over the run's.
            options = replace(options, trace=None) if self._has_trained else options
            state.session = _native.Session(define, recipe, capture.mode, options.settings(self._runs))
        else:
            state.session.replan(define, recipe)
        self.planned, self._moments, self._captures = capture, moments, captures
        self._variants.clear()
        self.plans += 1
        self.parts = state.session.parts_of_batch()
        return state.session

    def close(self, keeps_plan: bool) -> None:
        """Drops the session, which has nothing that PyTorch lacks."""
        self._has_trained = self._has_trained or (self._state.session is not None and self._state.session.steps > 0)
        self._state.session = None
        self._variants.clear()
        self._captures = {}
        self.planned = self.planned if keeps_plan else None

    def session(self) -> _native.Session | None:
        if self._state.session is None and self.planned is not None:
            self.plan(self.planned, self._moments)
        return self._state.session

    def store(self) -> _native.Store | None:
        """The session's tensors. It has none until it has a program."""
        return self._state.session.store if self._state.session is not None and self._variants else None

    def _outgrows_plan(self, capture: Capture, moments: int, session: _native.Session) -> bool:
        planned = self.planned
        assert planned is not None
        if planned.mode != Mode.TRAINING or moments != self._moments:
            return True
        if planned.samples < min(self.options.microbatches, capture.samples):
            return True
        sizes = ((capture.work, planned.work), (capture.trained, planned.trained))
        return session.devices > 1 and any(new > MOST_GROWTH * old for new, old in sizes)

    def has(self, capture: Capture, half: Half) -> bool:
        return (capture, half) in self._variants

    def prepare(self, capture: Capture, moments: int, half: Half | None = None) -> Variant:
        """Raises InputError, and loses nothing, if it does not fit. A second half needs its first."""
        if (variant := self._variants.get((capture, half))) is not None:
            return variant
        session = self.session()
        may_plan = capture.mode == Mode.TRAINING and not (half and half.only_updates)
        if session is not None and not (may_plan and self._outgrows_plan(capture, moments, session)):
            try:
                return self._add(capture, half, session)
            except InputError:
                if not may_plan or capture is self.planned:
                    raise
        if capture.query.is_packed:
            raise InputError("a plan is made for a batch as it is, since the next may have no padding")
        return self._add(capture, half, self.plan(capture, moments))

    def _add(self, capture: Capture, half: Half | None, session: _native.Session) -> Variant:
        number = 0 if half is None and self._captures.get(0) == (capture, None) else next(self._numbers)
        self._captures[number] = capture, half
        kind = _native.StepKind(capture.mode, capture.samples, number)
        try:
            changes = session.prepare(kind)
        except InputError:
            self._drop(number)
            raise
        return self._variants.setdefault((capture, half), Variant(kind, changes))

    def _drop(self, number: int) -> None:
        if number and self._state.session is not None:
            self._state.session.forget(number)
            del self._captures[number]

    def forget(self, capture: Capture) -> None:
        for key in [key for key in self._variants if key[0] is capture]:
            with self._state.lock:
                self._drop(self._variants.pop(key).kind.variant)

    def feed(self, variant: Variant, inputs: Mapping[str, torch.Tensor], settings: Any) -> _native.Feed:
        """Every tile of an input that is on a GPU is cut, and moved to its worker's, before any worker starts."""
        session = self._state.session
        assert session is not None
        on_host = {name: x.cpu() for name, x in inputs.items() if not _lies_on_workers(x, session)}
        tiles = []
        for tile in session.input_tiles(variant.kind) if len(on_host) < len(inputs) else ():
            if tile.name not in on_host:
                part = inputs[tile.name][tuple(itertools.starmap(slice, tile.ranges))].permute(tile.order)
                tiles.append((tile, part.to("cpu" if tile.gpu < 0 else f"cuda:{tile.gpu}").contiguous()))
        wait_for(part for _, part in tiles)
        return _native.Feed(on_host, tiles, settings)
