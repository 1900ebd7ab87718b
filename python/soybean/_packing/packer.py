"""Gives a step a query for its packed tokens, which steps of other lengths share."""

from __future__ import annotations

import functools
import operator
import weakref
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from soybean._packing.layout import Unpackable, by_token, laid_out, outline_of
from soybean._packing.rows import Rows, Sight, counted_in, rows_for, segments_in, spans_needed
from soybean._packing.template import NUMBERS, PLACES, SEGMENTS, TOKENS, Made, Sizes, Template
from soybean._packing.tokens import Real, Tokens
from soybean._rules.masks import MaskForm, form_of, seen_keys, segments_of
from soybean._trace.calls import Call
from soybean._trace.capture import Occasion, Query
from soybean._trace.division import ancestors, is_empty

MOST_QUERIES = 64
# A shape that has come so often is worth a program of its own, unless packing leaves less than this of its work.
OFTEN, MOST_LEFT = 3, 0.95


def _value(leaf: Call, given: Sequence[Any]) -> Any:
    assert leaf.leaf is not None
    return given[leaf.leaf.given]


def _counts(tokens: Tokens, given: Sequence[Any]) -> torch.Tensor:
    """[samples, positions]"""

    def is_live(real: Real) -> torch.Tensor:
        flags = by_token(_value(real.leaf, given) != real.dead, real.layout).cpu()
        sides = real.layout.start, tokens.length - real.layout.start - real.layout.length
        return torch.nn.functional.pad(flags.reshape(*flags.shape[:2], -1).any(2), sides)

    return functools.reduce(operator.or_, (functools.reduce(operator.and_, map(is_live, each)) for each in tokens.sums))


def _sight(tokens: Tokens, mask: torch.Tensor | None, is_causal: bool) -> Sight:
    shape = tokens.samples, tokens.length
    form = MaskForm(False) if mask is None else form_of(mask, tokens.length, tokens.length, has_sinks=False)
    if form is None:
        raise Unpackable
    one = torch.ones((), dtype=torch.long, device="cpu")
    keys = seen_keys(mask).cpu() if mask is not None and form.hides_keys else one.bool()
    segments = segments_of(mask).cpu() if mask is not None and form.has_segments else one
    return Sight(form._replace(is_causal=is_causal or form.is_causal), keys.expand(shape), segments.expand(shape))


def _tokens_of(real: Real, given: Sequence[Any], rows: Rows) -> torch.Tensor:
    x, layout = _value(real.leaf, given), real.layout
    positions = rows.positions - layout.start
    found = by_token(x, layout)[rows.samples, positions.clamp(0, layout.length - 1)]
    if real.dead is not None:
        found[~rows.is_used | (positions < 0) | (positions >= layout.length)] = real.dead
    return laid_out(found, outline_of(layout, x.shape))


class _Step:
    """The rows of one. Raises Unpackable."""

    def __init__(self, template: Template, given: Sequence[Any], parts: int, most: int) -> None:
        self._template, self._given = template, given
        tokens = template.tokens
        if not template.suits(given) or not (counts := _counts(tokens, given)).any():
            raise Unpackable
        self._sights = [_sight(tokens, mask and _value(mask, given), is_causal) for mask, is_causal in template.masks]
        if (rows := rows_for(spans_needed(counts, self._sights), min(parts, tokens.samples), most)) is None:
            raise Unpackable
        self._late, self._places = counted_in(rows, counts) or (rows, rows.positions)
        self._early = rows
        self._keys = [sight.keys[rows.samples, rows.positions] | ~rows.is_used for sight in self._sights]
        forms = (
            sight.form._replace(hides_keys=not keys.all(), has_segments=True)
            for sight, keys in zip(self._sights, self._keys, strict=True)
        )
        count, length = rows.samples.shape
        self.sizes = Sizes(count, length, self._late.samples.shape[1], tuple(forms))

    def share_left(self) -> float:
        """Of the work."""
        (early, late), tokens, sizes = self._template.work, self._template.tokens, self.sizes
        per_row = (early * sizes.length + late * sizes.late_length) / (early + late) if early + late else sizes.length
        return sizes.rows * per_row / (tokens.samples * tokens.length)

    def made(self, source: Made) -> torch.Tensor:
        rows = self._late if source.is_late else self._early
        if source.kind == TOKENS:
            return _tokens_of(source.source, self._given, rows)
        if source.kind == NUMBERS:
            return rows.samples * self._template.tokens.length + rows.positions
        if source.kind == PLACES:
            ones = [1] * sum(isinstance(size, int) for size in source.source)
            return laid_out(self._places.view(*self._places.shape, *ones), source.source)
        return segments_in(rows, self._sights[source.source]) if source.kind == SEGMENTS else self._keys[source.source]


