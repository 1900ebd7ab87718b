"""A rank's connections to the others, through Gloo groups that torch.distributed's own registry does not know of."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
from collections import defaultdict, deque
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from soybean._native import RunError
from soybean._rendezvous import Meeting

GONE = "its process has ended, or its machine cannot be reached"
# A wait that times out closes all of a group's connections, so the engine keeps the deadlines.
FOREVER = timedelta(days=3650)
# Above the engine's tags.
FAREWELL_TAG, UNANSWERED_TAG = 1 << 15, 1 << 16
FAREWELL_TIME = timedelta(seconds=10)
# A machine is lost after 10 s of silence. Its kernel answers, however busy the process is.
KEEPALIVE = {socket.TCP_KEEPIDLE: 2, socket.TCP_KEEPINTVL: 1, socket.TCP_KEEPCNT: 8}


def _group(meeting: Meeting, name: str, rank: int, seconds: float) -> Any:
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    # Gloo would take the address of the host name, which is often the loopback.
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    place = {"interface": interface} if interface else {"hostname": meeting.address_of(rank)}
    options._devices = [gloo.create_device(**place, lazy_init=False)]
    options._timeout, options._threads = timedelta(seconds=seconds), 1
    return gloo(dist.PrefixStore(name, meeting.store), rank, len(meeting.members), options)


def _open_sockets() -> set[tuple[int, str]]:
    """Each one's descriptor and inode."""
    found = set()
    for path in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if (target := str(path.readlink())).startswith("socket:"):
                found.add((int(path.name), target))
    return found


def _keep_alive(descriptor: int) -> None:
    # Another thread may have opened a socket of another kind meanwhile.
    with contextlib.suppress(OSError), socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as connection:
        for option, value in KEEPALIVE.items():
            connection.setsockopt(socket.IPPROTO_TCP, option, value)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)


def _token() -> list[torch.Tensor]:
    return [torch.zeros(1, dtype=torch.uint8, device="cpu")]


class Links:
    """One group carries the engine's messages. A second stays silent, since only then does TCP's keepalive notice a
    machine that has vanished.

    On both, each rank offers every other a token, which that one takes when it leaves. Gloo hands it over by itself.
    """

    def __init__(self, meeting: Meeting, rank: int, seconds: float) -> None:
        self._peers = [peer for peer in range(len(meeting.members)) if peer != rank]
        try:
            self._messages = _group(meeting, "messages", rank, seconds)
            earlier = _open_sockets()
            self._silent = _group(meeting, "silent", rank, seconds)
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            raise RunError(
                f"rank {rank}, at {meeting.address_of(rank)}, could not connect to the others: {cause}. Name the "
                "network interface that joins the machines in GLOO_SOCKET_IFNAME, and open any firewall on it."
            ) from None
        for descriptor, _ in _open_sockets() - earlier:
            _keep_alive(descriptor)
        self._under_way: defaultdict[tuple[bool, int, int], deque[Any]] = defaultdict(deque)
        self._offers: list[Any] = []
        self._watchers: list[threading.Thread] = []
        self._gone: set[int] = set()

    def carry(self, is_out: bool, peer: int, tag: int, chunks: list[memoryview]) -> None:
        """What a RelayedJob calls, on its own threads."""
        under_way = self._under_way[is_out, peer, tag]
        start = self._messages.send if is_out else self._messages.recv
        try:
            for chunk in chunks:
                under_way.append(start([torch.frombuffer(chunk, dtype=torch.uint8)], peer, tag))
            under_way.popleft().wait(FOREVER)
        except RuntimeError:
            raise RunError(GONE) from None

    def watch(self, lose: Callable[[int, str], None]) -> None:
        """From now on, `lose` is called for each rank that goes without a farewell."""

        def await_farewell(peer: int, offer: Any) -> None:
            try:
                offer.wait(FOREVER)
            except RuntimeError:
                self._gone.add(peer)
                lose(peer, GONE)

        for peer in self._peers:
            try:
                self._offers.append(self._messages.send(_token(), peer, FAREWELL_TAG))
                offer = self._silent.send(_token(), peer, FAREWELL_TAG)
            except RuntimeError:
                lose(peer, GONE)
                continue
            self._watchers.append(threading.Thread(None, await_farewell, "soybean watch", (peer, offer), daemon=True))
            self._watchers[-1].start()

    def say_farewell(self) -> None:
        """Returns once the others have all that was sent, since the request for a token travels behind that."""
        for group in (self._messages, self._silent):
            for peer in sorted({*self._peers} - self._gone):
                with contextlib.suppress(RuntimeError):
                    group.recv(_token(), peer, FAREWELL_TAG).wait(FAREWELL_TIME)

    def close(self) -> None:
        """Makes every wait fail, through one that times out. A thread that woke later, while the interpreter was
        ending, would abort the process."""
        for group in (self._messages, self._silent):
            for peer in self._peers:
                with contextlib.suppress(RuntimeError):
                    group.recv(_token(), peer, UNANSWERED_TAG).wait(timedelta(milliseconds=1))
        for watcher in self._watchers:
            watcher.join()
