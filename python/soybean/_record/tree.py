"""Every recording that is kept, as a path in one tree. A step that goes down a known path makes nothing new."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from soybean._trace.problems import Line

# The key of a node that stands for a backward pass, which has had all the effects of the calls before it.
AFTER_BACKWARD = "after backward"
# For a call whose numbers keep changing.
MOST_SHORTCUTS = 8


class SampleAxis(NamedTuple):
    """Where a tensor has the samples: in which dimension, and behind how many repeats of them all within it."""

    dim: int
    before: int


@functools.lru_cache(maxsize=4096)
def _outline(shape: Any, strides: Any, dtype: Any, device: Any) -> tuple[Any, ...]:
    return shape, strides, None, None, dtype, torch.strided, device


@dataclass(eq=False, repr=False, slots=True)
class Variable:
    """One tensor object of the script's, or a number. A write in place gives it another value."""

    # A tensor of its shape, strides and type, without elements; None for a number.
    meta: Any
    device: Any = None
    requires_grad: bool = False
    # The name of a parameter or statistic that the engine holds.
    name: str = ""
    # For a real tensor or a number, its place among those that the recording was given.
    given: int = -1
    # For a real tensor: whether it comes from the batch or a random draw, and where it has the samples.
    varies: bool = False
    place: SampleAxis | None = None
    # For a view: the call that made it, and which of that one's results it is.
    view: tuple[Node, int] | None = None
    # The variable that first had its memory, and the same without passing a detach.
    root: Variable = field(init=False)
    base: Variable = field(init=False)
    # A bit for each held tensor that its value may depend on.
    sources: int = 0
    # The least `given` of the tensors from the batch that it depends on.
    first_given: float = math.inf
    # For a held tensor, the 16-bit type or the Nf4 in which the engine keeps it while it is frozen.
    stored: Any = None
    # For a held tensor, any other shape in which the engine keeps its elements.
    laid_as: tuple[int, ...] = ()
    # The first arguments of torch.Tensor._make_wrapper_subclass.
    outline: tuple[Any, ...] = field(init=False)

    def __post_init__(self) -> None:
        self.root = self.base = self
        meta = self.meta
        self.outline = () if meta is None else _outline(meta.shape, meta.stride(), meta.dtype, self.device)


class Shortcut(NamedTuple):
    """All that one call of Python's did to a recording, so that the same call need not be made again."""

    node: Node
    # The result, with a Variable for each new tensor and an Operand for each that was passed in.
    result: Any
    numbers: tuple[Any, ...]
    # The variables that it wrote to, each with whether that then requires a gradient.
    writes: tuple[tuple[Variable, bool], ...]


class Operand(NamedTuple):
    number: int


@dataclass(eq=False, repr=False, slots=True)
class Node:
    """One ATen call of a recording. With no `op`, it is the first use of a real tensor, or changes only a flag."""

    parent: Node | None = None
    key: Hashable = None
    op: Any = None
    # With variables in place of the tensors, and of the numbers that may change.
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    # The result as tensors without elements, and the variables of those that are new.
    meta: Any = None
    outputs: tuple[Variable, ...] = ()
    # The real tensors or numbers that it is the first to use.
    leaves: tuple[Variable, ...] = ()
    line: Line | None = None
    module: str = ""
    records_gradient: bool = True
    # Why it cannot be honoured, should the step need it.
    problem: str = ""
    children: dict[Hashable, Node] = field(default_factory=dict)
    shortcuts: dict[Hashable, Shortcut] = field(default_factory=dict)
    # What has been asked of the recordings that end here.
    queries: dict[Hashable, Any] = field(default_factory=dict)
    # For a loss and another variable here: whether that one keeps its history after the loss's backward pass.
    survivals: dict[tuple[Variable, Variable], bool] | None = None
    is_pruned: bool = False

    def add_shortcut(self, key: Hashable, shortcut: Shortcut) -> None:
        if len(self.shortcuts) == MOST_SHORTCUTS:
            del self.shortcuts[next(iter(self.shortcuts))]
        self.shortcuts[key] = shortcut

    def path(self) -> list[Node]:
        """From the first of a recording's nodes to this one."""
        nodes, node = [], self
        while node.parent is not None:
            nodes.append(node)
            node = node.parent
        return nodes[::-1]

    def since_backward(self) -> list[Node]:
        return list(itertools.takewhile(lambda node: node.key != AFTER_BACKWARD, reversed(self.path())))

    def prune(self) -> None:
        """Removes this node and those before it, as far as nothing else needs them."""
        node = self
        while node.parent is not None and not (node.is_pruned or node.children or node.queries):
            node.is_pruned = True
            node.shortcuts.clear()
            parent, node.parent = node.parent, None
            del parent.children[node.key]
            node = parent
