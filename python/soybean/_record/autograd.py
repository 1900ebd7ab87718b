"""What a loss function says to autograd, which the engine stands in for."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch.utils.hooks import RemovableHandle

from soybean._catalogue import Entry
from soybean._record import stack
from soybean._record.deferred import Deferred, mapped, tensors_in
from soybean._record.reals import UNKNOWN
from soybean._record.tree import Variable
from soybean._trace.problems import Line, defined_at

if TYPE_CHECKING:
    from soybean._record.recorder import Recorder

Tensor = torch.Tensor

REFUSED = {
    **dict.fromkeys((Tensor.register_hook, Tensor.register_post_accumulate_grad_hook), "a hook on a tensor's gradient"),
    Tensor.retain_grad: "retain_grad, since no tensor gets a .grad",
}
BACKWARDS = {Tensor.backward, torch.autograd.backward, torch.autograd.grad}
FLAGS = {Tensor.requires_grad.__set__, Tensor.requires_grad_}
QUESTIONS = {Tensor.requires_grad.__get__, Tensor.grad_fn.__get__, Tensor.is_leaf.__get__}


class GradientNode:
    """The `grad_fn` of a deferred tensor, which has no graph behind it."""

    def __init__(self, autograd: Autograd) -> None:
        self._autograd = autograd

    def name(self) -> str:
        """PyTorch goes by it when it sets up a module's backward hooks. Those are refused, but the loss is to run
        on."""
        return "BackwardHookFunctionBackward"

    def register_hook(self, hook: Any) -> RemovableHandle:
        return self._autograd.refuse_hook("a backward hook, or a torch.autograd.Function")

    def __getattr__(self, name: str) -> Any:
        raise self._autograd.refusal(f"grad_fn.{name}, since there is no graph of PyTorch's")


class Autograd:
    FUNCTIONS = frozenset({torch._C._set_grad_enabled, *REFUSED, *BACKWARDS, *FLAGS, *QUESTIONS})

    def __init__(self, recorder: Recorder) -> None:
        #: The script's own gradient mode, which an autograd.Function turns off while its forward pass runs.
        self.is_wanted = torch.is_grad_enabled()
        self._recorder = recorder
        self._recording = recorder.recording
        # What that was outside each reentrant checkpoint that is running.
        self._outside: list[bool] = []
        # The parameters whose requires_grad the loss has set, and where.
        self._flagged: dict[Entry, Line | None] = {}

    def check_frozen(self) -> None:
        """PyTorch gives no gradient to a parameter that was frozen after its use."""
        frozen = [entry for entry in self._flagged if entry.variables and not entry.held.values().requires_grad]
        nodes = [node for node in self._recording.node.path() if node.records_gradient] if frozen else []
        used: list[Variable] = []
        mapped(used.append, [(node.args, node.kwargs) for node in nodes], Variable)
        for entry in frozen:
            if entry.variables[True] in used:
                self._recording.problems.add(f"freezing {entry.name} after the loss has used it", self._flagged[entry])

    def refusal(self, cause: str) -> Exception:
        self._recording.problems.add(cause, self._recording.line())
        return self._recording.problems.error()

    def refuse_hook(self, cause: str) -> RemovableHandle:
        self._recording.problems.add(cause, self._recording.line())
        return RemovableHandle(torch.nn.Module()._backward_hooks)

    def _requires_grad(self, x: torch.Tensor) -> bool:
        x = self._recorder.writing.stand_in(x)
        return self._recording.requires_grad(x._variable) if type(x) is Deferred else bool(x.requires_grad)

    def inside_function(self, function: Any, args: Any, kwargs: Any) -> Any:
        """For any call while a Function's forward pass may be running. Returns a result if it has made the call."""
        if torch.is_inference_mode_enabled() or not self.is_wanted:
            return None
        recorder, recording = self._recorder, self._recording
        if stack.checkpoint_turn(recording.outermost)[0]:
            if function is not Tensor.view_as:
                return None
            # A checkpoint's function has returned one of its arguments.
            with torch.enable_grad():
                return recorder.call(function, [recorder.writing.stand_in(x) for x in args], None)
        kind, variables = stack.running_function(recording.outermost)
        seen = tensors_in((args, kwargs, variables))
        # Where the Function cannot be told, neither can its arguments, and any of them may want a gradient.
        if kind is None or any(self._requires_grad(x) for x in seen if self._is_deferred(x)):
            if kind is None or kind.__name__ == "BackwardHookFunction":
                recording.problems.add("a backward hook, or a torch.autograd.Function", recording.line())
            else:
                recording.problems.add(
                    f"{kind.__name__}.apply, which uses a parameter or an output that is not among its arguments",
                    defined_at(kind),
                )
            # So that what comes before it is checked too.
            if recorder.is_ordinary(function):
                with torch.enable_grad():
                    return recorder.call(function, args, kwargs)
        return None

    def _is_deferred(self, x: torch.Tensor) -> bool:
        return self._recorder.is_deferred(x) or self._recorder.writing.is_target(x)

    def _set_mode(self, mode: bool) -> None:
        """A reentrant checkpoint's function is recorded as its second run would be: outside any Function, with
        gradients."""
        turn, given = (
            ("", ()) if torch.is_inference_mode_enabled() else stack.checkpoint_turn(self._recording.outermost)
        )
        if turn == "__enter__":
            self._outside.append(self.is_wanted)
            torch._C._set_fwd_grad_enabled(True)
            mode = self.is_wanted and any(self._requires_grad(x) for x in given if isinstance(x, Tensor))
        elif turn == "__exit__":
            self.is_wanted = self._outside.pop()
            torch._C._set_fwd_grad_enabled(False)
        if torch._C._is_fwd_grad_enabled():
            self.is_wanted = mode
        torch._C._set_grad_enabled(mode)

    def backward(
        self,
        tensors: Any,
        gradient: Any = None,
        retain_graph: Any = None,
        create_graph: bool = False,
        inputs: Any = None,
        grad_tensors: Any = None,
    ) -> None:
        if (run := self._recorder.owner) is None or run.depth:
            raise self.refusal("a backward pass inside the loss")
        run.backward(tensors, gradient if grad_tensors is None else grad_tensors, retain_graph, create_graph, inputs)

    def special(self, function: Any, args: Any, kwargs: Any) -> Any:
        if function is torch._C._set_grad_enabled:
            return self._set_mode(*args)
        recording, x = self._recording, args[0] if args else None
        if function in REFUSED or function in BACKWARDS:
            if not any(map(self._recorder.is_deferred, tensors_in((args, kwargs)))):
                return function(*args, **kwargs)
            if function in (Tensor.backward, torch.autograd.backward):
                return self.backward(*args, **kwargs)
            if function in BACKWARDS:
                raise self.refusal("torch.autograd.grad, a backward pass inside the loss")
            return self.refuse_hook(REFUSED[function])
        if type(x) is not Deferred:
            if function in FLAGS and (entry := recording.catalogue.find(x)) is not None:
                self._flagged[entry] = recording.line()
            elif (
                function in FLAGS
                and getattr(self._recorder.owner, "depth", False)
                and recording.origins[x] is not UNKNOWN
            ):
                recording.own_leaves.append(x)
            return function(*args, **kwargs)
        flag = recording.requires_grad(x._variable)
        if function in FLAGS:
            wanted = args[1] if len(args) > 1 else kwargs.get("requires_grad", True)
            if flag and not wanted and x._variable.requires_grad:
                raise RuntimeError("you can only change requires_grad flags of leaf variables; use .detach()")
            if wanted and not flag and (run := self._recorder.owner) is not None and not run.depth:
                recording.problems.add("requires_grad on a detached output, which would get no .grad", recording.line())
            recording.set_requires_grad(x._variable, wanted)
            return x if function is Tensor.requires_grad_ else None
        if function == Tensor.requires_grad.__get__:
            return flag
        is_computed = flag and x._variable.requires_grad
        return not is_computed if function == Tensor.is_leaf.__get__ else GradientNode(self) if is_computed else None
