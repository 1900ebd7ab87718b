"""The object that a training loop calls."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

import torch

from soybean import _ranks
from soybean._batch import Batch
from soybean._engine import Engine, Options, Variant
from soybean._native import InputError, RunError
from soybean._plan import Plan
from soybean._state import State
from soybean._trace.capture import Capture
from soybean._trace.export import Loss
from soybean._tracer import Tracer
from soybean._verify import Reference, Verification

# A batch of up to so many times the elements of the planned one keeps its plan.
MOST_GROWTH = 1.5


@contextlib.contextmanager
def _in_one_piece() -> Iterator[None]:
    """Holds Ctrl-C back, so that the engine and our account of it never disagree."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    caught: list[Any] = []
    signal.signal(signal.SIGINT, lambda *given: caught.append(given))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if caught:
            handler(*caught[0])


class Step:
    """Trains a model on the devices. Made by `soybean.parallelize`.

    Under a launcher, every rank makes the same calls to it. Calls from several threads take turns.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        loss: Loss,
        example: Batch,
        options: Options,
        is_local: bool,
    ) -> None:
        #: The norm of the last step's gradients before clipping; None without a `clip_norm`.
        self.grad_norm: float | None = None
        self._options = options
        self._is_local = is_local
        self._lock = threading.RLock()
        self._state = State(model, optimizer)
        self._tracer = Tracer(model, optimizer, loss, self._state.tensors)
        self._engine: Engine | None = None
        self._plan: Plan | None = None
        # It keys the random numbers, so a run that resumes Adam's state draws new ones.
        self._steps = int(self._state.updates.counts.max(initial=0))
        whole = _ranks.whole_batch(example, is_local)
        if options.microbatches > whole.samples:
            raise InputError(f"microbatches is {options.microbatches}, and the example has {whole.samples} samples")
        # Only its shapes are kept.
        self._example = Batch(whole.outline, [torch.empty_like(x, device="meta") for x in whole.tensors])
        if self._tracer.device.type != "meta":
            self._state.agree()
        self._prepare(self._example, trains=True)

    @property
    def plan(self) -> Plan:
        """The one in use. It is made again for a batch that is much larger, or when other parameters train."""
        with self._lock:
            if self._engine is None:
                self._prepare(self._example, trains=True)
            assert self._engine is not None
            self._plan = self._plan or Plan(self._engine.trainer, type(self._tracer.model).__name__)
            return self._plan

    def __call__(self, *batch: Any) -> float:
        """Trains on a batch, and returns its loss before the update."""
        with self._lock:
            whole = self._whole(batch)
            engine, capture, variant = self._prepare(whole, trains=True)
            state = self._state
            with _in_one_piece():
                loss, self.grad_norm, settings = self._run(engine, capture, whole)
                state.updates.count(settings, variant.updated)
                state.stale |= variant.changes
                parts = min(self._options.microbatches, whole.samples)
                state.counted.update({name: count * parts for name, count in capture.counters.items()})
                self._steps += 1
            return loss

    def evaluate(self, *batch: Any) -> float:
        """The loss in evaluation mode, from the latest weights. It needs no sync."""
        with self._lock:
            whole = self._whole(batch)
            engine, capture, _ = self._prepare(whole, trains=False)
            with _in_one_piece():
                return self._run(engine, capture, whole)[0]

    def sync(self) -> None:
        """Gives the model and the optimizer the latest weights, buffers and state.

        Until the next step they are the script's to read, save or change, and that step starts from them.
        """
        with self._lock, _in_one_piece(), torch.inference_mode(False):
            self._state.sync(self._engine)

    def discard(self) -> None:
        """Forgets the steps since the last sync, so the next starts from the model and the optimizer as they are."""
        with self._lock:
            self._state.discard(self._engine)

    def verify(self, *batch: Any) -> Verification:
        """Holds a step from the latest weights against PyTorch's own, and changes nothing.

        Dropout is off in both, since SoyBean draws other masks. Raises RunError if they differ by more than rounding.
        """
        with self._lock:
            whole = self._whole(batch)
            has_dropout = self._prepare(whole, trains=True)[1].has_dropout
            engine, capture, variant = self._prepare(whole, trains=True, with_dropout=not has_dropout)
            state = self._state
            with _in_one_piece(), torch.inference_mode(False):
                parked = state.park(engine)
                try:
                    loss = self._run(engine, capture, whole)[0]
                    ours = {key: state.blank(key) for key in variant.changes}
                    engine.download(ours)
                finally:
                    state.return_to(parked, engine)
            reference = Reference(
                self._tracer, state, whole, self._options, self._seed(), engine.trainer.multiplies_in_tf32
            )
            verification = reference.compare(loss, ours)
        if not verification.passed:
            raise RunError(str(verification))
        return verification

    def _seed(self) -> int:
        return hash((self._options.seed, self._steps)) % 2**63

    def _whole(self, arguments: tuple[Any, ...]) -> Batch:
        if torch.is_autocast_enabled(self._tracer.device.type):
            raise InputError("a step cannot run under autocast; pass precision='bf16' to parallelize in its place")
        batch = Batch.of(arguments)
        if any(x.is_meta for x in batch.tensors):
            raise InputError("a step cannot take a tensor on the meta device")
        return _ranks.whole_batch(batch, self._is_local)

    def _release_engine(self) -> None:
        if self._engine is not None:
            self._state.park(self._engine)
        self._engine = self._plan = None

    def _follow_script(self) -> None:
        """Takes in whatever has changed in the model and the optimizer."""
        changed = self._state.changes()
        for capture in () if self._state.stale else self._tracer.captures():
            capture.distrust_constants()
        if self._tracer.is_outdated():
            model, optimizer = self._tracer.model, self._state.updates.optimizer
            state = State(model, optimizer)
            tracer = Tracer(model, optimizer, self._tracer.loss, state.tensors)
            with _in_one_piece():
                self._release_engine()
                state.take_over(self._state)
                self._state, self._tracer = state, tracer
        elif self._engine is not None and any(name in self._engine.parameters for name in changed):
            self._state.park(self._engine)

    def _prepare(self, batch: Batch, *, trains: bool, with_dropout: bool = True) -> tuple[Engine, Capture, Variant]:
        self._follow_script()
        engine = self._engine
        forget = engine.forget if engine else None
        capture = self._tracer.capture(batch, trains=trains, with_dropout=with_dropout, forget=forget)
        if engine is not None and capture.parameters.keys() <= engine.parameters.keys():
            try:
                if (
                    not trains
                    or engine.is_ready_for(capture)
                    or capture.elements <= MOST_GROWTH * engine.planned.elements
                ):
                    return engine, capture, engine.prepare(capture)
            except InputError:
                if not trains:
                    raise
        planned = capture if trains else engine.planned if engine else self._tracer.capture(self._example, trains=True)
        others = {name: shape for each in self._tracer.captures() for name, shape in each.parameters.items()}
        engine = Engine(planned, self._state.updates, others, self._options)
        with _in_one_piece():
            self._release_engine()
            engine.prepare(planned)
            self._engine = engine
        return engine, capture, engine.prepare(capture)

    def _run(self, engine: Engine, capture: Capture, batch: Batch) -> tuple[float, float | None, Any]:
        with torch.no_grad():
            inputs = capture.inputs(batch, self._seed())
        self._state.load(engine, capture.trains)
        settings = self._state.updates.settings()
        _ranks.require_same("the optimizer's rates and settings", torch.from_numpy(settings))
        try:
            return *engine.run(capture, inputs, settings, self._steps + 1), settings
        except Exception as error:
            self._state.discard(engine)
            self._engine = self._plan = None
            raise RunError(f"a step failed, and the model is as at the last sync: {error}") from error
