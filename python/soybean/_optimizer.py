"""Reads PyTorch's optimizer at each step, and keeps its state as PyTorch would have it."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy
import torch
from torch.optim import optimizer as optimizers

from soybean import _native, _ranks
from soybean._trace.division import ancestors, is_held
from soybean._trace.problems import Problems, is_users

if TYPE_CHECKING:
    from soybean._catalogue import Catalogue
    from soybean._state import State
    from soybean._trace.capture import Query

# The count of steps keys the masks of dropout. As an entry of the first group, it travels in the `state_dict`.
STEPS_KEY = "soybean_steps"
STATES = ((), ("momentum_buffer",), ("exp_avg", "exp_avg_sq"))
STATE_KEYS = (*STATES[1], *STATES[2])
# One parameter's numbers for one step.
SETTINGS: Any = numpy.dtype(dict[str, Any](_native.update_fields))


def _without_pytorchs_wrappers(step: Any) -> Any:
    return inspect.unwrap(step, stop=lambda each: not hasattr(each, "__code__") or is_users(each.__code__.co_filename))


def kind_of(optimizer: Any) -> Any:
    """SGD or Adam, of which AdamW is one; None for any other step."""
    step = _without_pytorchs_wrappers(getattr(type(optimizer), "step", kind_of))
    return next((kind for kind in (torch.optim.SGD, torch.optim.Adam) if step is inspect.unwrap(kind.step)), None)


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _is_ours(hook: Any) -> bool:
    return getattr(hook, "__module__", None) in ("soybean._trainer", "soybean._stepping")


def hooks_of(optimizer: torch.optim.Optimizer) -> list[Any]:
    own = (optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks)
    shared = (optimizers._global_optimizer_pre_hooks, optimizers._global_optimizer_post_hooks)
    return [hook for hooks in own + shared for hook in hooks.values() if not _is_ours(hook)]


def is_plain(optimizer: Any, may_be_patched: bool = False) -> bool:
    """Whether the engine's kernels do all that its `step` does, or with `may_be_patched` all that its class's does."""
    # A wrapper, as Accelerate's is, may have nothing else of an optimizer.
    if kind_of(optimizer) is None or "_optimizer_step_pre_hooks" not in vars(optimizer) or hooks_of(optimizer):
        return False
    # A scheduler wraps it to count the calls.
    own = vars(optimizer).get("step")
    if (
        own is not None
        and not may_be_patched
        and _without_pytorchs_wrappers(own) is not inspect.unwrap(kind_of(optimizer).step)
    ):
        return False
    parameters = parameters_of(optimizer)
    options = (
        group.get(option) for group in optimizer.param_groups for option in ("amsgrad", "maximize", "differentiable")
    )
    return not any(options) and len(set(map(id, parameters))) == len(parameters)


def check(optimizer: torch.optim.Optimizer, problems: Problems) -> None:
    parameters = parameters_of(optimizer)
    if len(parameters) > _native.most_trained:
        problems.add(f"an optimizer of {len(parameters)} tensors; the limit is {_native.most_trained}")


def moments_of(optimizer: torch.optim.Optimizer) -> int:
    if isinstance(optimizer, torch.optim.Adam):
        return 2
    return int(any(group.get("momentum") for group in optimizer.param_groups))


def _innermost(optimizer: Any) -> Any:
    """The optimizer inside any wrappers."""
    inner = next((x for x in vars(optimizer).values() if isinstance(x, torch.optim.Optimizer)), None)
    return optimizer if inner is None else _innermost(inner)


def runs_in_pytorch(optimizer: Any) -> bool:
    return not is_plain(_innermost(optimizer), may_be_patched=True)


def moments_in_engine(optimizer: Any) -> int:
    return 0 if runs_in_pytorch(optimizer) else moments_of(_innermost(optimizer))


def bytes_to_come(optimizers: Sequence[Any]) -> dict[int, int]:
    """By GPU, what PyTorch has yet to allocate. An optimizer that it runs itself needs the gradients there, and is
    taken to keep as much as Adam."""
    sizes: Counter[int] = Counter()
    for optimizer in optimizers:
        is_outside = runs_in_pytorch(optimizer)
        moments = 2 if is_outside else moments_in_engine(optimizer)
        for x in (x for x in parameters_of(optimizer) if x.is_cuda and x.requires_grad):
            sizes[x.device.index] += (moments * (not optimizer.state.get(x)) + is_outside) * x.nbytes
    return dict(sizes)


def steps_of(optimizer: Any) -> int:
    """A checkpoint of plain PyTorch's has only Adam's counts."""
    steps = optimizer.param_groups[0].get(STEPS_KEY)
    counts = (state.get("step", 0) for state in optimizer.state.values() if isinstance(state, Mapping))
    return int(max(counts, default=0) if steps is None else steps)


def device_of_count(parameter: torch.Tensor, group: Mapping[str, Any]) -> torch.device:
    """Where Adam keeps a parameter's count of updates."""
    return parameter.device if group.get("fused") or group.get("capturable") else torch.device("cpu")


