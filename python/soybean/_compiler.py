"""Keeps the latest recordings, and what has been compiled for them."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from soybean import _ranks
from soybean._native import Mode
from soybean._packing.packer import Packer
from soybean._record.recording import Recording
from soybean._record.tree import Node, Variable
from soybean._trace.calls import Call, Flattener
from soybean._trace.capture import Capture, Occasion, Query, site_of
from soybean._trace.division import ancestors, is_held
from soybean._trace.problems import Problems

# Recordings are forgotten, the longest unused first, once there are over so many or they have so many calls together.
# That bounds their memory, at about 8 KiB a call.
MOST_QUESTIONS = 256
MOST_CALLS = 100_000


@dataclass(eq=False, repr=False)
class Question:
    """A query, with the variables that its calls stand for."""

    node: Node
    key: Hashable
    query: Query
    wanted: Sequence[Variable]
    known: Mapping[Variable, Call]
    # What the ranks compare.
    digest: str
    # The query as bytes, where the ranks compile a copy of it and not itself.
    as_sent: bytes = b""


class Compiler:
    def __init__(self, only_plans: bool, in_bf16: bool, forget: Callable[[Capture], None]) -> None:
        """`forget` is told of each capture that is dropped."""
        self.root = Node()
        #: The optimizer's place for each of its parameters.
        self.places: Mapping[str, int] = {}
        self.packer = Packer(self.forget_captures)
        self._options = {"only_plans": only_plans, "in_bf16": in_bf16}
        self._forget = forget
        self._questions: OrderedDict[Question, None] = OrderedDict()
        # The sites of the constants that have been seen to change, and are inputs from now on.
        self._changing: set[tuple[Any, ...]] = set()

    @staticmethod
    def key_of(recording: Recording, mode: Mode, wanted: Sequence[Variable], loss: Variable | None) -> Hashable:
        return mode, recording.samples, tuple(wanted), loss, () if loss else tuple(recording.known)

    def question(
        self, recording: Recording, mode: Mode, wanted: Sequence[Variable], loss: Variable | None, *, is_read: bool
    ) -> Question:
        key = self.key_of(recording, mode, wanted, loss)
        question: Question | None = recording.node.queries.get(key)
        if question is None:
            question = recording.node.queries[key] = self._ask(recording, key, mode, [*wanted], loss, is_read)
        self._questions[question] = None
        self._questions.move_to_end(question)
        return question

    def _ask(
        self,
        recording: Recording,
        key: Hashable,
        mode: Mode,
        wanted: list[Variable],
        loss: Variable | None,
        is_read: bool,
    ) -> Question:
        flat = Flattener(recording.node, self.places)
        known = {} if loss else {x: flat.value_of(x) for x in recording.known}
        if any(map(is_held, ancestors(map(flat.value_of, wanted), set(known.values())) - set(known.values()))):
            known = {}
            # A loss that reads one number is likely to read the others, which the same pass gives.
            scalars = [x for node in recording.node.path() if is_read for x in node.outputs if not x.meta.ndim]
            wanted = [*dict.fromkeys(wanted + [x for x in scalars if x not in recording.known])]
        calls = [flat.value_of(x) for x in wanted]
        query = Query(flat.calls, mode, calls, flat.value_of(loss) if loss else None, set(known.values()))
        outline = [(call.key, getattr(call.meta, "shape", None)) for call in (*flat.calls, *calls)]
        return Question(
            recording.node,
            key,
            query,
            wanted,
            known,
            _ranks.digest(f"{mode} {outline}") if _ranks.are_several() else "",
        )

    def capture(
        self, query: Query, occasion: Occasion, problems: Problems, has_engine: bool
    ) -> tuple[Capture, dict[str, torch.Tensor]]:
        """One that suits this step's values, with its inputs. Raises InputError, with any `problems` that there are."""
        for capture in [each for each in query.captures if each.has_engine == has_engine]:
            if changed := capture.host.changed_constants(occasion.value_of):
                self._changing.update(map(site_of, changed))
                query.captures.remove(capture)
                self._forget(capture)
            elif (inputs := capture.inputs(occasion)) is not None:
                problems.require_none()
                return capture, inputs
        capture = Capture(
            query,
            occasion,
            places=self.places,
            changing=self._changing,
            has_engine=has_engine,
            problems=problems,
            **self._options,
        )
        query.captures.append(capture)
        inputs = capture.inputs(occasion)
        assert inputs is not None
        return capture, inputs

    def _drop(self, question: Question) -> None:
        del self._questions[question], question.node.queries[question.key]
        question.node.prune()
        self.forget_captures(question.query)

    def forget_captures(self, query: Query) -> None:
        for capture in query.captures:
            self._forget(capture)

    def tidy(self, last: Node) -> None:
        """After a step, whose recording ended at `last`."""
        for question in list(last.queries.values()):
            # Where rows have many lengths, most shapes come only once.
            if not (question.query.captures or question.query.packed_steps > 1 or question.as_sent):
                self._drop(question)
        last.prune()
        calls = sum(len(question.query.calls) for question in self._questions)
        while len(self._questions) > MOST_QUESTIONS or (calls > MOST_CALLS and len(self._questions) > 8):
            oldest = next(iter(self._questions))
            calls -= len(oldest.query.calls)
            self._drop(oldest)

    def clear(self, in_bf16: bool = False) -> None:
        """Drops all that was compiled. A recording may be under way, so its nodes stay."""
        for question in self._questions:
            del question.node.queries[question.key]
            self.forget_captures(question.query)
        self._questions.clear()
        self.packer.clear()
        self._options["in_bf16"] |= in_bf16
        self.root = Node()
