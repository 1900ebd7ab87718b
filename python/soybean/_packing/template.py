"""A query's calls, in a form that is the same for batches of any size and length."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch

from soybean._blocks import ops
from soybean._packing.layout import POSITIONS, SAMPLES, Outline, outline_of, samples_in, shape_of, spans
from soybean._packing.tokens import ATTENTIONS, Real, Tokens
from soybean._record.deferred import mapped, tensors_in
from soybean._record.shapes import frozen
from soybean._record.tree import Operand, Variable
from soybean._rules.masks import MaskForm
from soybean._trace.calls import RESHAPES, Call, name_of
from soybean._trace.capture import Query
from soybean._trace.division import ancestors, is_held

aten = torch.ops.aten
# What is made for each step from its rows: an operand's tokens, the tokens' numbers in the whole batch, the places of
# those that count, and a mask's segments and keys.
TOKENS, NUMBERS, PLACES, SEGMENTS, KEYS = range(5)


class Made(NamedTuple):
    kind: int
    # A Real, the outline of the places, or the number of a mask.
    source: Any
    is_late: bool


class Sizes(NamedTuple):
    rows: int
    length: int
    # That of the rows after the last attention, which have only the tokens that count.
    late_length: int
    # By mask.
    forms: tuple[MaskForm, ...]


class _Step(NamedTuple):
    # It is like this one, if any.
    call: Call | None
    op: Any
    # With an Operand for each earlier step.
    args: Any
    kwargs: Any
    # For each tensor of its result, the outline and the type; or nothing, if that has no tokens.
    results: tuple[tuple[Outline, torch.dtype], ...]
    is_late: bool = False
    # The place of a real tensor or a number among those of a step.
    given: int = -1
    # For attention.
    mask: int = -1


@functools.lru_cache(maxsize=1024)
def _meta(outline: Outline, dtype: torch.dtype, rows: int, length: int) -> torch.Tensor:
    return torch.empty(shape_of(outline, rows, length), dtype=dtype, device="meta")


def _identity(x: torch.Tensor) -> Hashable:
    return x.data_ptr(), x.shape, x.stride(), x.dtype, x.device


class Template:
    """Real tensors that are the same memory in the step that it is made in, as each layer's view of the rotary tables
    is, become one input."""

    def __init__(self, query: Query, calls: Sequence[Call], tokens: Tokens, given: Sequence[Any]) -> None:
        self.tokens = tokens
        #: For each of a packed step's real tensors and numbers, the leaf that gives it as it is, or how it is made.
        self.inputs: list[Call | Made] = []
        #: Each with whether its attention is causal besides.
        self.masks: list[tuple[Call | None, bool]] = []
        #: The elements of the weights that each token is multiplied by, until the last attention and after it.
        self.work = [0, 0]
        self._mode, self._has_loss, self._given = query.mode, query.loss is not None, given
        self._steps: list[_Step] = []
        self._known: dict[Hashable, Operand] = {}
        self._firsts: dict[Hashable, Call] = {}
        self._twins: dict[int, int] = {}
        self._early = self._before_the_last_attention(calls)
        self._numbers: dict[Call, Operand] = {}
        for call in calls:
            if call.op is not None:
                self._numbers[call] = self._add_call(call)
        self._results = [self._operand(x) for x in (*query.wanted, *([query.loss] if query.loss else []))]
        #: It is equal for those that make the same queries.
        self.key: Hashable = query.mode, len(query.wanted), tuple(self._results), tuple(map(self._key_of, self._steps))
        del self._given, self._known, self._firsts, self._early, self._numbers

    def _before_the_last_attention(self, calls: Sequence[Call]) -> set[Call]:
        """All calls, unless the tokens that count can be picked out of each tensor that the later ones read."""
        layouts = self.tokens.layouts
        early = ancestors(self.tokens.attentions)
        for x in {x for call in calls if call not in early for x in call.inputs if x in early and x in layouts}:
            layout = layouts[x]
            is_plain = all(factors in ((SAMPLES,), (POSITIONS,)) for _, factors in layout.dims)
            if not (is_plain and isinstance(x.meta, torch.Tensor) and spans(layout, x.meta.shape)):
                return set(calls)
        return early

    @staticmethod
    def _key_of(step: _Step) -> Hashable:
        call, key = step.call, (step.op, frozen((step.args, step.kwargs)), *step[4:])
        if call is None or call.op is not None:
            return key, call and (call.needs_gradient, call.module, call.noise)
        assert call.leaf is not None
        if is_held(call):
            return call.leaf, call.needs_gradient
        return key, call.leaf.varies, call.meta is None or (call.meta.shape, call.meta.dtype, call.device)

    def _add(self, step: _Step) -> Operand:
        self._steps.append(step)
        return Operand(len(self._steps) - 1)

    def _first(self, leaf: Call) -> Call:
        assert leaf.leaf is not None
        first = self._firsts.setdefault(_identity(self._given[leaf.leaf.given]), leaf)
        if first is not leaf and first.leaf is not None:
            self._twins[leaf.leaf.given] = first.leaf.given
        return first

    def suits(self, given: Sequence[Any]) -> bool:
        """Whether another step's values are as this takes them to be."""
        return all(given[x.leaf.given] == 0 for x in self.tokens.zeros if x.leaf) and all(
            _identity(given[a]) == _identity(given[b]) for a, b in self._twins.items()
        )

    def _made(self, made: Made, outline: Outline, dtype: torch.dtype) -> Operand:
        if made not in self._known:
            self.inputs.append(made)
            step = _Step(None, None, (), {}, ((outline, dtype),), made.is_late, len(self.inputs) - 1)
            self._known[made] = self._add(step)
        return self._known[made]

    def _for_each_token(self, kind: int, source: Any, is_late: bool, dtype: torch.dtype = torch.long) -> Operand:
        return self._made(Made(kind, source, is_late), ((SAMPLES,), (POSITIONS,)), dtype)

    def _real(self, real: Real, is_late: bool) -> Operand:
        made = Made(TOKENS, real._replace(leaf=self._first(real.leaf)), is_late)
        return self._made(made, outline_of(real.layout, real.leaf.meta.shape), real.leaf.meta.dtype)

    def _operand(self, x: Call) -> Operand:
        if x not in self._numbers:
            self.inputs += [] if is_held(x) else [x]
            self._numbers[x] = self._add(_Step(x, None, (), {}, (), given=-1 if is_held(x) else len(self.inputs) - 1))
        return self._numbers[x]

    def _counted(self, x: Call, reader: Call) -> Operand:
        """The tokens of an early tensor that count."""
        if (x, PLACES) not in self._known:
            layout = self.tokens.layouts[x]
            outline = outline_of(layout, x.meta.shape)
            narrow = tuple(1 if isinstance(size, int) else size for size in outline)
            args = (
                self._numbers[x],
                self._made(Made(PLACES, narrow, True), narrow, torch.long),
                layout.dim_of(POSITIONS),
            )
            like = Call("", x.op, "", (), {}, x.meta, [], reader.module, reader.line, x.needs_gradient, device=x.device)
            step = _Step(like, aten.take_along_dim.default, args, {}, ((outline, x.meta.dtype),), True)
            self._known[x, PLACES] = self._add(step)
        return self._known[x, PLACES]

    def _add_call(self, call: Call) -> Operand:
        tokens, is_late = self.tokens, call not in self._early

        def operand(x: Call) -> Operand:
            if (real := tokens.reals.get((call, x))) is not None:
                return self._real(real, is_late)
            return self._counted(x, call) if is_late and x in self._early and x in tokens.layouts else self._operand(x)

        def as_it_is(results: Any = (), is_late: bool = False) -> Operand:
            args, kwargs = mapped(operand, (call.args, call.kwargs), Call)
            return self._add(_Step(call, call.op, args, kwargs, results, is_late))

        if (layout := tokens.layouts.get(call)) is None:
            return as_it_is()
        if call in tokens.aliases:
            return operand(tokens.aliases[call])
        results = tuple((outline_of(layout, y.shape), y.dtype) for y in tensors_in(call.meta))
        name = call.name.removesuffix("_")
        if name in RESHAPES or name == "expand":
            op = aten.expand.default if name == "expand" else aten.reshape.default
            return self._add(_Step(call, op, (operand(call.args[0]),), {}, results, is_late))
        if name in ATTENTIONS:
            return self._add_attention(call, results)
        if call.drops:
            args = operand(call.args[0]), call.args[1], self._for_each_token(NUMBERS, None, is_late)
            return self._add(_Step(call, ops.dropout_of_rows, args, {}, results, is_late))
        if name in ("linear", "addmm", "matmul", "mm"):
            self.work[is_late] += call.args[1 + (name == "addmm")].meta.numel()
        return as_it_is(results, is_late)

    def _add_attention(self, call: Call, results: Any) -> Operand:
        named = call.arguments()
        mask = named.get("attn_mask") and self._first(named["attn_mask"]), bool(named.get("is_causal"))
        self.masks += [] if mask in self.masks else [mask]
        number, scale = self.masks.index(mask), named.get("scale")
        args = (
            *map(self._operand, call.args[:3]),
            self._for_each_token(SEGMENTS, number, False),
            self._for_each_token(KEYS, number, False, torch.bool),
            call.args[0].meta.shape[-1] ** -0.5 if scale is None else scale,
            named.get("cap", 0.0),
            named.get("sinks") and self._operand(named["sinks"]),
        )
        return self._add(_Step(call, ops.packed_attention, args, {}, results, mask=number))

    def query_for(self, sizes: Sizes, device: torch.device) -> Query:
        calls: list[Call] = []
        for step in self._steps:
            calls.append(self._call_for(step, calls, sizes, device))
        results = [calls[x.number] for x in self._results]
        loss = results.pop() if self._has_loss else None
        return Query(list(dict.fromkeys(calls)), self._mode, results, loss, is_packed=True)

    @staticmethod
    def _call_for(step: _Step, calls: Sequence[Call], sizes: Sizes, device: torch.device) -> Call:
        like, length = step.call, sizes.late_length if step.is_late else sizes.length
        metas = [_meta(outline, dtype, sizes.rows, length) for outline, dtype in step.results]
        if like is None:
            place = samples_in(step.results[0][0], length)
            leaf = Variable(metas[0], device, given=step.given, varies=True, place=place)
            return Call(f"input {step.given}", None, "", (), {}, metas[0], [], leaf=leaf, device=device)
        if like.leaf is not None and step.given < 0:
            return like
        if like.leaf is not None:
            leaf = Variable(like.meta, like.device, given=step.given, varies=like.leaf.varies)
            key = f"input {step.given}"
            return Call(key, None, "", (), {}, like.meta, [], like.module, like.line, leaf=leaf, device=like.device)
        args, kwargs = mapped(lambda x: calls[x.number], (step.args, step.kwargs), Operand)
        if step.op is aten.take_along_dim.default and length == sizes.length:
            return args[0]  # type: ignore[no-any-return]
        if metas and step.op in (aten.reshape.default, aten.expand.default):
            args += (list(metas[0].shape),)
        if step.mask >= 0:
            form = sizes.forms[step.mask]
            args = (*args[:4], args[4] if form.hides_keys else None, form.is_causal, form.window, *args[5:])
        inputs: list[Call] = []
        mapped(inputs.append, (args, kwargs), Call)
        meta = like.meta if not metas else metas[0] if isinstance(like.meta, torch.Tensor) else metas
        name = name_of(step.op)
        call = Call(f"{name} {len(calls)}", step.op, name, args, kwargs, meta, inputs, like.module, like.line)
        call.needs_gradient, call.device = like.needs_gradient, like.device
        call.noise = like.noise if step.mask < 0 else ""
        return call