def _numbers_of(group: Mapping[str, Any]) -> dict[str, float]:
    lr, decay = float(group["lr"]), float(group["weight_decay"])
    if "betas" in group:
        first, second = map(float, group["betas"])
        moments = {"gradient_weight": 1 - first, "square_weight": 1 - second, "eps": group["eps"]}
        return {"lr": lr, "weight_decay" if group["decoupled_weight_decay"] else "l2": decay, **moments}
    # With no momentum, Nesterov's update is the plain one.
    if not (momentum := float(group["momentum"])):
        return {"lr": lr, "l2": decay, "nesterov": 1}
    moments = {"gradient_weight": 1 - group["dampening"], "momentum": momentum, "nesterov": group["nesterov"]}
    return {"lr": lr, "l2": decay, **moments}


def _table_of(groups: Sequence[Mapping[str, Any]]) -> Any:
    table = numpy.zeros(len(groups), SETTINGS)
    table["gradient_scale"] = 1
    for row, group in zip(table, groups, strict=True):
        for name, number in _numbers_of(group).items():
            row[name] = number
    return table


def _require_sound_moments(name: str, state: State) -> None:
    """float16 rounds most of Adam's squares to zero, and a step would then divide by eps alone."""
    first, second = (state.held.get(f"{name}.{key}") for key in STATES[2])
    if first is None or second is None or state in second.current or second.is_stale or second.master is not None:
        return
    is_lost = second.values().dtype == torch.float16 and ((second.values() == 0) & (first.values() != 0)).any()
    if is_lost:
        raise _native.InputError(
            f"Adam's state for {name} has lost its small values in float16, and would ruin the weights. Resume with "
            "step.load, which keeps float32, or train a model of bfloat16 or float32 weights."
        )


@dataclass(frozen=True)
class Turn:
    """The optimizer's part in one step."""

    places: Mapping[str, int]
    # A row for each of its parameters.
    settings: Any
    # The names of the states that the step moves: those that PyTorch has, and with their places those that start at
    # zero.
    states: list[str]
    new_states: dict[str, int]
    # Adam's counts of updates, by place, where it has them.
    counts: dict[int, float]


