"""The table of rules."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from soybean._trace.calls import Call

Read = TypeVar("Read", bound=Callable[..., Any])


class Rule(NamedTuple):
    # It takes the Reading, the op's first argument, and the others by their names in the op's schema. An argument
    # that it does not name leaves the call to PyTorch, as does an InputError.
    read: Callable[..., Any]
    # The arguments that stay PyTorch's own work where they can. Any other tensor arrives as a Value.
    hosts: tuple[str, ...]
    arguments: frozenset[str]


RULES: dict[str, Rule] = {}


def rule(*names: str, hosts: tuple[str, ...] = ()) -> Callable[[Read], Read]:
    """A name stands for all its overloads, and for the op in place."""

    def register(read: Read) -> Read:
        RULES.update(dict.fromkeys(names, Rule(read, hosts, frozenset(inspect.signature(read).parameters))))
        return read

    return register


def _plain(name: str) -> str:
    return name if name.startswith("__") else name.removesuffix("_")


def has_rule(name: str) -> bool:
    return _plain(name) in RULES


def rule_of(call: Call) -> Rule | None:
    return RULES.get(_plain(call.name))
