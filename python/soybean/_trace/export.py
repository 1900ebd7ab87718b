"""Runs torch.export on a loss function, and notices what its graph leaves out."""

from __future__ import annotations

import contextlib
import functools
import inspect
import linecache
import logging
import traceback
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from soybean._batch import Batch
from soybean._trace.calls import LINE_KEY
from soybean._trace.effects import Assignments, refusing_draws, tensors_in
from soybean._trace.problems import Problems, defined_at
from soybean._watch import Watch

Loss = Callable[..., torch.Tensor]

LIBRARY_FOLDERS = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[1]}/", "<eval_with_key>")
# Their hooks set a weight or a flag, which the trace sees.
TRACED_PACKAGES = {"torch", "transformers", "peft"}


def _users_line(frames: Iterable[tuple[FrameType, int]]) -> str:
    """The first of them, from the innermost, that is neither PyTorch's nor ours."""
    for frame, number in frames:
        file = frame.f_code.co_filename
        if not file.startswith(LIBRARY_FOLDERS):
            text = linecache.getline(file, number).strip()
            return f"{file}:{number}" + (f": {text}" if text else "")
    return ""


class _Observer(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Notes the line of each call. An export's own notes leave out functions that are not called forward."""

    def __init__(self, problems: Problems) -> None:
        super().__init__()
        self.problems = problems
        # By their ids, the tensors that went into others.
        self.read: dict[int, torch.Tensor] = {}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        line = _users_line(traceback.walk_stack(inspect.currentframe()))
        if function is torch.Tensor.register_hook:
            self.problems.add("a hook on a tensor's gradient", line)
        with torch.fx.traceback.preserve_node_meta(), torch.fx.traceback.annotate({LINE_KEY: line}):
            result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.read.update((id(x), x) for x in tensors_in((args, kwargs)))
        if isinstance((kwargs or {}).get("generator"), torch.Generator):
            self.problems.add("a torch.Generator; leave it out, and give parallelize a seed", line)
            raise self.problems.error()
        return result


def _check_backward(loss: torch.Tensor, problems: Problems) -> None:
    """An export keeps only the forward pass of an autograd.Function."""
    pending, seen = [loss.grad_fn], set()
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        function = getattr(node, "_forward_cls", None)
        # A module's backward hook has been named already.
        if function is not None and function.__name__ != "BackwardHookFunction":
            problems.add(f"{function.__name__}, which has a backward of its own", defined_at(function))
        pending.extend(earlier for earlier, _ in node.next_functions)


class _Traced(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: torch.nn.Module, run: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        self.model = model
        self.run = run

    def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
        return self.run(*tensors)


@contextlib.contextmanager
def _watching_hooks(model: torch.nn.Module, problems: Problems) -> Iterator[None]:
    """A forward hook's result is traced. One that gives none is there for an effect, which no step would have."""

    def watched(hook: Callable[..., Any], name: str) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            result = hook(*args, **kwargs)
            if result is None:
                problems.add(f"a forward hook on {name or 'the model'} that returns nothing", defined_at(hook))
            return result

        return call

    originals = [
        (hooks, key, hook, name)
        for name, module in model.named_modules()
        for hooks in (module._forward_hooks, module._forward_pre_hooks)
        for key, hook in hooks.items()
        if getattr(inspect.getmodule(hook), "__name__", "").split(".")[0] not in TRACED_PACKAGES
    ]
    try:
        for hooks, key, hook, name in originals:
            hooks[key] = watched(hook, name)
        yield
    finally:
        for hooks, key, hook, _ in originals:
            hooks[key] = hook


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """A failed export logs pages of its own workings."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with contextlib.redirect_stderr(None):
            yield
    finally:
        logging.disable(before)


def _cause_of(error: Exception) -> str:
    kind, text = type(error).__name__, str(error).strip().partition("\n")[0]
    if "DataDependent" in kind:
        return "a branch or a size that depends on a tensor's values"
    if "fake tensor" in text:
        return "a tensor that autograd does not follow, as from .data or torch.autograd.grad; use .detach() for .data"
    return f"code that fails ({kind}: {text})"


def export(
    model: torch.nn.Module, loss: Loss, batch: Batch, device: torch.device, problems: Problems, watch: Watch
) -> torch.export.ExportedProgram:
    """Raises InputError, with all the problems so far, if there is no graph."""

    numbers = [watch.values()]
    stores_tensors = False

    def compute(tensors: Iterable[torch.Tensor]) -> Any:
        nonlocal stores_tensors
        assignments = Assignments(watch)
        with _Observer(problems) as observer, refusing_draws(loss, problems):
            value = loss(model, *batch.arguments(tensors))
        stores_tensors |= assignments.store_tensors()
        for name in sorted(assignments.carried(observer.read)):
            problems.add(f"a change to {name} in the forward pass", defined_at(loss))
        return value

    def run(*tensors: torch.Tensor, passes: int = 1) -> torch.Tensor:
        assignments = Assignments(watch)
        try:
            *_, value = (compute(tensors) for _ in range(passes))
        finally:
            assignments.undo()
        numbers.append(watch.values())
        if not isinstance(value, torch.Tensor) or value.numel() != 1:
            found = f"shape {list(value.shape)}" if isinstance(value, torch.Tensor) else type(value).__name__
            problems.add(f"a loss function that returns {found}, and not a tensor of one number", defined_at(loss))
            raise problems.error()
        _check_backward(value, problems)
        return value

    # An export replaces the modules' lists and dicts with copies.
    exports_own = Assignments(watch)
    try:
        with torch.inference_mode(False), torch.enable_grad(), _watching_hooks(model, problems), _quiet():
            # One tensor that is given twice would be one input.
            tensors = tuple(torch.empty(x.shape, dtype=x.dtype, device=device) for x in batch.tensors)
            program = torch.export.export(_Traced(model, run), tensors, strict=False)
            if changed := watch.differences(*numbers):
                # Setting an attribute is harmless if a second pass changes nothing more, and computes the same.
                watch.assign(numbers[1])
                again = torch.export.export(_Traced(model, run), tensors, strict=False)
                if numbers[2] != numbers[1] or again.graph_module.code != program.graph_module.code:
                    watch.assign(numbers[0])
                    problems.add(f"a forward pass that changes {' and '.join(changed)}, which it would do only once")
            if stores_tensors:
                # That is harmless too, unless the next pass reads them and stores others.
                torch.export.export(_Traced(model, functools.partial(run, passes=2)), tensors, strict=False)
            return program
    except Exception as error:
        if problems.has_raised:
            raise
        problems.add(_cause_of(error), _users_line(reversed(list(traceback.walk_tb(error.__traceback__)))))
        raise problems.error() from error
    finally:
        exports_own.undo()