class Updates:
    """An optimizer with certain parameters, each of which has a place in a step's settings."""

    def __init__(self, optimizer: torch.optim.Optimizer, catalogue: Catalogue, earlier: Updates | None = None) -> None:
        self.optimizer = optimizer
        self.moments = moments_of(optimizer)
        self.parameters = parameters_of(optimizer)
        entries = catalogue.entries
        self.places = {entries[id(p)].name: place for place, p in enumerate(self.parameters) if id(p) in entries}
        self._outline = self._present_outline()
        groups = optimizer.param_groups
        self._groups = numpy.repeat(range(len(groups)), [len(group["params"]) for group in groups])
        # As at the last sync: the count of steps, and by id each parameter that has trained since, with its state's
        # keys and Adam's count.
        self._steps_before: int | None = earlier._steps_before if earlier else None
        self._before: dict[int, tuple[torch.Tensor, set[str], float | None]] = earlier._before if earlier else {}

    def _present_outline(self) -> tuple[Any, ...]:
        return [list(map(id, group["params"])) for group in self.optimizer.param_groups], moments_of(self.optimizer)

    def is_current(self) -> bool:
        """Whether the optimizer has the same parameters and kind of state. Rates and other numbers may change
        freely."""
        return self._present_outline() == self._outline

    def group_of(self, place: int) -> dict[str, Any]:
        return self.optimizer.param_groups[self._groups[place]]  # type: ignore[no-any-return]

    def states_at(self, place: int) -> tuple[str, ...]:
        return () if self.moments == 1 and not self.group_of(place)["momentum"] else STATES[self.moments]

    @property
    def steps(self) -> int:
        return steps_of(self.optimizer)

    def why_nothing_trains(self, query: Query) -> str:
        assert query.loss is not None
        read = {call.key for call in ancestors([query.loss]) if is_held(call)}
        if not any(p.requires_grad for p in self.parameters):
            return "an optimizer whose parameters are all frozen"
        if not read:
            return "a loss that depends on none of the model's parameters"
        if read.isdisjoint(self.places):
            return "an optimizer that has none of the parameters that the loss reads"
        return "a loss whose gradient reaches no trained parameter"

    def turn(self, places: Mapping[str, int], state: State) -> Turn:
        """For a step that trains the parameters at `places`. It gives `state` the names of their states."""
        table = _table_of(self.optimizer.param_groups)[self._groups] if places else _table_of([])
        states, new_states, counters = [], {}, {}
        for name, place in places.items() if self.moments else ():
            parameter = self.parameters[place]
            own, keys = self.optimizer.state.get(parameter, {}), self.states_at(place)
            for key in STATES[self.moments]:
                full, x = f"{name}.{key}", own.get(key) if keys else None
                state.name(full, x)
                if x is None:
                    new_states.update({full: place} if keys else {})
                    continue
                states.append(full)
                if state not in state.held[full].current and x.shape != parameter.shape:
                    raise _native.InputError(
                        f"the optimizer's {full} has shape {list(x.shape)}, and not its parameter's"
                    )
            if self.moments == 2 and "exp_avg_sq" in own:
                _require_sound_moments(name, state)
            if "step" in own and self.moments == 2:
                counters[place] = own["step"]
        # Those of fused groups lie on the GPU.
        together = [x.to(next(iter(counters.values())).device) for x in counters.values()]
        counts = dict(zip(counters, torch.stack(together).tolist() if counters else (), strict=True))
        table["step"] = 1 if self.moments == 2 else 2
        table["step"][list(counts)] += list(counts.values())
        # A first buffer is the gradient itself. The engine would take any step 1 for that.
        table["gradient_weight"][list(new_states.values()) if self.moments == 1 else []] = 1
        rows = table.view(numpy.float32).reshape(-1, len(_native.update_fields))
        if _ranks.are_several():
            _ranks.require_same(
                "the optimizer's rates and settings", f"{_ranks.digest(table.tobytes())} at step {self.steps}"
            )
        if not numpy.isfinite(rows).all():
            raise _native.InputError("the optimizer's rates and other numbers must be finite")
        return Turn(places, rows, states, new_states, counts)

    def allocate(self, turn: Turn) -> dict[str, torch.Tensor]:
        """For the states that are new. It may fail, so it comes before the step."""
        likes = {name: self.parameters[place] for name, place in turn.new_states.items()}
        return {
            name: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device) for name, x in likes.items()
        }

    def count(self, turn: Turn, fresh: Mapping[str, torch.Tensor], state: State, steps: int | None = None) -> None:
        """After a step. States that are new get the `fresh` tensors, whose values are yet to be fetched."""
        optimizer, counters = self.optimizer, []
        if steps is not None:
            self._steps_before = steps - 1 if self._steps_before is None else self._steps_before
            optimizer.param_groups[0][STEPS_KEY] = steps
        for place in turn.places.values() if self.moments else ():
            parameter = self.parameters[place]
            if id(parameter) not in self._before:
                self._before[id(parameter)] = (
                    parameter,
                    set(optimizer.state.get(parameter, ())),
                    turn.counts.get(place),
                )
            if self.moments == 2:
                own = optimizer.state[parameter]
                if "step" not in own:
                    device = device_of_count(parameter, self.group_of(place))
                    own["step"] = torch.zeros((), dtype=torch.float32, device=device)
                counters.append(own["step"])
        if counters:
            torch._foreach_add_(counters, 1)
        for full, place in turn.new_states.items():
            optimizer.state[self.parameters[place]][full.rpartition(".")[2]] = fresh[full]
            state.name(full, fresh[full])
        # Schedulers warn if they are stepped before their optimizer.
        optimizer._opt_called = True

    def begin_anew(self) -> None:
        self._steps_before = None
        self._before.clear()

    def go_back(self) -> None:
        """To the counts of the last sync, and without the states that have been made since."""
        for parameter, keys, count in self._before.values():
            own = self.optimizer.state.get(parameter, {})
            for key in own.keys() & {"step", *STATE_KEYS} - keys:
                del own[key]
            if count is not None and "step" in own:
                own["step"].fill_(count)
            if not own:
                self.optimizer.state.pop(parameter, None)
        if self._steps_before is not None:
            self.optimizer.param_groups[0][STEPS_KEY] = self._steps_before
