"""Lets every rank run each rank's recording in turn, where each has called a prepared model on a batch of its own."""

from __future__ import annotations

import hashlib
import io
import operator
import pickle
from collections import OrderedDict
from dataclasses import replace
from typing import Any

import torch

from soybean import _native
from soybean._compiler import Compiler, Question
from soybean._trace.capture import Occasion, Query

MOST_QUERIES = 128


class _Pickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, torch._ops.OpOverload):
            return "op", f"{value.namespace}.{value.__name__}"
        if isinstance(value, torch.device):
            return "device", value.type
        if isinstance(value, torch.Tensor) and value.is_meta:
            return "meta", (tuple(value.shape), value.stride(), value.dtype)
        if isinstance(value, torch.Tensor):
            return "tensor", (*_compact(value), value.dtype, value.device.type)
        return None


def _compact(x: torch.Tensor) -> tuple[Any, ...]:
    """Its shape, strides and bytes, with each element that it only repeats sent once."""
    once = x[tuple(slice(None if stride else 1) for stride in x.stride())].detach()
    data = once.cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes() if x.numel() else b""
    return tuple(x.shape), tuple(once.shape), data


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, device: torch.device) -> None:
        super().__init__(io.BytesIO(data))
        self._device = device

    def _device_for(self, kind: str) -> torch.device:
        """Another rank's GPU stands for this one's."""
        return self._device if kind == self._device.type else torch.device(kind)

    def persistent_load(self, key: Any) -> Any:
        kind, value = key
        if kind == "op":
            return operator.attrgetter(value)(torch.ops)
        if kind == "device":
            return self._device_for(value)
        if kind == "meta":
            return torch.empty_strided(*value[:2], dtype=value[2], device="meta")
        shape, own_shape, data, dtype, device = value
        flat = (
            torch.frombuffer(bytearray(data), dtype=dtype)
            if data
            else torch.empty(own_shape, dtype=dtype, device="cpu")
        )
        return flat.view(own_shape).to(self._device_for(device)).expand(shape)


def _pickled(value: Any) -> bytes:
    _Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def _gathered(own: bytes) -> list[bytes]:
    sizes = list(map(int, _native.all_gather(str(len(own)), "exchanging the batches")))
    padded = torch.zeros(len(sizes), max(sizes), dtype=torch.uint8, device="cpu")
    padded[_native.rank(), : len(own)] = torch.frombuffer(bytearray(own), dtype=torch.uint8)
    _native.all_gather_bytes(padded.view(-1), "exchanging the batches")
    return [row[:size].numpy().tobytes() for row, size in zip(padded, sizes, strict=True)]


class Exchange:
    """All ranks keep the same queries, and so compile and forget the same programs."""

    def __init__(self, compiler: Compiler) -> None:
        self._compiler = compiler
        self._root = compiler.root
        self._queries: OrderedDict[bytes, Query] = OrderedDict()

    def _keep_latest(self, count: int) -> None:
        while len(self._queries) > count:
            self._compiler.forget_captures(self._queries.popitem(last=False)[1])

    def everyones(self, question: Question, occasion: Occasion) -> list[tuple[Query, Occasion]]:
        """By rank. All ranks call it at once."""
        self._keep_latest(MOST_QUERIES if self._root is self._compiler.root else 0)
        self._root = self._compiler.root
        question.as_sent = question.as_sent or _pickled(question.query)
        key = hashlib.sha256(question.as_sent).digest()
        known = {call.key: value for call, value in occasion.values.items()}
        own = (key, None if key in self._queries else question.as_sent, occasion.samples, occasion.given, known)
        turns = []
        for data in _gathered(_pickled(own)):
            key, sent, samples, given, known = _Unpickler(data, occasion.device).load()
            if key not in self._queries:
                self._queries[key] = _Unpickler(sent, occasion.device).load()
            self._queries.move_to_end(key)
            query = self._queries[key]
            values = {call: known[call.key] for call in query.known}
            turns.append((query, replace(occasion, samples=samples, given=given, values=values)))
        return turns
