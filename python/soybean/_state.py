"""Which of a model's tensors an engine has, under which names, and which side has their latest values."""

from __future__ import annotations

import contextlib
import os
import threading
import types
import weakref
from collections.abc import Collection, Iterable, Iterator

import torch

from soybean import _loading, _native, _ranks
from soybean._live import Held, note_storages, plainly
from soybean._loading import is_dense, wait_for
from soybean._native import InputError, RunError
from soybean._snapshot import Synced, take_snapshot
from soybean._stored import Nf4, Weight


class State:
    """The script's side of a session's state store. All but `fetch` and `note_use` are called `plainly`, with the lock.

    PyTorch's memory has each tensor as at the last sync, which `discard` goes back to. Where a tensor must be fetched
    without a sync, a copy of its old values is put aside. A sync may also defer a tensor, which is then fetched when it
    is wanted: from the engine in one process, and otherwise from a snapshot.
    """

    def __init__(self, is_alone: bool) -> None:
        #: Held while the engine or our account of it is at work, and never while the script's code runs.
        self.lock = threading.RLock()
        self.session: _native.Session | None = None
        self.held: dict[str, Held] = {}
        self.names: dict[Held, str] = {}
        #: Those that the engine keeps in 4 bits.
        self.forms: dict[str, Nf4] = {}
        #: Whether the script has used the model since the last step. In one process that counts as a sync.
        self.is_used = False
        #: Whether any step has changed a tensor since the last sync.
        self.has_changes = False
        #: Whether it can go back to the last sync. Otherwise a tensor is fetched only when it is used itself.
        self.keeps_past = True
        #: What the engine's values of a gradient are yet to be multiplied by.
        self.scales: dict[Held, float] = {}
        self._aside: dict[Held, torch.Tensor | Synced] = {}
        # The stale tensors whose latest values are in a snapshot.
        self._deferred: dict[Held, Synced] = {}
        self._is_syncing = False
        # The memory that the engine may read in place. Any use by the script has it given again before the next step.
        self._loans: dict[str, torch.UntypedStorage] = {}
        # Those whose memory the script can reach unseen, so that they go both ways at every step.
        self._exposed: set[str] = set()
        self._is_alone = is_alone
        # Whether another state has any of the same tensors.
        self._shares = False
        self._process = os.getpid()
        _states.add(self)

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Takes the lock. States that share tensors take each other's too, so they go one at a time."""
        with _sharing.lock if self._shares else contextlib.nullcontext(), self.lock:
            yield

    def name(self, name: str, tensor: torch.Tensor | None) -> None:
        """Gives a name to a tensor. One that had the name keeps the values that it has now."""
        old = self.held.get(name)
        if old is not None and tensor is not None and old.reference() is tensor:
            return
        if old is not None:
            self._let_go(old)
            del self.held[name], self.names[old]
            self.scales.pop(old, None)
        if tensor is not None:
            held = Held.of(tensor)
            for other in [other for other in _states if other is not self and held in other.names]:
                self._shares = other._shares = True
            if held in self.names:
                self.name(self.names[held], None)
            self.held[name], self.names[held] = held, name

    def _let_go(self, held: Held) -> None:
        if held.owner is self:
            if held.is_stale:
                self._read(held)
            held.owner = None
        self._deferred.pop(held, None)
        self._loans.pop(self.names[held], None)
        held.current.discard(self)
        if not held.current and not held.is_stale:
            held.unguard()

    def _read(self, held: Held, together: bool = False) -> bool:
        """Returns whether this rank's workers had all of it, as they do `together` with the others'."""
        name, session, target = self.names[held], self.session, held.values()
        if held in self._deferred and held.is_stale and not together:
            held.take(self._deferred[held].fetch(target.shape))
            return self._note_read(held)
        assert session is not None
        if self._process != os.getpid() and session.on_gpus:
            raise InputError(f"a forked process cannot fetch {name} from a GPU; call step.sync() before the fork")
        is_sync = self._is_syncing or (self._is_alone and self.is_used) or held in self._deferred
        if self.keeps_past and held.is_stale and not is_sync and held not in self._aside:
            self._aside[held] = held.unrounded().clone()
        takes_it = held.is_stale and is_dense(target)
        if not (takes_it and (target.is_cpu or (not together and session.is_direct(name)))):
            buffer = torch.empty(target.shape, dtype=torch.float32, device="cpu")
        else:
            wait_for([buffer := target.detach()])
        if together:
            session.share(name, buffer)
        elif not session.read_own(name, buffer):
            return False
        if held.is_stale and held in self.scales:
            buffer.mul_(self.scales[held])
        if held.is_stale and buffer.data_ptr() != target.data_ptr():
            held.take(buffer)
        return self._note_read(held)

    def _note_read(self, held: Held) -> bool:
        # As an optimizer's own update would.
        torch.autograd.graph.increment_version(held.values())
        self._deferred.pop(held, None)
        held.is_stale = False
        return True

    def fetch(self, held: Held) -> None:
        """For a use by the script. Raises InputError, and asks no other rank."""
        with self.lock:
            self.is_used = True
            if held.is_stale and not self._read(held):
                raise InputError(
                    f"this rank has only a part of the latest {self.names[held]}. Call step.sync(), or for a "
                    "prepared model soybean.sync(model), on every rank first."
                )

    def note_use(self, held: Held) -> None:
        self.is_used = True
        held.current.discard(self)

    def refresh(self, names: Collection[str]) -> None:
        """Gives PyTorch's memory the latest values, from whichever engine has them. All ranks call it at once."""
        stale = {name for name in names if name in self.held and self.held[name].is_stale}
        for name in sorted(stale if self._is_alone else _ranks.union(stale)):
            held = self.held[name]
            owner = held.owner
            if owner is None:
                held.fetch()
                continue
            with owner.lock:
                # For its own steps, ours is one more use.
                owner.is_used = owner.is_used or owner is not self
                assert owner.session is not None
                if not self._is_alone and not owner.session.is_whole_on_every_rank(owner.names[held]):
                    owner._read(held, together=True)
                elif held.is_stale:
                    owner._read(held)

    def settle(self) -> bool:
        """Before a step: makes a sync of any use since the last one, and returns whether there was one."""
        is_sync = self._is_alone and self.is_used and self.keeps_past
        if is_sync and self.has_changes:
            self.refresh([name for name, held in self.held.items() if held.owner is self])
            self._aside.clear()
            self.has_changes = False
        self.is_used = False
        return is_sync

    def has_all(self, names: Iterable[str]) -> bool:
        """Whether the engine has them as they are."""
        return all(self in self.held[name].current for name in names)

    def weight(self, name: str) -> Weight:
        held, form = self.held[name], self.forms.get(name)
        if form is not None and form.packed_run:
            return Weight(held.values().detach(), form, vars(held.reference())["quant_state"])
        return Weight(held.unrounded(), form)

    def _packing(self, name: str) -> list[torch.Tensor]:
        return self.weight(name).scales_as_stored() if name in self.forms else []

    def adopt_leaders(self, names: Iterable[str]) -> None:
        """Gives PyTorch's memory on every rank the values that rank 0's has."""
        if _ranks.are_several():
            parts = {name: [self.held[name].values().detach(), *self._packing(name)] for name in sorted(names)}
            _ranks.adopt_leaders({f"{name} {i}": x for name, own in parts.items() for i, x in enumerate(own)})

    def load(self, needed: Iterable[str], lacking: Collection[str], zeros: Collection[str]) -> None:
        """Gives the engine the tensors of a step that it does not have as they are, and `zeros` for states that are
        new."""
        session, held = self.session, self.held
        assert session is not None
        wanted = {name for name in needed if self not in held[name].current}
        wanted = _ranks.union(wanted | {name for name in lacking if name in held and held[name].values() is not None})
        wanted -= {*zeros}
        if not wanted:
            _loading.write(session, [], self.weight, zeros, self._loans)
            return
        self.refresh(wanted)
        self.adopt_leaders(wanted)
        for name in _ranks.union({name for name in wanted if held[name].master is None}) & wanted:
            held[name].master = None
        _loading.write(session, sorted(wanted), self.weight, zeros, self._loans)
        note_storages()
        for name in wanted:
            self.scales.pop(held[name], None)
            if held[name].guard():
                held[name].current.add(self)
                self._exposed.discard(name)
            else:
                self._exposed.add(name)

    def note_changed(self, names: Iterable[str]) -> None:
        """After a step that has changed these."""
        exposed = set()
        for name in names:
            held = self.held[name]
            held.owner, held.is_stale = self, True
            self.scales.pop(held, None)
            if held in self._deferred:
                self._aside[held] = self._deferred.pop(held)
            if name in self._exposed or not held.guard():
                exposed.add(name)
            elif len(held.current) != 1 or self not in held.current:
                held.current = {self}
        self.has_changes = True
        if exposed := _ranks.union(exposed):
            self.refresh(exposed)
        for name in exposed:
            self.held[name].current = set()

    def _defer(self, names: Collection[str]) -> set[Held]:
        """Returns those of the tensors that no rank need fetch now."""
        own = {name: self.held[name] for name in names}
        wanted = {name for name, held in own.items() if not (held.is_stale and held.current == {self})}
        deferred = {name: own[name] for name in sorted(own.keys() - _ranks.union(wanted))}
        if not deferred or self.session is None:
            return set()
        if self._is_alone:
            # A sync is how a script readies them for a forked process, which cannot reach a GPU.
            return set() if self.session.on_gpus else {*deferred.values()}
        snapshot = take_snapshot(self.session, deferred)
        self._deferred.update(snapshot)
        return {*snapshot}

    def mark_sync(self, deferrable: Collection[str]) -> set[Held]:
        """Makes the latest values those that `discard` goes back to, and returns the tensors that it has deferred. The
        engine's copies stay in use. All ranks call it at once."""
        self._aside.clear()
        self._is_syncing = True
        try:
            deferred = self._defer(deferrable)
            self.refresh([name for name, held in self.held.items() if held.owner is self and held not in deferred])
        finally:
            self._is_syncing = False
        self.has_changes = self.is_used = self._is_alone and bool(deferred)
        return deferred

    def sync(self, deferrable: Collection[str] = ()) -> None:
        """Makes every tensor PyTorch's own again, but for those that it defers. All ranks call it at once."""
        self.release(self.mark_sync(deferrable))

    def release(self, deferred: Collection[Held] = ()) -> None:
        """The same for this rank alone. A tensor of which it has only a part stays with the engine."""
        self.is_used = True
        for held in [held for held in self.held.values() if held not in deferred]:
            # Once the job has failed, the other ranks' parts of a snapshot are out of reach.
            with contextlib.suppress(*[RunError] if held in self._deferred else []):
                if held.owner is not self or not held.is_stale or self._read(held):
                    self._let_go(held)
        self._aside.clear()
        self.has_changes = self.is_used = self._is_alone and bool(deferred)

    def discard(self) -> None:
        for held in self.held.values():
            if held.owner is self and (held.is_stale or held in self._aside):
                old = self._aside.get(held) if held.values() is not None else None
                if isinstance(old, Synced):
                    self._deferred[held] = old
                    held.guard()
                elif old is not None:
                    held.take(old)
                held.is_stale = held in self._deferred
                held.current.clear()
        self.release()

    def weights(self, names: Iterable[str]) -> dict[str, Weight]:
        """Their latest values, to be read only. All ranks call it at once."""
        names = list(names)
        self.refresh(names)
        return {name: self.weight(name) for name in names}

    def drop(self) -> None:
        """When its step has been dropped, which may be anywhere."""
        if self._process == os.getpid():
            with self.lock, plainly():
                self.release()


_states: weakref.WeakSet[State] = weakref.WeakSet()
_sharing = types.SimpleNamespace(lock=threading.RLock())


def _renew_locks() -> None:
    """The thread that held one is not in a forked process."""
    _sharing.lock = threading.RLock()
    for state in _states:
        state.lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_locks)
