"""One run of a loss function: its recording, the values that it reads on the way, and those that it keeps."""

from __future__ import annotations

import contextlib
import gc
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch

from soybean import _ranks
from soybean._batch import Batch
from soybean._compiler import Question
from soybean._hooks import check_hooks
from soybean._live import is_on_held_memory, plainly, this_thread
from soybean._native import InputError, Mode
from soybean._record.carried import Carried
from soybean._record.deferred import Deferred, become
from soybean._record.recorder import Recorder
from soybean._record.recording import Recording
from soybean._record.tree import Variable
from soybean._record.widening import buffers_widened
from soybean._trace.capture import Capture, Occasion, Query
from soybean._trace.host import RefusedBatch
from soybean._trace.problems import Line, defined_at, is_users
from soybean._trainer import Compiled, Outcome, Trainer

Loss = Callable[..., Any]
Act = Callable[[Capture, Mapping[str, torch.Tensor]], Outcome | None]

YOUNG_OBJECTS = 500_000


class Turn(NamedTuple):
    """One rank's query, as every rank runs it."""

    query: Query
    occasion: Occasion
    is_own: bool


def split_result(returned: Any) -> tuple[Any, dict[str, Any]]:
    """Into the loss and the other results."""
    is_pair = isinstance(returned, (tuple, list)) and len(returned) == 2 and isinstance(returned[1], Mapping)
    return (returned[0], dict(returned[1])) if is_pair else (returned, {})


