"""The table of rules."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

Read = TypeVar("Read", bound=Callable[..., Any])


class Rule(NamedTuple):
    # It takes the Reading, the op's first argument, and the others by their names in the op's schema. An argument
    # that it does not name is refused.
    read: Callable[..., Any]
    # The arguments that stay PyTorch's own work where they can. Any other tensor arrives as a Value.
    hosts: tuple[str, ...] = ()


RULES: dict[str, Rule] = {}


def rule(*names: str, hosts: tuple[str, ...] = ()) -> Callable[[Read], Read]:
    """A name stands for all its overloads, and for the op in place."""

    def register(read: Read) -> Read:
        RULES.update(dict.fromkeys(names, Rule(read, hosts)))
        return read

    return register
