"""A model that goes on being called as it was, and whose forward and backward passes the engine makes."""

from __future__ import annotations

import os
import types
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from soybean import _native, _ranks, _stepping
from soybean._accumulator import Accumulator
from soybean._batch import Batch
from soybean._engine import Options
from soybean._live import plainly, this_thread
from soybean._local import Exchange
from soybean._native import InputError, Mode
from soybean._open_run import OpenRun, open_run
from soybean._plan import Plan
from soybean._record import stack
from soybean._run import uncompiled


def _is_generating() -> bool:
    return not torch.is_grad_enabled() and any(frame.f_code.co_name == "generate" for frame in stack.frames(None))


def _batch_of(args: Any, kwargs: Any) -> Batch:
    with torch._C.DisableTorchFunction():
        try:
            return Batch.of([args, kwargs])
        except InputError:
            return Batch.of([torch.empty(1)])


class Prepared:
    """It takes the place that `Module.compile` would, so a copy or a pickle of the model is an ordinary one."""

    def __init__(self, model: torch.nn.Module, optimizers: Sequence[Any], options: Options) -> None:
        self.model = model
        # Other prepared models join it when they take part in the same backward pass.
        self._everyone = type(type(model).__name__, (torch.nn.Module,), {})()
        self._everyone._modules[""] = model
        self.trainer = Accumulator(
            self._everyone, optimizers, replace(options, is_prepared=True), runs=True, trains_all=True
        )
        self.trainer.catalogue.adopts = True
        self._follows_autocast = options.precision is None
        self._exchange = Exchange(self.trainer.compiler) if options.is_local and _ranks.are_several() else None
        self._process = os.getpid()
        self.trainer.agree_on_start()
        _stepping.install()

        @torch._disable_dynamo  # type: ignore[untyped-decorator]
        def call(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return self._call(module, args, kwargs)

        call.prepared = self
        for module in (model, *model.children()):
            module._compiled_call_impl = types.MethodType(call, module)

    @staticmethod
    def of(model: Any) -> Prepared | None:
        call = getattr(getattr(model, "_orig_mod", model), "_compiled_call_impl", None)
        prepared: Prepared | None = getattr(call, "prepared", None)
        return prepared

    def _follow_autocast(self) -> None:
        """Accelerate turns it on inside the forward pass."""
        trainer = self.trainer
        is_on = torch.is_autocast_enabled(trainer.device.type) or hasattr(self.model, "_original_forward")
        if self._follows_autocast and torch.is_grad_enabled() and (is_on or trainer.saw_autocast):
            self._follows_autocast = False
            is_able = _native.multiplies_bfloat16(trainer.options.settings(True))
            if trainer.options.precision != "bf16" and not _ranks.union(set() if is_able else {"no"}):
                trainer.switch_to_bf16()

    def _join(self, run: OpenRun) -> None:
        modules = run.trainer.model._modules
        if all(module is not self.model for module in modules.values()):
            if self.trainer.options.quantize is not None:
                raise InputError("a model with quantize= must be the first that a step calls")
            modules[f"model {len(modules) + 1}"] = self.model
            run.trainer.catalogue.scan()

    def _call(self, module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
        run = open_run()
        is_in_loss = this_thread.recorder is not None and this_thread.recorder.owner is None
        if (
            is_in_loss
            or (run is not None and run.depth and run.trainer is self.trainer)
            or self._process != os.getpid()
        ):
            return module._call_impl(*args, **kwargs)
        if run is not None and not run.depth and run.is_over():
            run.finish()
            run = None
        if run is None and (_is_generating() or torch.jit.is_tracing() or torch.compiler.is_exporting()):
            return module._call_impl(*args, **kwargs)
        batch, is_first = _batch_of(args, kwargs), run is None
        if run is None:
            self._follow_autocast()
            run = OpenRun(
                self.trainer, batch, Mode.TRAINING if torch.is_grad_enabled() else Mode.EVALUATION, self._exchange
            )
        self._join(run)
        if not module.training and not is_first:
            run.move_statistics()
        run.begin_call(batch)
        run.depth += 1
        try:
            with uncompiled(), run.trainer.catalogue.as_recorded(this_thread.recorder.matrix_of):
                result = module._call_impl(*args, **kwargs)
        except BaseException as error:
            if is_first:
                run.close(error)
            raise
        finally:
            run.depth -= 1
        if is_first and not torch.is_grad_enabled():
            run.finish()
        return result

    def sync(self) -> None:
        if (run := open_run()) is not None and run.is_over():
            run.finish()
        self.trainer.sync(defers=True)

    def end(self) -> None:
        """Before the model is prepared again."""
        self.trainer.sync()
        self.trainer.engine.close(keeps_plan=False)

    def plan(self) -> Plan:
        with self.trainer.state.turn(), plainly():
            if (session := self.trainer.engine.session()) is None:
                raise InputError(
                    "a prepared model is planned at its first backward pass, or its first call under no_grad"
                )
            return Plan(session, self.trainer)
