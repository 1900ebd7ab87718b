"""`step.save` and `step.load`. Whatever the engine has passes straight between it and the files, in float32."""

from __future__ import annotations

import os
import struct
from pathlib import Path
from typing import Any

import torch

from soybean import _background, _native, _ranks
from soybean._checkpoint_contents import COUNT_KEY, Contents
from soybean._live import plainly
from soybean._native import InputError
from soybean._optimizer import STATE_KEYS, device_of_count
from soybean._trainer import Trainer

MAIN_FILE = "checkpoint.safetensors"
# By their names in safetensors.
TYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
TYPE_NAMES = {dtype: name for name, dtype in TYPES.items()}


def _main_file(folder: Any) -> bytes:
    """It is absolute, since the script may change its directory during the write."""
    if not isinstance(folder, str | os.PathLike) or "\0" in (path := os.fsdecode(folder)):
        raise InputError(f"folder must be a path, not {folder!r:.80}")
    return os.fsencode(Path(path).absolute() / MAIN_FILE)


def _as_raw(name: str, x: torch.Tensor) -> tuple[str, list[int], bytes]:
    if x.dtype not in TYPE_NAMES:
        raise InputError(f"a checkpoint cannot hold {name}, of type {x.dtype}; register it with persistent=False")
    data = x.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes() if x.numel() else b""
    return TYPE_NAMES[x.dtype], list(x.shape), data


def _held_names(trainer: Trainer, tensors: dict[str, torch.Tensor]) -> dict[str, str]:
    """By their names in a checkpoint, the state's names for those of the model's tensors that an engine may have."""
    entries = {name: trainer.catalogue.find(x) for name, x in tensors.items()}
    return {name: entry.name for name, entry in entries.items() if entry is not None}


def _writer(trainer: Trainer, path: bytes) -> _native.CheckpointWriter:
    contents, state, store = Contents(trainer), trainer.state, trainer.engine.store()
    tensors = contents.trained | contents.buffers
    held, counts = _held_names(trainer, tensors), {}
    for name, parameter in contents.trained.items():
        for key, x in contents.optimizer.state.get(parameter, {}).items():
            if key == COUNT_KEY:
                counts[f"{name}.{key}"] = ("F32", (), struct.pack("<f", float(x)))
            elif key in STATE_KEYS and x is not None:
                tensors[f"{name}.{key}"], held[f"{name}.{key}"] = x, f"{held[name]}.{key}"
                state.name(held[f"{name}.{key}"], x)
    metadata = {"step": str(trainer.updates.steps), "seed": str(trainer.options.seed), "optimizer": contents.kind}
    if _ranks.are_several():
        _ranks.require_same("what to save", f"step {metadata['step']} of tensors {_ranks.digest(' '.join(tensors))}")

    stored = {}
    if store is not None:
        # As before a step, the engine is given whatever the script has changed.
        sources = {name: (own, tuple(tensors[name].shape)) for name, own in held.items()}
        placed = {name: source for name, source in sources.items() if store.holds(*source)}
        state.load([own for own, _ in placed.values()], [], [])
        stored = {name: source for name, source in placed.items() if store.has_exact(source[0])}
    others = {name: own for name, own in held.items() if name not in stored}
    latest = state.weights(others.values())
    tensors |= {name: latest[own].as_seen() for name, own in others.items()}
    raw = {name: _as_raw(name, x) for name, x in tensors.items() if name not in stored}
    return _native.CheckpointWriter(path, metadata, store, stored, {**raw, **counts})


def save(trainer: Trainer, folder: str | os.PathLike[str], waits: bool) -> None:
    path = _main_file(folder)
    with _background.next_turn(), trainer.state.turn(), plainly():
        what = f"the checkpoint of step {trainer.updates.steps} in {os.fsdecode(folder)}"
        _background.write(_writer(trainer, path), what, waits)


class _Reader:
    """A checkpoint that has been found whole, and to suit the model."""

    def __init__(self, trainer: Trainer, folder: str | os.PathLike[str]) -> None:
        self._trainer = trainer
        self._checkpoint = _native.Checkpoint(_main_file(folder))
        self._stored = self._checkpoint.tensors()
        self._contents = contents = Contents(trainer)
        shapes = {name: shape for name, (_, shape) in self._stored.items()}
        contents.require_match(shapes, self._checkpoint.metadata.get("optimizer", contents.kind), os.fsdecode(folder))

    def _read(self, name: str) -> torch.Tensor:
        dtype, shape = self._stored[name]
        x = torch.empty(shape, dtype=TYPES[dtype], device="cpu")
        if x.numel():
            self._checkpoint.read(name, x.view(-1).view(torch.uint8))
        return x

    def _new_states(self, name: str, parameter: torch.Tensor) -> dict[str, torch.Tensor]:
        """A parameter's entry for the optimizer, in which only the count has its value yet."""
        like = {"dtype": parameter.dtype, "device": parameter.device}
        keys = [key for key in STATE_KEYS if f"{name}.{key}" in self._stored]
        states = {key: torch.empty_strided(parameter.shape, parameter.stride(), **like) for key in keys}
        if not states or self._contents.kind != "Adam":
            return states
        count = self._read(key) if (key := f"{name}.{COUNT_KEY}") in self._stored else self._checkpoint.steps
        device = device_of_count(parameter, self._contents.groups[id(parameter)])
        return {COUNT_KEY: torch.as_tensor(count, dtype=torch.float32, device=device)} | states

    def restore(self) -> None:
        trainer, contents = self._trainer, self._contents
        state, store = trainer.state, trainer.engine.store()
        tensors = {name: x for name, x in (contents.parameters | contents.buffers).items() if name in self._stored}
        held = _held_names(trainer, tensors)
        # Allocating may fail, so it comes before any change.
        fresh = {name: self._new_states(name, p) for name, p in contents.parameters.items() if name in held}
        # An engine may keep a frozen weight in a form that only `State.load` gives it.
        frozen = {name for name in fresh if not tensors[name].requires_grad}
        trainer.changed.update(held.values())

        contents.optimizer.state.clear()
        for name, states in fresh.items():
            if states:
                contents.optimizer.state[tensors[name]] = states
            for key in STATE_KEYS:
                state.name(f"{held[name]}.{key}", states.get(key))
                if key in states:
                    held[f"{name}.{key}"] = f"{held[name]}.{key}"

        in_engine = []
        for name, own in held.items():
            is_direct = name not in frozen and self._stored[name][0] == "F32"
            if store is not None and is_direct and self._checkpoint.restore(name, store, own):
                in_engine.append(own)
            else:
                state.refresh([own])
                state.held[own].use().detach().copy_(self._read(name))
        for name in tensors.keys() - held.keys():
            tensors[name].detach().copy_(self._read(name))
        trainer.note_loaded(in_engine, self._checkpoint.steps, self._checkpoint.seed)


def load(trainer: Trainer, folder: str | os.PathLike[str]) -> None:
    _background.finish()
    with trainer.state.turn(), plainly():
        _Reader(trainer, folder).restore()
