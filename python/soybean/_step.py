"""The object that a training loop calls."""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from soybean import _background, _checkpoint, _native, _optimizer, _ranks, _stepping
from soybean._accumulator import Accumulator
from soybean._batch import Batch
from soybean._engine import Options
from soybean._live import plainly, this_thread
from soybean._native import InputError, Mode, RunError
from soybean._open_run import finish_open_run
from soybean._plan import Plan
from soybean._record.effects import generators_kept, global_generators, torch_generators
from soybean._run import Loss, Run
from soybean._signals import in_one_piece
from soybean._trainer import Trainer
from soybean._verify import Verification, verify


@contextlib.contextmanager
def _evaluating(model: torch.nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        yield
    finally:
        # A module's own `train` may do more than set its mode.
        model.train(modes[0][1])
        for module, mode in modes:
            if module.training != mode:
                module.training = mode


def trainer_for(model: torch.nn.Module, optimizers: Sequence[Any], options: Options, runs: bool) -> Trainer:
    """One whose steps are in one piece if the engine has the optimizer."""
    if len(optimizers) == 1 and _optimizer.is_plain(optimizers[0]):
        return Trainer(model, optimizers[0], options, runs)
    _stepping.install()
    return Accumulator(model, optimizers, options, runs, trains_all=False)


def run_example(trainer: Trainer, loss: Loss, example: Batch) -> None:
    """Plans for it. The model's tensors and the global generators are then as they were."""
    runs = trainer.catalogue.runs
    with (
        generators_kept(global_generators(trainer.device)),
        _noise(trainer) if runs else contextlib.nullcontext(),
        Run(trainer, example.on(trainer.device).copied(), Mode.TRAINING, counts=False, has_engine=False) as run,
    ):
        trainer.follow_optimizer(run.problems)
        run.train(run.variable_of(run.record(loss)), lambda capture, _: trainer.prepare(capture))


def _noise(trainer: Trainer) -> Any:
    """A loss draws from the global generators as they are, but for any that the script gave a seed, or in which the
    ranks differ."""
    seeded = torch_generators(trainer.device) if trainer.options.seeds_noise else []
    if _ranks.are_several():
        others = global_generators(trainer.device)[len(seeded) :]
        seeded += itertools.compress(others, _ranks.differ([each.as_bytes() for each in others]))
    return generators_kept(seeded, hash((trainer.options.seed, trainer.steps)) % 2**63 if seeded else None)


class _Tie:
    """Its end is that of the step that has it."""


class Step:
    """Trains a model on the devices. Made by `soybean.parallelize`.

    Under a launcher, every rank makes the same calls to it. Calls from several threads take turns.
    """

    def __init__(self, trainer: Trainer, loss: Loss, example: Batch) -> None:
        #: The norm of the last step's gradients before clipping; None without a `clip_norm`.
        self.grad_norm: float | None = None
        #: The dict that the loss returned beside its value in the last step or evaluation, with real tensors.
        self.results: dict[str, Any] = {}
        self._trainer = trainer
        self._loss = loss
        self._lock = threading.RLock()
        self._process = os.getpid()
        self._plan: tuple[int, Plan] | None = None
        self._is_synced = False
        whole = _ranks.whole_batch(example.on(trainer.device), trainer.options.is_local)
        if trainer.options.microbatches > whole.samples:
            raise InputError(
                f"microbatches is {trainer.options.microbatches}, and the example has {whole.samples} samples"
            )
        trainer.agree_on_start()
        run_example(trainer, loss, whole)
        self._tie_to(trainer)

    def _tie_to(self, trainer: Trainer) -> None:
        # It goes last, so nothing is fetched for a model that is dropped together with its step.
        self._trainer, self._tie = trainer, _Tie()
        weakref.finalize(self._tie, trainer.state.drop).atexit = False

    @contextlib.contextmanager
    def _turn(self) -> Iterator[Trainer]:
        if self._process != os.getpid():
            raise InputError("a step cannot be used in a forked process; call parallelize there")
        finish_open_run()
        if this_thread.recorder is not None:
            raise InputError("a loss function cannot use a step; use the model itself")
        with in_one_piece(), self._lock:
            trainer = self._trainer
            if not isinstance(trainer, Accumulator) and not _optimizer.is_plain(optimizer := trainer.updates.optimizer):
                trainer.sync()
                self._plan = None
                self._tie_to(trainer_for(trainer.model, [optimizer], trainer.options, runs=True))
            if isinstance(self._trainer, Accumulator):
                self._trainer.count = self.steps
            yield self._trainer

    def _fused(self, trainer: Trainer, what: str, advice: str) -> Trainer:
        if isinstance(trainer, Accumulator):
            raise InputError(f"step.{what} needs a single SGD, Adam or AdamW with no hooks; {advice}")
        return trainer

    def _step_optimizers(self, trainer: Accumulator) -> None:
        parameters, limit = _optimizer.parameters_of(trainer.updates.optimizer), trainer.options.clip_norm
        self.grad_norm = float(torch.nn.utils.clip_grad_norm_(parameters, limit)) if limit else None
        for optimizer in trainer.optimizers:
            optimizer.step()
        trainer.optimizers[0].param_groups[0][_optimizer.STEPS_KEY] = trainer.count + 1

    @property
    def plan(self) -> Plan:
        """The one in use. It is made again for a step that is much larger, or that it does not suit."""
        with self._turn() as trainer, trainer.state.turn(), plainly():
            if (session := trainer.engine.session()) is None:
                raise InputError("the model has changed since it was planned, and the next step plans again")
            if self._plan is None or self._plan[0] != trainer.engine.plans:
                self._plan = trainer.engine.plans, Plan(session, trainer)
            return self._plan[1]

    @property
    def steps(self) -> int:
        """The updates so far, counting those of a checkpoint."""
        trainer = self._trainer
        return _optimizer.steps_of(trainer.optimizers[0]) if isinstance(trainer, Accumulator) else trainer.steps

    def __call__(self, *batch: Any) -> float:
        """Trains on a batch, and returns its loss before the update."""
        with self._turn() as trainer:
            _background.check()
            whole = self._whole(batch)
            in_halves = trainer if isinstance(trainer, Accumulator) else None
            with in_halves.without_gradients() if in_halves else contextlib.nullcontext():
                with _noise(trainer), Run(trainer, whole, Mode.TRAINING, counts=True) as run:
                    trainer.follow_optimizer(run.problems)
                    act = in_halves.collect if in_halves else trainer.run
                    outcome = run.train(run.variable_of(run.record(self._loss)), act)
                assert outcome is not None
                self.grad_norm, self.results = outcome.grad_norm, run.results
                if in_halves:
                    self._step_optimizers(in_halves)
            return outcome.loss

    def evaluate(self, *batch: Any) -> float:
        """The loss in evaluation mode, without gradients."""
        with self._turn() as trainer:
            whole = self._whole(batch)
            with _evaluating(trainer.model), _noise(trainer), Run(trainer, whole, Mode.EVALUATION, counts=True) as run:
                value = run.evaluate(run.variable_of(run.record(self._loss)))
            self.results = run.results
            return value

    def sync(self) -> None:
        """Lets any rank use the latest values of the model and the optimizer. In one process, nothing needs that.

        The model is gathered at once, and a tensor of the optimizer's state when a rank uses it.
        """
        with self._turn() as trainer:
            trainer.sync(defers=True)
            self._is_synced = True

    def save(self, folder: str | os.PathLike[str], *, wait: bool = False) -> None:
        """Writes a checkpoint of all that trains, with the buffers and `steps`, in place of any earlier one there.

        Each rank writes its own part, in the background unless it is to `wait`. The folder always holds a whole
        checkpoint, and the process does not end before the last is written.

        Raises:
            InputError: If the ranks cannot all write in that one folder.
            RunError: If this write or an earlier one has failed. A step reports that too, before it trains.
        """
        with self._turn() as trainer:
            _checkpoint.save(self._fused(trainer, "save", "save the state_dicts"), folder, wait)

    def load(self, folder: str | os.PathLike[str]) -> None:
        """Goes on from the checkpoint that `save` wrote, on any devices and ranks. It counts as a sync.

        Raises:
            InputError: If the checkpoint is missing, damaged or another model's. Nothing has changed then.
        """
        with self._turn() as trainer:
            _checkpoint.load(self._fused(trainer, "load", "load the state_dicts"), folder)

    def discard(self) -> None:
        """Forgets the steps since the last sync. In one process, any use of the model counts as a sync."""
        with self._turn() as trainer:
            self._fused(trainer, "discard", "load state_dicts that you have copied").discard()
            self._is_synced = True

    def verify(self, *batch: Any) -> Verification:
        """Holds a step from the latest weights against PyTorch's own, and changes nothing.

        Dropout is off in both, since SoyBean draws other masks. Raises RunError if they differ by more than rounding.
        """
        with self._turn() as trainer, contextlib.ExitStack() as afterwards:
            if isinstance(trainer, Accumulator):
                # PyTorch makes the updates, so only the gradients are ours to check.
                optimizer = torch.optim.SGD(_optimizer.parameters_of(trainer.updates.optimizer))
                trainer = Trainer(trainer.model, optimizer, replace(trainer.options, trace=None), runs=True)
                afterwards.callback(trainer.state.drop)
            verification = verify(trainer, self._loss, self._whole(batch), lambda: _noise(trainer))
        if verification.verdict == "differs":
            raise RunError(str(verification))
        return verification

    def _whole(self, arguments: tuple[Any, ...]) -> Batch:
        trainer = self._trainer
        if torch.is_autocast_enabled(trainer.device.type):
            raise InputError("a step cannot run under autocast; pass precision='bf16' to parallelize in its place")
        batch = Batch.of(arguments)
        if any(x.is_meta for x in batch.tensors):
            raise InputError("a step cannot take a tensor on the meta device")
        if _native.ranks() > 1:
            batch = _ranks.whole_batch(batch, trainer.options.is_local)
            if self._is_synced:
                trainer.agree_on_buffers()
                self._is_synced = False
        return batch.on(trainer.device)
