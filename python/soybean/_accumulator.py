"""A step in two halves: gradients are collected any number of times, and an optimizer then steps by them."""

from __future__ import annotations

import contextlib
import math
import sys
import types
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy
import torch

from soybean import _native, _optimizer, _ranks
from soybean._engine import FIRST_HALF, Half, Options
from soybean._live import Held, held_of, plainly
from soybean._optimizer import SETTINGS, STATE_KEYS, Updates, parameters_of
from soybean._trace.capture import Capture
from soybean._trace.host import RefusedBatch
from soybean._trace.problems import Problems
from soybean._trainer import Outcome, Trainer

MOST_OPTIMIZERS = 4


def _references(tensors: Mapping[str, torch.Tensor], name: str) -> int:
    return sys.getrefcount(tensors[name])


UNSHARED = _references({"": torch.empty(0)}, "")


class Accumulator(Trainer):
    """Each `.grad` is a guarded tensor, whose values stay with the engine until the script uses them.

    To the rest of a Trainer, its optimizer is one that has every parameter that gets a gradient, and no state.
    """

    def __init__(
        self, model: torch.nn.Module, optimizers: Sequence[Any], options: Options, runs: bool, *, trains_all: bool
    ) -> None:
        """If it `trains_all`, every parameter that requires a gradient gets one, and otherwise only the optimizers'."""
        self.optimizers = optimizers
        self._trains_all = trains_all
        self._trained: dict[int, torch.Tensor] = {}
        self._everything: Any = types.SimpleNamespace(param_groups=[{"params": []}], state={})
        self._add_trained([p for p in model.parameters() if p.requires_grad and trains_all])
        super().__init__(model, self._everything, options, runs)
        self.state.keeps_past = False
        self.engine.splits_steps = True
        #: Of the optimizer's state, for the plan.
        self.planned_moments = max(map(_optimizer.moments_in_engine, optimizers), default=0)
        #: What dropout's masks go by.
        self.count = 0
        self.saw_autocast = self.announces = False
        self._announced = 0
        self._gradients: dict[str, torch.Tensor] = {}
        # Of the gradients that were collected last.
        self._norm: tuple[set[Held], float] = (set(), 0.0)
        # By the parameters that it trains, a capture that a second half can be made of. The latest comes last.
        self._bases: dict[frozenset[str], Capture] = {}
        self._updates: dict[int, Updates] = {}
        if runs:
            _all.append(weakref.ref(self))

    @property
    def moments(self) -> int:
        return self.planned_moments

    @property
    def steps(self) -> int:
        return self.count

    def _add_trained(self, more: Sequence[torch.Tensor]) -> None:
        """The list only grows, so that a script which freezes and thaws in turn compiles nothing again."""
        for p in (*more, *(p for optimizer in self.optimizers for p in parameters_of(optimizer))):
            self._trained.setdefault(id(p), p)
        self._everything.param_groups[0]["params"] = list(self._trained.values())

    def plan_for(self, optimizer: Any) -> None:
        """Leaves room for one that was made after the model was prepared."""
        self.optimizers, self.planned_moments = [optimizer], _optimizer.moments_in_engine(optimizer)
        self.options = self.engine.options = replace(self.options, reserved=_optimizer.bytes_to_come([optimizer]))

    def stepped_by_pytorch(self) -> list[torch.Tensor]:
        outside = filter(_optimizer.runs_in_pytorch, self.optimizers)
        return [p for optimizer in outside for p in parameters_of(optimizer) if p.requires_grad]

    def collects(self, parameter: torch.Tensor) -> bool:
        return id(parameter) in self._trained

    def follow_optimizer(self, problems: Problems) -> None:
        with plainly():
            entries = self.catalogue.entries.items() if self._trains_all else ()
            others = [
                entry.held for key, entry in entries if key not in self._trained and entry.held.values() is not None
            ]
            thawed: list[Any] = [held.reference() for held in others if held.values().requires_grad]
        self._add_trained(thawed)
        super().follow_optimizer(problems)

    def _name_gradient(self, name: str) -> Held | None:
        """That of a parameter's `.grad`, if it has one."""
        parameter, own = self.state.held[name].values(), self._gradients.get(name)
        if (gradient := parameter.grad) is None:
            return None
        # `p.grad /= 2` leaves the tensor behind the guard there.
        if own is not None and (held := held_of(own)) is not None and gradient is held.hidden:
            parameter.grad = gradient = own
        if gradient.is_sparse:
            parameter.grad = gradient = gradient.to_dense()
        self._gradients[name] = gradient
        self.state.name(f"{name}.grad", gradient)
        return self.state.held[f"{name}.grad"]

    def _renew_gradient(self, name: str) -> None:
        """The last one serves again, unless the script has looked at it or still has it."""
        held = self.state.held.get(f"{name}.grad")
        if name in self._gradients and held is not None and held.is_stale:
            x, old = self.state.held[name].values(), held.values()
            is_alike = (x.shape, x.dtype, x.device) == (old.shape, old.dtype, old.device)
            if is_alike and _references(self._gradients, name) == UNSHARED and held.owner is self.state:
                return
        gradient = torch.empty_like(self.state.held[name].values())
        self.state.name(f"{name}.grad", gradient)
        self._gradients[name] = gradient

    def _rows(self, table: Any) -> Any:
        if _ranks.are_several():
            _ranks.require_same("which parameters have gradients", _ranks.digest(table.tobytes()))
        return table.view(numpy.float32).reshape(-1, len(_native.update_fields))

    def collect(self, capture: Capture, inputs: Mapping[str, torch.Tensor], weight: float = 1) -> Outcome:
        """Adds the gradients, times `weight`, to each `.grad`. It is called `plainly`, and raises as `run` does."""
        state = self.state
        with state.turn():
            variant = self.variant_of(capture, FIRST_HALF)
            session = state.session
            assert session is not None
            earlier = {name: held for name in capture.places if (held := self._name_gradient(name)) is not None}
            fresh = [name for name in capture.places if name not in earlier]
            for name in fresh:
                self._renew_gradient(name)
            with self.discarding_on_failure():
                lacking = {*session.lacking(variant.kind)} - {f"{name}.grad" for name in fresh}
                state.load([*capture.parameters, *(f"{name}.grad" for name in earlier)], lacking, ())
                table = numpy.zeros(len(self._trained), SETTINGS)
                table["gradient_scale"] = weight
                table["momentum"][[capture.places[name] for name in earlier]] = [
                    state.scales.get(held, 1) for held in earlier.values()
                ]
                session.steps = self.steps
                try:
                    with self.feeding(capture, variant, inputs, self._rows(table)) as feed:
                        loss, norm, results = session.run(variant.kind, feed)
                except RefusedBatch as refusal:
                    for name, held in earlier.items():
                        held.is_stale, state.held[name].values().grad = False, None
                        held.current.clear()
                    dropped = "; the gradients of the backward passes before it are dropped" if earlier else ""
                    raise RefusedBatch(f"{refusal}{dropped}") from refusal.__cause__
            names = [f"{name}.grad" for name in capture.places]
            state.note_changed(names)
            for name in fresh:
                state.held[name].values().grad = self._gradients[name]
            self._count_microbatches(capture)
            self.note_changed(variant.changes)
            self._norm = {state.held[name] for name in names}, norm or 0.0
            key = frozenset(capture.places)
            base = self._bases.pop(key, capture)
            self._bases[key] = base if self.engine.has(base, FIRST_HALF) else capture
            return Outcome(loss, None, results)

    def _are_last_collected(self, gradients: Sequence[torch.Tensor]) -> bool:
        """Whether they are all of those, and the script has touched none."""
        helds, state = self._norm[0], self.state
        is_same = len(gradients) == len(helds) and set(map(held_of, gradients)) == helds
        is_same = is_same and all(held.is_stale and held.owner is state and state in held.current for held in helds)
        return not _ranks.union(set() if is_same and helds else {"differs"}, "clipping the gradients")

    def norm_of(self, gradients: Sequence[torch.Tensor]) -> float | None:
        return self._norm[1] if self._are_last_collected(gradients) else None

    def scale(self, gradients: Sequence[torch.Tensor], factor: float) -> bool:
        """Returns whether it could, which costs nothing now: the next kernel that reads them multiplies."""
        if not (math.isfinite(factor) and self._are_last_collected(gradients)):
            return False
        for held in self._norm[0]:
            self.state.scales[held] = self.state.scales.get(held, 1) * factor
        self._norm = self._norm[0], self._norm[1] * factor
        return True

    def fetch(self, parameters: Sequence[torch.Tensor], keys: Sequence[str] = ("", ".grad")) -> None:
        """Gives PyTorch the latest values of their tensors with these suffixes. All ranks call it at once."""
        names = [entry.name for p in parameters if (entry := self.catalogue.entries.get(id(p))) is not None]
        if names:
            with self.state.turn(), plainly():
                self.state.refresh([name + key for name in names for key in keys])

    def fetch_for(self, optimizer: Any) -> None:
        self.fetch(parameters_of(optimizer), ["", *(f".{key}" for key in ("grad", *STATE_KEYS))])

    def _updates_of(self, optimizer: Any) -> Updates:
        updates = self._updates.pop(id(optimizer), None)
        if updates is None or not updates.is_current() or len(updates.places) < len(updates.parameters):
            updates = Updates(optimizer, self.catalogue)
        self._updates[id(optimizer)] = updates
        if len(self._updates) > MOST_OPTIMIZERS:
            del self._updates[next(iter(self._updates))]
        return updates

    def update(self, optimizer: Any) -> bool:
        """Makes the step of an SGD or an Adam with the engine's kernels. Returns false, and does nothing, unless the
        engine has collected all its gradients."""
        state = self.state
        with state.turn(), plainly():
            _ranks.union(set(), "stepping an optimizer")
            updates = self._updates_of(optimizer)
            with_gradients = {name: held for name in updates.places if (held := self._name_gradient(name)) is not None}
            names = frozenset(with_gradients)
            base = next((each for key, each in reversed(self._bases.items()) if names <= key), None)
            unknown = {*range(len(updates.parameters))} - {*updates.places.values()}
            if not names or base is None or self.catalogue.is_outdated or not self.engine.has(base, FIRST_HALF):
                return False
            if any(updates.parameters[place].grad is not None for place in unknown):
                return False
            variant = self.variant_of(base, Half(names, updates.moments, only_updates=True))
            session = state.session
            assert session is not None
            turn = updates.turn({name: updates.places[name] for name in with_gradients}, state)
            fresh = updates.allocate(turn)
            with self.discarding_on_failure():
                gradients = [f"{name}.grad" for name in names]
                state.load([*names, *gradients, *turn.states], session.lacking(variant.kind), turn.new_states)
                table, places = numpy.zeros(len(self._trained), SETTINGS), [base.places[name] for name in turn.places]
                table[places] = turn.settings.view(SETTINGS)[list(turn.places.values()), 0]
                table["gradient_scale"][places] = [state.scales.get(held, 1) for held in with_gradients.values()]
                session.run(variant.kind, _native.Feed({}, [], self._rows(table)))
            updates.count(turn, fresh, state)
            self.note_changed([*names], [*turn.states, *turn.new_states])
            return True

    @contextlib.contextmanager
    def without_gradients(self) -> Iterator[None]:
        """The parameters have none at its start and its end."""

        def clear() -> None:
            for parameter in self._trained.values():
                parameter.grad = None

        clear()
        try:
            yield
        finally:
            clear()

    def announce(self) -> None:
        """Prints each new plan in a few lines, if it `announces` them."""
        if self.announces and self._announced != self.engine.plans and self.state.session is not None:
            self._announced = self.engine.plans
            print("SoyBean: " + "\n".join(self.state.session.brief()), file=sys.stderr)

    def switch_to_bf16(self) -> None:
        self.sync()
        self.engine.close(keeps_plan=False)
        self.options = self.engine.options = replace(self.options, precision="bf16")
        self.compiler.clear(in_bf16=True)


# In the order of their making, which is the same on every rank.
_all: list[weakref.ref[Accumulator]] = []


def accumulators() -> list[Accumulator]:
    alive = [each for reference in _all if (each := reference()) is not None]
    _all[:] = map(weakref.ref, alive)
    return alive