class Packer:
    def __init__(self, forget: Callable[[Query], None]) -> None:
        """`forget` is told of each packed query that is dropped."""
        self._forget = forget
        # By query, its template and the number of that one's key; None if it cannot be packed.
        self._templates: weakref.WeakKeyDictionary[Query, tuple[Template, int] | None] = weakref.WeakKeyDictionary()
        self._numbers: dict[Hashable, int] = {}
        # By that number and the batch's shape, how many have been packed.
        self._steps: Counter[tuple[int, int, int]] = Counter()
        # None for one that the engine has refused.
        self._queries: OrderedDict[Hashable, Query | None] = OrderedDict()
        # By whether it trains, the most tokens that a step has had without packing, and so that are known to fit.
        self._most = {False: 0, True: 0}

    def clear(self) -> None:
        self._keep_latest(0)
        self._templates.clear()
        self._numbers.clear()
        self._steps.clear()

    def _keep_latest(self, count: int) -> None:
        while len(self._queries) > count:
            if (query := self._queries.popitem(last=False)[1]) is not None:
                self._forget(query)

    def _template_of(self, query: Query, occasion: Occasion) -> tuple[Template, int] | None:
        if query not in self._templates:
            self._templates[query] = None
            results = [*query.wanted, *([query.loss] if query.loss else [])]
            empty = set(filter(is_empty, query.calls))
            live = ancestors(results, empty) - empty
            calls = [call for call in query.calls if call in live]
            try:
                if query.known or not empty.isdisjoint(results) or any(call.moves_statistics for call in query.calls):
                    raise Unpackable
                template = Template(query, calls, Tokens(calls, results, occasion.samples), occasion.given)
            except Unpackable:
                return None
            if len(self._numbers) >= MOST_QUERIES:
                self.clear()
            self._templates[query] = template, self._numbers.setdefault(template.key, len(self._numbers))
            template.key = ()
        return self._templates[query]

    def note_unpacked(self, query: Query, occasion: Occasion) -> None:
        if (found := self._template_of(query, occasion)) is not None:
            trains, tokens = query.loss is not None, found[0].tokens
            self._most[trains] = max(self._most[trains], tokens.samples * tokens.length)

    def packed(self, query: Query, occasion: Occasion, parts: int) -> tuple[Query, Occasion] | None:
        """For a plan that cuts a batch into so many `parts`. None where the step is to run as it is."""
        if (found := self._template_of(query, occasion)) is None:
            return None
        template, number = found
        try:
            step = _Step(template, occasion.given, parts, max(self._most[True], self._most[query.loss is not None]))
        except Unpackable:
            return None
        shape = number, template.tokens.samples, template.tokens.length
        if step.share_left() > MOST_LEFT and (query.captures or self._steps[shape] >= OFTEN):
            return None
        key = number, step.sizes
        if key not in self._queries:
            self._keep_latest(MOST_QUERIES - 1)
            self._queries[key] = template.query_for(step.sizes, occasion.device)
        self._queries.move_to_end(key)
        if (packed := self._queries[key]) is None:
            return None
        self._steps[shape] += 1
        query.packed_steps = self._steps[shape]
        given = [
            _value(x, occasion.given) if isinstance(x, Call) else step.made(x).to(occasion.device)
            for x in template.inputs
        ]
        return packed, Occasion(step.sizes.rows, occasion.device, given)

    def refuse(self, packed: Query) -> None:
        """The steps that would have it run as they are from now on."""
        self._forget(packed)
        self._queries.update({key: None for key, query in self._queries.items() if query is packed})
