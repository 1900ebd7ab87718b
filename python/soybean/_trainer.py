"""A model and its optimizer beside an engine."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from soybean import _memory, _optimizer, _ranks
from soybean._catalogue import Catalogue
from soybean._compiler import Compiler
from soybean._engine import FIRST_HALF, Engine, Half, Options, Variant
from soybean._live import note_storages, plainly
from soybean._native import Feed, InputError, Mode, RunError
from soybean._optimizer import SETTINGS, Updates
from soybean._precision import with_default_precision
from soybean._record.effects import Writes
from soybean._state import State
from soybean._trace.capture import Capture, Occasion, Query
from soybean._trace.host import RefusedBatch
from soybean._trace.problems import Problems


@dataclass
class Outcome:
    """Of one of the engine's steps. The arrays are flat."""

    loss: float
    grad_norm: float | None
    results: Mapping[str, Any]
    # Only of a rehearsal.
    gradients: Mapping[str, Any] | None = None
    changed: Mapping[str, Any] | None = None


class Compiled(NamedTuple):
    capture: Capture
    inputs: Mapping[str, torch.Tensor]
    occasion: Occasion


def _collecting(settings: Any) -> Any:
    """For a first half whose gradients replace any earlier ones."""
    rows = settings * 0
    rows.view(SETTINGS)["gradient_scale"] = 1
    return rows


