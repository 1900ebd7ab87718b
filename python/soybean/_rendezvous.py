"""How the processes of torchrun or accelerate launch find each other: through the store at MASTER_ADDR."""

from __future__ import annotations

import ipaddress
import json
import os
import secrets
import socket
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from datetime import timedelta

import torch.distributed as dist

from soybean._native import InputError, RunError

POLL_SECONDS = 0.01


@dataclass(frozen=True)
class Member:
    host: str
    #: Its end of its route to the store, and the store's end.
    address: str
    store_address: str
    #: Tells this process from any that had its rank before a restart.
    nonce: str


@dataclass(frozen=True)
class Meeting:
    #: Its keys are those of this start of the job alone.
    store: dist.Store
    members: list[Member]

    def address_of(self, rank: int) -> str:
        """The one at which all others can reach a rank. On the store's own machine, its name often stands for the
        loopback, so a rank there takes the address at which other machines reach the store."""
        own = self.members[rank].address
        remote = (each.store_address for each in self.members if not _is_loopback(each.address))
        return next(remote, own) if _is_loopback(own) else own

    def hosts(self) -> list[str]:
        """A name for each rank's machine. Machines that share a host name are told apart by their addresses."""
        places = [(each.host, self.address_of(rank)) for rank, each in enumerate(self.members)]
        names = [host for host, _ in set(places)]
        return [host if names.count(host) == 1 else f"{host} ({address})" for host, address in places]


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _store_endpoint(ranks: int) -> tuple[str, int]:
    host, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT", "")
    if not host or not port.isdecimal() or not 0 < int(port) < 2**16:
        raise InputError(
            f"WORLD_SIZE is {ranks}, but MASTER_ADDR and MASTER_PORT do not say where the ranks are to meet. Launch "
            "with torchrun, or set both. If each process is to train alone, set SOYBEAN_ALONE=1."
        )
    return host, int(port)


def _own_member(host: str, port: int) -> Member:
    """A connection, unlike a look-up, finds which of a name's addresses answers."""
    with socket.create_connection((host, port), timeout=10) as probe:
        return Member(socket.gethostname(), probe.getsockname()[0], probe.getpeername()[0], secrets.token_hex(8))


def _poll(missing: Callable[[], list[int]], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while ranks := missing():
        if time.monotonic() > deadline:
            raise RunError(
                f"gave up after {seconds:g} s waiting for rank {', '.join(map(str, ranks))} to start. Every rank must "
                "make the same calls; if one is only slow, raise timeout=."
            )
        time.sleep(POLL_SECONDS)


def _call_roll(store: dist.Store, own: Member, ranks: int, seconds: float) -> list[Member]:
    store.set("leader", own.nonce)
    keys = {rank: f"{own.nonce}/{rank}" for rank in range(1, ranks)}
    _poll(lambda: [rank for rank, key in keys.items() if not store.check([key])], seconds)
    members = [own, *(Member(**json.loads(store.get(key))) for key in keys.values())]
    store.set(f"{own.nonce}/members", json.dumps(list(map(asdict, members))))
    return members


def _answer_roll(store: dist.Store, own: Member, rank: int, ranks: int, seconds: float) -> list[Member]:
    """The store outlives a restart, so the leader that it names may be gone. A list that has this process is new."""
    members: list[Member] = []

    def missing() -> list[int]:
        if not store.check(["leader"]):
            return [0]
        leader = store.get("leader").decode()
        store.set(f"{leader}/{rank}", json.dumps(asdict(own)))
        if not store.check([f"{leader}/members"]):
            return [other for other in range(1, ranks) if not store.check([f"{leader}/{other}"])] or [0]
        members[:] = (Member(**each) for each in json.loads(store.get(f"{leader}/members")))
        return [] if own in members else [0]

    _poll(missing, seconds)
    return members


def roll_call(store: dist.Store, own: Member, rank: int, ranks: int, seconds: float) -> Meeting:
    """Every rank calls it. Raises RunError, naming those that have not come in time."""
    store = dist.PrefixStore("soybean", store)
    members = _answer_roll(store, own, rank, ranks, seconds) if rank else _call_roll(store, own, ranks, seconds)
    return Meeting(dist.PrefixStore(members[0].nonce, store), members)


def meet(rank: int, ranks: int, seconds: float) -> Meeting:
    """It makes no process group, so the script may make and destroy its own at any time."""
    host, port = _store_endpoint(ranks)
    try:
        store, _, _ = next(dist.rendezvous("env://", rank, ranks, timeout=timedelta(seconds=seconds)))
        return roll_call(store, _own_member(host, port), rank, ranks, seconds)
    except (dist.DistError, OSError) as error:
        cause = str(error).partition("\n")[0]
        raise RunError(f"the ranks could not meet at {host}:{port}: {cause}") from None
