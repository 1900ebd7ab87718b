"""Tensors as they were at a sync among several ranks, each of which keeps its own pieces until one is wanted."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

import torch

from soybean import _native, _ranks

Key = TypeVar("Key")


@dataclass(frozen=True)
class Synced:
    """One tensor of a snapshot, which lasts as long as any rank has one of these for it."""

    snapshot: _native.Snapshot
    place: int

    def fetch(self, shape: torch.Size) -> torch.Tensor:
        """Any one rank may call it: a thread on each of the others answers."""
        whole = torch.empty(shape, dtype=torch.float32, device="cpu")
        self.snapshot.fetch(self.place, whole)
        return whole


def take_snapshot(session: _native.Session, tensors: Mapping[str, Key]) -> dict[Key, Synced]:
    """Of the engine's tensors with these names, or of none where that is unsafe. All ranks call it at once."""
    # A script that has MPI itself may end it while our thread is still answering.
    if _ranks.union({"mpi4py"} & sys.modules.keys()):
        return {}
    snapshot = _native.Snapshot(session.store, list(tensors))
    return {key: Synced(snapshot, place) for place, key in enumerate(tensors.values())}