class Trainer:
    """Keeps the account of who has which values straight through each of the engine's steps."""

    def __init__(self, model: torch.nn.Module, optimizer: torch.optim.Optimizer, options: Options, runs: bool) -> None:
        self.model = model
        #: Whether the loss keeps tensors for its next run, which a step that is refused must then put back.
        self.carries = False
        #: How many tensors outlived the loss when that was last made sure of by collecting garbage, which is slow.
        self.usually_kept: dict[Mode, int] = {}
        #: The names of the tensors that any step has changed, or that a checkpoint has given.
        self.changed: set[str] = set()
        self.state = State(not runs or not _ranks.are_several())
        self.catalogue = Catalogue(model, optimizer, self.state, runs, options.quantize is not None)
        # A script whose other weights are all float32 has bitsandbytes multiply in that.
        keeps_float32 = options.is_prepared and not self.catalogue.widens and options.quantize is None
        options = self.options = with_default_precision(options, self.catalogue.is_narrow() and not keeps_float32, runs)
        self.engine = Engine(options, self.state, runs)
        self.compiler = Compiler(not runs, options.precision == "bf16", self.engine.forget)
        self.updates = Updates(optimizer, self.catalogue)
        self.compiler.places = self.updates.places
        if runs:
            _trainers.add(self)
        # By id, the real tensors that losses have written to since the last sync, with their values at that.
        self._written: dict[int, tuple[weakref.ref[torch.Tensor], torch.Tensor]] = {}

    @property
    def device(self) -> torch.device:
        return torch.device("cpu") if self.catalogue.device.type == "meta" else self.catalogue.device

    @property
    def moments(self) -> int:
        return self.updates.moments

    @property
    def steps(self) -> int:
        return self.updates.steps

    def stepped_by_pytorch(self) -> list[torch.Tensor]:
        """The parameters whose optimizer the engine does not have."""
        return []

    def collects(self, parameter: torch.Tensor) -> bool:
        """Whether it gives that a `.grad`."""
        return False

    def follow_optimizer(self, problems: Problems) -> None:
        optimizer = self.updates.optimizer
        _optimizer.check(optimizer, problems)
        if not self.updates.is_current():
            self.catalogue.scan()
            self.updates = Updates(optimizer, self.catalogue, self.updates)
            self.compiler.clear()
            self.compiler.places = self.updates.places

    def follow_model(self) -> None:
        """Starts afresh if the engine holds tensors that the model has dropped or reshaped."""
        if self.catalogue.is_outdated:
            self.sync()
            self.engine.close(keeps_plan=False)
            self.compiler.clear()
            self.catalogue.is_outdated = False

    def agree_on_buffers(self) -> None:
        """The engine's own tensors are compared whenever it is given them."""
        with plainly():
            _ranks.adopt_leaders(
                {name: x for name, x in self.model.named_buffers() if id(x) not in self.catalogue.entries}
            )

    def agree_on_start(self) -> None:
        """Every rank starts from rank 0's model, as under DDP."""
        if _ranks.are_several() and self.catalogue.device.type != "meta":
            with self.state.turn(), plainly():
                names = [entry.name for entry in self.catalogue.entries.values() if not entry.is_packed]
                self.state.refresh(names)
                self.state.adopt_leaders(names)
            self.agree_on_buffers()

    def _in_halves(self, capture: Capture) -> bool:
        """An op of PyTorch's may fail, so no update starts until all have run."""
        return capture.mode == Mode.TRAINING and (self.engine.splits_steps or bool(capture.foreign))

    def prepare(self, capture: Capture) -> None:
        with self.state.turn(), _memory.advising(self.catalogue):
            if self.catalogue.runs:
                self.engine.prepare(capture, self.moments, FIRST_HALF if self._in_halves(capture) else None)
            else:
                self.engine.plan(capture, self.moments)

    def without_padding(self, query: Query, occasion: Occasion) -> Compiled | None:
        """None where the step is to run as it is."""
        packer, planned = self.compiler.packer, self.engine.planned
        if planned is None or (query.loss is not None and planned.mode != Mode.TRAINING):
            return None
        if (packed := packer.packed(query, occasion, self.engine.parts)) is None:
            return None
        try:
            capture, inputs = self.compiler.capture(*packed, Problems(), has_engine=True)
            if capture.uses_engine and not capture.foreign:
                self.prepare(capture)
                return Compiled(capture, inputs, packed[1])
        except RefusedBatch:
            return None
        except InputError:
            pass
        packer.refuse(packed[0])
        return None

    def variant_of(self, capture: Capture, half: Half | None = None) -> Variant:
        with _memory.advising(self.catalogue):
            return self.engine.prepare(capture, self.moments, half)

    def note_changed(self, names: Sequence[str], states: Sequence[str] = ()) -> None:
        if names:
            self.changed.update(names)
            self.state.note_changed([*names, *states])

    def run(
        self, capture: Capture, inputs: Mapping[str, torch.Tensor], checked: Collection[str] | None = None
    ) -> Outcome:
        """Raises InputError, which loses nothing, or RunError, after which the model is as at the last sync. Given
        tensors that are to be `checked`, it only rehearses the step, and reports on those."""
        state, updates, rehearses = self.state, self.updates, checked is not None
        with state.turn():
            if state.settle():
                self._begin_anew()
            in_halves = self._in_halves(capture) and not rehearses
            variant = self.variant_of(capture, FIRST_HALF if in_halves else None)
            half = Half(frozenset(capture.places), self.moments, only_updates=True)
            second = self.variant_of(capture, half) if in_halves else variant
            session = state.session
            assert session is not None
            turn = updates.turn(capture.places, state)
            fresh = {} if rehearses else updates.allocate(turn)
            with self.discarding_on_failure():
                lacking = {*session.lacking(variant.kind), *session.lacking(second.kind)}
                state.load([*capture.parameters, *turn.states], lacking, turn.new_states)
                session.steps = self.steps
                if checked is not None:
                    with self.feeding(capture, variant, inputs, turn.settings) as feed:
                        return Outcome(*session.rehearse(variant.kind, feed, set(checked)))
                with self.feeding(
                    capture, variant, inputs, _collecting(turn.settings) if in_halves else turn.settings
                ) as feed:
                    outcome = Outcome(*session.run(variant.kind, feed))
                if in_halves:
                    limit = self.options.clip_norm
                    factor = min(limit / (float(outcome.grad_norm or 0) + 1e-6), 1) if limit else 1
                    turn.settings.view(SETTINGS)["gradient_scale"] = factor
                    session.run(second.kind, Feed({}, [], turn.settings))
                    session.steps, outcome.grad_norm = self.steps + 1, outcome.grad_norm if limit else None
            if capture.mode == Mode.TRAINING:
                updates.count(turn, fresh, state, session.steps)
                self._count_microbatches(capture)
            self.note_changed([*{*variant.changes, *second.changes}], [*turn.states, *turn.new_states])
            return outcome

    @contextlib.contextmanager
    def feeding(self, capture: Capture, variant: Variant, inputs: Mapping[str, Any], settings: Any) -> Iterator[Feed]:
        """Around a step. If one of PyTorch's ops fails in it, every rank raises RefusedBatch, and has the statistics
        from before."""
        feed = self.engine.feed(
            variant, {name: x for name, x in inputs.items() if name not in capture.passed}, settings
        )
        if not capture.foreign:
            yield feed
            return
        statistics = [name for name in variant.changes if name not in capture.places]
        self.state.refresh(statistics)
        with capture.call_backs.during({name: inputs[name] for name in capture.passed}):
            yield feed
        failure, capture.call_backs.failure = capture.call_backs.failure, None
        if failures := _ranks.union({str(failure)} if failure else set(), "ending a step"):
            for name in statistics:
                self.state.held[name].current.discard(self.state)
            raise failure or RefusedBatch(min(failures))

    @contextlib.contextmanager
    def discarding_on_failure(self) -> Iterator[None]:
        try:
            yield
        except RunError as error:
            self._go_back()
            self.engine.close(keeps_plan=True)
            left = "the model is as at the last sync" if self.state.keeps_past else "each tensor is as it was last used"
            raise RunError(f"a step failed, and {left}: {error}") from error

    def _count_microbatches(self, capture: Capture) -> None:
        """A batch norm has counted the whole batch as one."""
        more = min(self.options.microbatches, capture.samples) - 1
        for call in capture.calls if more else ():
            norm = self.catalogue.norms.get(call.args[3].key) if call.moves_statistics else None
            if norm is not None and norm.num_batches_tracked is not None:
                norm.num_batches_tracked.add_(more)

    def note_writes(self, writes: Writes) -> None:
        written = self._written
        for key, (x, _, values) in writes.earlier.items() if self.state.keeps_past else ():
            if key not in written and key not in self.catalogue.entries:
                written[key] = (weakref.ref(x, lambda _, key=key: written.pop(key, None)), values)  # type: ignore[misc]
        writes.earlier.clear()

    def _begin_anew(self) -> None:
        """At a sync."""
        self._written.clear()
        self.updates.begin_anew()

    def _optimizers_states(self) -> list[str]:
        return [name for name in self.state.held if name.rpartition(".")[2] in _optimizer.STATE_KEYS]

    def sync(self, defers: bool = False) -> None:
        """If it `defers`, each of the optimizer's states is fetched only when it is wanted."""
        with self.state.turn(), plainly():
            self.state.sync(self._optimizers_states() if defers else ())
            self._begin_anew()

    def note_loaded(self, in_engine: Collection[str], steps: int, seed: int) -> None:
        """After a checkpoint has been read, with these tensors into the engine. `discard` goes back no further."""
        note_storages()
        self.state.note_changed(in_engine)
        self.state.mark_sync(self._optimizers_states())
        self._begin_anew()
        self.updates.optimizer.param_groups[0][_optimizer.STEPS_KEY] = steps
        if not self.options.seeds_noise:
            self.options = self.engine.options = replace(self.options, seed=seed)
            if self.state.session is not None:
                self.state.session.set_seed(seed)

    def _go_back(self) -> None:
        self.state.discard()
        self.updates.go_back()
        for x in self.model.buffers():
            if id(x) in self._written and x.shape == self._written[id(x)][1].shape:
                x.copy_(self._written[id(x)][1])
        self._begin_anew()

    def discard(self) -> None:
        with self.state.turn(), plainly():
            if self.state.settle():
                self._begin_anew()
            self._go_back()


_trainers: weakref.WeakSet[Trainer] = weakref.WeakSet()


def _require_gradients(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    """Before any step of PyTorch's own. A second optimizer, stepped after ours, would silently do nothing."""
    trainers, parameters = list(_trainers), _optimizer.parameters_of(optimizer)
    if not trainers or any(each.collects(p) for each in trainers for p in parameters[:1]):
        return
    if any(each.updates.optimizer is optimizer for each in trainers) or len(args) > 1 or kwargs:
        return
    if any(p.grad is not None for p in parameters):
        return
    if any(p.requires_grad and each.catalogue.knows(p) for each in trainers for p in parameters):
        raise InputError(
            f"this {type(optimizer).__name__} has no gradients to step by, since no parameter gets a .grad from "
            "SoyBean. Make its parameters a group of the optimizer that parallelize has, or give it a step of its own."
        )


register_optimizer_step_pre_hook(_require_gradients)
