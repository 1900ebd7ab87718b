"""Lets the later blocks of a model skip PyTorch's dispatch, in a step whose recording is new.

Most calls of Python's come to one ATen call, or to none. Within one step, a call that is like an earlier one in all but
its tensors' identities comes to the same.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, cast

import torch

from soybean._record.deferred import mapped
from soybean._record.recording import Recording
from soybean._record.shapes import Outcome
from soybean._record.tree import Node, Operand, Shortcut, Variable
from soybean._trace.calls import name_of


def likeness_of(key: Sequence[Any], recording: Recording) -> tuple[Hashable, list[Variable]]:
    """A call's key with the traits of its variables in their places, and those variables."""
    likeness, variables = [recording.catalogue.widens, *key], []
    for place, x in enumerate(key, 1):
        if type(x) is Variable:
            variables.append(x)
            likeness[place] = x.outline, x.given < 0, x.stored, recording.requires_grad(x), variables.index(x)
    return tuple(likeness), variables


class Pattern(NamedTuple):
    # The first call's node; None if it only gave back an operand.
    node: Node | None
    # The places among that node's arguments of the call's tensors, each with its number; and of the node's numbers.
    tensors: tuple[tuple[int, int], ...]
    numbers: tuple[int, ...]
    first: Shortcut

    @staticmethod
    def of(start: Node, first: Shortcut, variables: Sequence[Variable]) -> Pattern | None:
        """For a call that went from `start` to the end of a shortcut; None unless that is simple."""
        node = first.node
        if node is start:
            return Pattern(None, (), (), first) if type(first.result) is Operand else None
        is_plain = isinstance(node.op, torch._ops.OpOverload) and not first.writes
        # A batch norm's arguments depend on the checkpoints around it.
        if node.parent is not start or not is_plain or name_of(node.op) == "batch_norm":
            return None
        if type(first.result) is not Variable or node.outputs != (first.result,):
            return None
        used: list[Variable] = []
        mapped(used.append, (node.args, node.kwargs), Variable)
        places = [place for place, x in enumerate(node.args) if type(x) is Variable]
        if len(places) != len(used) or not {*used} <= {*variables, *node.leaves}:
            return None
        tensors = tuple((place, variables.index(x)) for place in places if (x := node.args[place]) in variables)
        return Pattern(node, tensors, tuple(place for place in places if node.args[place] in node.leaves), first)

    def shortcut_for(self, variables: Sequence[Variable], recording: Recording) -> Shortcut:
        """From the recording's last node. It adds the next, if that is new."""
        like, start = self.node, recording.node
        if like is None:
            return self.first._replace(node=start)
        op, records_gradient, (positional, named), *types = cast(tuple[Any, ...], like.key)
        args, outline = list(like.args), list(positional)
        for place, number in self.tensors:
            args[place] = outline[place] = variables[number]
        leaves = tuple([Variable(None, given=len(recording.given) + i) for i in range(len(self.numbers))])
        for place, leaf in zip(self.numbers, leaves, strict=True):
            args[place] = leaf
        key = (op, records_gradient, (tuple(outline), named), *types)
        if (node := start.children.get(key)) is None:
            outcome = Outcome(like.meta, ((False, like.outputs[0].view is not None),))
            inputs = [variables[number] for _, number in self.tensors]
            node = recording.add(key, tuple(args), like.kwargs, leaves, inputs, outcome)
        return Shortcut(node, node.outputs[0], self.first.numbers, ())