def uncompiled() -> Any:
    """The engine takes the place of torch.compile."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else contextlib.nullcontext()


@contextlib.contextmanager
def _collecting_seldom() -> Iterator[None]:
    """Python would take a recording's objects for old ones, and go through all of the process's every few steps."""
    before = gc.get_threshold()
    raised = (YOUNG_OBJECTS, *before[1:])
    if not 0 < before[0] < YOUNG_OBJECTS:
        yield
        return
    gc.set_threshold(*raised)
    try:
        yield
    finally:
        if gc.get_threshold() == raised:
            gc.set_threshold(*before)


class Run:
    """A context. When it is left with an error, or if it does not `count`, the model's tensors are as they were."""

    def __init__(self, trainer: Trainer, batch: Batch, mode: Mode, *, counts: bool, has_engine: bool = True) -> None:
        self.results: dict[str, Any] = {}
        self._trainer = trainer
        self._batch = batch
        self._mode = mode
        self._counts = counts
        self._has_engine = has_engine
        self._carried: Carried | None = None
        # An error that every rank has met at the same call.
        self._shared_error: BaseException | None = None
        self._has_met = False
        self._for_its_life = contextlib.ExitStack()
        compiler, in_bf16 = trainer.compiler, trainer.options.precision == "bf16"
        self._recorder = Recorder(compiler.root, trainer.catalogue, batch.samples, in_bf16, self._read)
        self._recording = self._recorder.recording
        self.problems = self._recording.problems

    def __enter__(self) -> Self:
        self._trainer.catalogue.pin(True)
        self._for_its_life.enter_context(_collecting_seldom())
        self._for_its_life.enter_context(buffers_widened(self._trainer.catalogue.narrow_buffers))
        return self

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        trainer, recording = self._trainer, self._recording
        self._recorder.has_returned.set()
        with self._for_its_life, contextlib.closing(self._recorder), plainly():
            if error is not None or not self._counts:
                self._take_back()
            for x in recording.alive():
                become(x, None)
            trainer.compiler.tidy(recording.node)
            trainer.catalogue.pin(False)
        if error is not None and error is not self._shared_error and not self._has_met and trainer.catalogue.runs:
            _ranks.report_failure(error)

    def _take_back(self) -> None:
        if self._carried is not None:
            self._carried.undo()
        self._recorder.writing.writes.undo()

    def record(self, loss: Loss) -> torch.Tensor:
        """Calls the loss. Raises InputError where SoyBean or PyTorch refuses a call, and the script's own errors as
        they are."""
        recorder, recording, model = self._recorder, self._recording, self._trainer.model
        self._carried = Carried(loss, model) if self._trainer.carries or not self._counts else None
        for x in self._batch.tensors:
            recording.origins.note_argument(x)
        recording.outermost = sys._getframe()
        this_thread.recorder = recorder
        try:
            with (
                uncompiled(),
                torch.inference_mode(False),
                torch.set_grad_enabled(self._mode == Mode.TRAINING),
                self._trainer.catalogue.as_recorded(recorder.matrix_of),
                recorder,
            ):
                recorder.autograd.is_wanted = self._mode == Mode.TRAINING
                returned = loss(model, *self._batch.arguments)
        except Exception as error:
            if (refusal := self._refusal_for(error)) is None:
                raise
            if error is self._shared_error:
                self._shared_error = refusal
            raise refusal from (None if isinstance(error, InputError) else error)
        finally:
            this_thread.recorder = recording.outermost = None
            recorder.has_returned.set()
        value, self.results = split_result(returned)
        if not isinstance(value, torch.Tensor) or value.numel() != 1:
            found = f"shape {list(value.shape)}" if isinstance(value, torch.Tensor) else type(value).__name__
            cause = f"a loss function that returns {found}, and not a tensor of one number, alone or before a dict"
            self.problems.add(cause, defined_at(loss))
            raise self.problems.error()
        with plainly():
            recorder.check_the_end()
        return value

    def _refusal_for(self, error: Exception) -> InputError | None:
        frames = list(traceback.walk_tb(error.__traceback__))
        is_from_call = any(frame.f_code is Recorder.__torch_function__.__code__ for frame, _ in frames)
        if (is_from_call or len(frames) == 1) and isinstance(error, (RuntimeError, IndexError, TypeError, ValueError)):
            if type(error).__module__ == "soybean" and not self.problems:
                return None
            lines = [
                Line(frame.f_code.co_filename, number) for frame, number in frames if is_users(frame.f_code.co_filename)
            ]
            text = str(error).strip().partition("\n")[0]
            if not isinstance(error, InputError):
                self.problems.add(f"code that fails ({type(error).__name__}: {text})", lines[-1] if lines else None)
        if not self.problems:
            return None
        check_hooks(self._trainer.model, self.problems)
        return self.problems.error()

    def _read(self, recording: Recording, wanted: Sequence[Variable]) -> dict[Variable, torch.Tensor]:
        mode = Mode.EVALUATION if self._mode == Mode.EVALUATION else Mode.PREVIEW
        with self._asking(mode, wanted, None, is_read=True) as (question, occasion):
            return self._values_for(question, occasion)

    def _meet(self, question: Question, is_read: bool) -> None:
        _ranks.meet(question.digest, self._recording.given, self._recording.line if is_read else None)

    def _turns(self, question: Question, occasion: Occasion) -> Iterator[Turn]:
        yield Turn(question.query, occasion, is_own=True)

    def _alive(self) -> list[Deferred]:
        """Those that are to get their values."""
        return self._recording.alive()

    def _values_for(self, question: Question, occasion: Occasion) -> dict[Variable, torch.Tensor]:
        answers = {turn.is_own: self._answer(turn.query, turn.occasion) for turn in self._turns(question, occasion)}
        return dict(zip(question.wanted, answers[True], strict=True))

    @contextlib.contextmanager
    def _asking(
        self, mode: Mode, wanted: Sequence[Variable], loss: Variable | None, *, is_read: bool
    ) -> Iterator[tuple[Any, Occasion]]:
        trainer, recording = self._trainer, self._recording
        question = trainer.compiler.question(recording, mode, wanted, loss, is_read=is_read)
        occasion = Occasion(recording.samples, trainer.device, recording.given)
        try:
            if trainer.catalogue.runs:
                self._has_met = not is_read
                self._meet(question, is_read)
            if trainer.catalogue.is_outdated:
                trainer.follow_model()
                question = trainer.compiler.question(recording, mode, wanted, loss, is_read=is_read)
            occasion.values = {call: recording.known[x] for x, call in question.known.items()}
            try:
                yield question, occasion
            except RefusedBatch as refusal:
                raise InputError(str(refusal)) from refusal.__cause__
        except Exception as error:
            self._shared_error = error
            raise

    def _held_for(self, capture: Capture) -> dict[str, torch.Tensor]:
        state = self._trainer.state
        if capture.tail_reads and self._trainer.catalogue.device.type == "meta":
            self.problems.add("a read of a value, which weights on the meta device do not have", self._recording.line())
            raise self.problems.error()
        if not capture.tail_reads:
            return {}
        with state.turn():
            seen = {name: weight.as_seen() for name, weight in state.weights(capture.tail_reads).items()}
            # A step may change them, or what is computed from them.
            return {name: x.clone() if capture.uses_engine else x for name, x in seen.items()}

    @staticmethod
    def _keep_aliases_read_by(capture: Capture, given: list[Any]) -> None:
        """The real tensors that PyTorch reads after the step, and that lie in the memory of weights which it
        changes."""
        for leaf in [call.leaf for call in capture.tail if call.leaf and not call.leaf.name and call.meta is not None]:
            if is_on_held_memory(given[leaf.given]):
                given[leaf.given] = given[leaf.given].clone()

    def _compiled(self, query: Query, occasion: Occasion, has_engine: bool) -> Compiled:
        trainer = self._trainer
        if self._has_engine and not self.problems and (packed := trainer.without_padding(query, occasion)):
            return packed
        capture, inputs = trainer.compiler.capture(query, occasion, self.problems, has_engine)
        if has_engine and trainer.catalogue.runs:
            trainer.compiler.packer.note_unpacked(query, occasion)
        return Compiled(capture, inputs, occasion)

    def _answer(self, query: Query, occasion: Occasion) -> list[Any]:
        capture, inputs, occasion = self._compiled(query, occasion, self._has_engine)
        held = self._held_for(capture)
        results = self._trainer.run(capture, inputs).results if capture.uses_engine else {}
        return capture.finish(occasion, results, held)

    def _kept(
        self, loss: Variable | None, first: Sequence[Variable]
    ) -> tuple[list[Deferred], list[Any], list[Variable]]:
        """The deferred tensors that outlive the loss, the real ones that it has written to, and their variables."""
        recording, writing = self._recording, self._recorder.writing
        usual = self._trainer.usually_kept
        for generation in (1, 2, None):
            targets = writing.kept_targets()
            stand_ins = {id(x) for _, x in writing.targets.values()}
            kept = [x for x in self._alive() if id(x) not in stand_ins]
            variables = [*first, *(x._variable for x in kept if not x._variable.root.name), *(x for _, x in targets)]
            wanted = [x for x in dict.fromkeys(variables) if x not in recording.known]
            key = self._trainer.compiler.key_of(recording, self._mode, wanted, loss)
            results = sum(type(x) is Deferred for x in self.results.values())
            count = len(kept) + len(targets)
            if generation is None:
                usual[self._mode] = count
                break
            if count <= results or count == usual.get(self._mode) or key in recording.node.queries:
                break
            # Garbage in a cycle would look kept.
            kept, targets = [], []
            gc.collect(generation)
        return kept, targets, wanted

    def _hand_over(self, kept: list[Deferred], targets: list[Any], values: Mapping[Variable, torch.Tensor]) -> None:
        for x in kept:
            variable = x._variable
            value = self._recorder.writing.alias_of(x) if variable.root.name else values[variable].to(variable.device)
            become(x, value.detach())
        for root, variable in targets:
            root.detach().copy_(values[variable])

    def variable_of(self, value: torch.Tensor) -> Variable:
        with self._recorder:
            value = self._recorder.writing.stand_in(value)
        with torch.enable_grad():
            return self._recording.variable_of(value)

    def evaluate(self, loss: Variable | None) -> float:
        with plainly():
            kept, targets, wanted = self._kept(None, [loss] if loss else [])
            values = dict(self._recording.known)
            with self._asking(self._mode, wanted, None, is_read=False) as (question, occasion):
                values.update(self._values_for(question, occasion))
            self._trainer.note_writes(self._recorder.writing.writes)
            self._hand_over(kept, targets, values)
            return float(values[loss]) if loss else 0

    def train(self, loss: Variable, act: Act) -> Outcome | None:
        """`act` runs the capture, or rehearses it, or only prepares it and gives nothing."""
        with plainly():
            kept, targets, wanted = self._kept(loss, [])
            with self._asking(self._mode, wanted, loss, is_read=False) as (question, occasion):
                outcome, values = {turn.is_own: self._act_on(turn, act) for turn in self._turns(question, occasion)}[
                    True
                ]
                if outcome is not None:
                    self._hand_over(kept, targets, self._recording.known | dict(zip(wanted, values, strict=True)))
                    return outcome
            del kept, targets
            self._give_example_values()
            return None

    def _act_on(self, turn: Turn, act: Act) -> tuple[Outcome | None, list[Any]]:
        capture, inputs, occasion = self._compiled_for_training(turn.query, turn.occasion)
        held = self._held_for(capture) if self._has_engine else {}
        self._keep_aliases_read_by(capture, occasion.given)
        outcome = act(capture, inputs)
        if self._counts:
            self._trainer.note_writes(self._recorder.writing.writes)
            self._carried = None
        try:
            return outcome, [] if outcome is None else capture.finish(occasion, outcome.results, held)
        except RefusedBatch as refusal:
            raise InputError("the step has trained, but " * self._counts + str(refusal)) from refusal

    def _compiled_for_training(self, query: Query, occasion: Occasion) -> Compiled:
        trainer, problems = self._trainer, self.problems
        assert query.loss is not None
        if problems:
            check_hooks(trainer.model, problems)
        elif not query.loss.needs_gradient:
            problems.add(trainer.updates.why_nothing_trains(query))
            raise problems.error()
        compiled = self._compiled(query, occasion, has_engine=True)
        capture = compiled.capture
        if not trainer.state.has_all(capture.parameters):
            trainer.catalogue.check_memory(capture.parameters, capture.places, problems)
            problems.require_none()
        return compiled

    def _give_example_values(self) -> None:
        """To what the script still holds of a run on the example, as in a list of metrics. PyTorch computes them."""
        assert self._carried is not None
        self._trainer.carries = self._carried.undo()
        self.results = {}
        self._recorder.writing.targets.clear()
        kept = self._recording.alive()
        if kept and self._trainer.catalogue.device.type != "meta":
            wanted = [x for x in dict.fromkeys(x._variable for x in kept) if x not in self._recording.known]
            values = self._read(self._recording, wanted)
            self._hand_over(kept, [], self._recording.known | values)
