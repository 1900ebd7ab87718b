"""A recording that starts with a call of a prepared model, and lasts for as long as a backward pass may follow."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.utils._device import DeviceContext

from soybean import _native, _ranks
from soybean._accumulator import Accumulator
from soybean._batch import Batch
from soybean._compiler import Question
from soybean._live import plainly, this_thread
from soybean._local import Exchange
from soybean._native import InputError, Mode
from soybean._record.deferred import Deferred, become, tensors_in
from soybean._record.reals import UNKNOWN, written_by
from soybean._record.tree import Variable
from soybean._run import Run, Turn
from soybean._signals import in_one_piece
from soybean._trace.calls import Flattener
from soybean._trace.capture import Occasion
from soybean._trace.division import reached_from
from soybean._trl import Later

# A recording whose values are read, and that no backward pass ends, is given up after so many calls without gradients.
MOST_IDLE_CALLS = 8


class _Listener(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Passes calls to the thread's open run. It may outlast that, since no mode can leave from inside a call."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder = this_thread.recorder
        if recorder is None or (run := recorder.owner) is None:
            return function(*args, **(kwargs or {}))
        if not run.depth:
            if run.ends_for(function, args, kwargs or {}):
                return function(*args, **(kwargs or {}))
            run.note_arguments((args, kwargs))
            if function is torch.Tensor.item and type(args[0]) is Deferred and Later.suits(sys._getframe(1)):
                return Later(torch.Tensor.item, args[0])
        try:
            return recorder.__torch_function__(function, types, args, kwargs)
        except InputError as error:
            # Otherwise all that the script went on to compute would be refused too.
            if run.problems and not run.depth:
                run.close(error)
            raise


def _set_listening(is_listening: bool) -> None:
    """It lies below the script's own modes, which come and go, but above a default device's."""
    modes = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())][::-1]
    modes = [mode for mode in modes if not isinstance(mode, _Listener)]
    if is_listening:
        modes.insert(int(bool(modes) and isinstance(modes[0], DeviceContext)), _Listener())
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


class _WithoutHistory(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, anchor: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        return values.clone()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> None:
        raise InputError(
            "this output's history is gone, since an optimizer has stepped, or the script has gone on to other "
            "batches. Call backward before that."
        )


def open_run() -> OpenRun | None:
    run: OpenRun | None = this_thread.open_run
    return run


def finish_open_run() -> None:
    """Where a script starts on something new."""
    if (run := open_run()) is not None and not run.depth:
        run.finish()


class OpenRun(Run):
    def __init__(self, trainer: Accumulator, batch: Batch, mode: Mode, exchange: Exchange | None) -> None:
        super().__init__(trainer, batch, mode, counts=True)
        self.trainer = trainer
        #: How many calls of prepared modules are under way.
        self.depth = 0
        self._exchange = exchange
        self._count = trainer.count
        self._recorder.owner = self
        self._recording.passes_gradients_on = True
        self._survivors: set[Variable] = set()
        self._calls = 0
        # Since the latest call began: the real tensors that had been given by then, and whether a value was read.
        self._given_before = 0
        self._has_read = False
        this_thread.open_run = self.__enter__()

    def listen(self) -> None:
        this_thread.recorder = self._recorder
        _set_listening(True)

    @staticmethod
    def pause() -> None:
        this_thread.recorder = None
        _set_listening(False)

    def note_arguments(self, arguments: Any) -> None:
        """Any tensor that the script brings may be of the batch."""
        origins = self._recording.origins
        with torch._C.DisableTorchFunction():
            for x in tensors_in(arguments):
                if type(x) is torch.Tensor and origins[x] is UNKNOWN and x.layout == torch.strided and not x.is_nested:
                    origins.note_argument(x)

    def ends_for(self, function: Any, args: Any, kwargs: Any) -> bool:
        """It finishes before a write to a weight that an output with a history has come from."""
        written = args[:1] if function == torch.Tensor.data.__set__ else written_by(function, args, kwargs)
        with torch._C.DisableTorchFunction():
            bits = sum({entry.bit for x in written if (entry := self._recorder.writing.entry_behind(x)) is not None})
        recording = self._recording
        if bits and (
            recording.moves_statistics() or any((x.sources | x.root.sources) & bits for x in self._with_history())
        ):
            self.finish()
            return True
        return False

    def _go_on(self) -> None:
        """After the engine has had all the effects of the calls so far."""
        self._survivors, self._has_met = set(), False
        self._recorder.writing.targets.clear()
        self._recording.note_backward()
        self.listen()

    def move_statistics(self) -> None:
        """Before a call in evaluation mode, which may read them."""
        if not self.depth and self._recording.moves_statistics():
            with self._at_work():
                mode, self._mode, self._survivors = self._mode, Mode.EVALUATION, set(self._with_history())
                self.evaluate(None)
                self._mode = mode
            self._go_on()

    def begin_call(self, batch: Batch) -> None:
        self.note_arguments(batch.tensors)
        self._calls += 1
        self._given_before, self._has_read = len(self._recording.given), False
        self.listen()

    def _with_history(self) -> list[Variable]:
        variables = (x._variable for x in self._recording.alive())
        return [x for x in variables if self._recording.requires_grad(x) and not x.root.name]

    def is_over(self) -> bool:
        """Before another call: whether the script shows that no backward pass will come, as a validation does that
        lacks `no_grad`."""
        if not (variables := self._with_history()):
            return True
        if not self._has_read or self._calls < 2:
            return False
        if not torch.is_grad_enabled() and self._calls >= MOST_IDLE_CALLS:
            return True
        return all(x.first_given >= self._given_before for x in variables)

    def close(self, error: BaseException | None = None) -> None:
        if this_thread.open_run is not self:
            return
        self.pause()
        this_thread.open_run = None
        self.trainer.saw_autocast = self.trainer.saw_autocast or (
            self._recorder.saw_autocast and self._mode == Mode.TRAINING
        )
        self.trainer.count = self._count + (_native.ranks() if self._exchange else 1)
        # As in PyTorch, an error takes no write back.
        self._recorder.writing.writes.earlier.clear()
        self.__exit__(None, error, None)

    @contextlib.contextmanager
    def _at_work(self) -> Iterator[None]:
        self.pause()
        try:
            with in_one_piece():
                yield
        except BaseException as error:
            self.close(error)
            raise

    def _meet(self, question: Question, is_read: bool) -> None:
        if self._exchange is None:
            return super()._meet(question, is_read)
        outline = f"{question.query.mode} {len(self.trainer.updates.places)}"
        return _ranks.meet(outline, [], self._recording.line if is_read else None)

    def _turns(self, question: Question, occasion: Occasion) -> Iterator[Turn]:
        if self._exchange is None:
            yield Turn(question.query, occasion, is_own=True)
            return
        for rank, (query, theirs) in enumerate(self._exchange.everyones(question, occasion)):
            self.trainer.count = self._count + rank
            yield Turn(query, theirs, rank == _native.rank())

    def _read(self, recording: Any, wanted: Sequence[Variable]) -> dict[Variable, torch.Tensor]:
        self._has_read = True
        return super()._read(recording, wanted)

    def _alive(self) -> list[Deferred]:
        return [x for x in self._recording.alive() if x._variable not in self._survivors]

    def _untouched_by(self, loss: Variable) -> set[Variable]:
        """Those through which PyTorch could still make a backward pass after that of `loss`."""
        node, variables = self._recording.node, self._with_history()
        known = node.survivals = node.survivals or {}
        if unknown := [x for x in variables if (loss, x) not in known]:
            flat = Flattener(node, self.trainer.updates.places)
            calls = {x: flat.value_of(x) for x in (*unknown, loss)}
            spent = {call for call in reached_from(calls[loss]) if call.op is not None}
            for call in flat.calls:
                if call.needs_gradient and not spent.isdisjoint(call.inputs):
                    spent.add(call)
            known.update({(loss, x): calls[x].needs_gradient and calls[x] not in spent for x in unknown})
        return {x for x in variables if known[loss, x]}

    def backward(
        self, tensors: Any, gradients: Any, retains_graph: bool | None, creates_graph: bool, inputs: Any
    ) -> None:
        if creates_graph or inputs is not None:
            raise InputError("SoyBean has no backward pass with create_graph or inputs")
        tensors = tensors_in(tensors)
        terms = list(
            zip(tensors, gradients if isinstance(gradients, (list, tuple)) else [gradients] * len(tensors), strict=True)
        )
        if any(gradient is None and x.numel() != 1 for x, gradient in terms):
            raise RuntimeError("grad can be implicitly created only for scalar outputs")
        if not all(x.requires_grad for x in tensors):
            raise RuntimeError("element 0 of tensors does not require grad and does not have a grad_fn")
        self.listen()
        with torch.enable_grad():
            parts = [x if gradient is None else (x * gradient.detach()).sum() for x, gradient in terms]
            total = sum(parts[1:], parts[0])
        with self._at_work():
            loss = self.variable_of(total)
            del parts, total
            with plainly():
                self._recorder.check_the_end()
            self.trainer.follow_optimizer(self.problems)
            self._survivors = set(self._with_history()) if retains_graph else self._untouched_by(loss)
            weight = 1 / _native.ranks() if self._exchange else 1
            self.train(loss, lambda capture, fed: self.trainer.collect(capture, fed, weight))
            self.trainer.announce()
        if not self._survivors:
            return self.close()
        self._calls = 0
        return self._go_on()

    def _leave_without_history(self, tensors: Iterable[torch.Tensor]) -> None:
        with plainly(), torch.enable_grad():
            anchor = torch.zeros((), requires_grad=True)
            for x in tensors:
                if x._use_count() == 1:
                    torch._C._swap_tensor_impl(x, _WithoutHistory.apply(anchor, x.detach()))

    def finish(self) -> None:
        """Ends it with no backward pass."""
        with self._at_work():
            variables = set(self._with_history())
            with_history = [x for x in self._recording.alive() if x._variable in variables]
            self._mode = Mode.EVALUATION
            if self._recording.alive() or self._recording.moves_statistics():
                self.evaluate(None)
            self._leave_without_history(with_history)
        self.close()

    def before_update(self, parameters: Sequence[torch.Tensor]) -> None:
        """Whatever was computed from them gets its values now. PyTorch's optimizer then works unseen."""
        recording, entries = self._recording, self.trainer.catalogue.entries
        bits = sum({entries[id(p)].bit for p in parameters if id(p) in entries})
        alive = recording.alive()
        affected = [x for x in alive if (x._variable.sources | x._variable.root.sources) & bits]
        if bits and (len(affected) == len(alive) or self._recorder.writing.targets or recording.moves_statistics()):
            del alive, affected
            return self.finish()
        with self._at_work():
            with_history = [x for x in affected if recording.requires_grad(x._variable)]
            for x, value in zip(affected, self._recorder.read(affected), strict=True):
                with plainly():
                    become(x, value.detach())
            self._leave_without_history(with_history)
            recording.known.clear()
        return None
