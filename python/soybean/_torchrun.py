"""Joins the job that torchrun or accelerate launch has started, and leaves it before the interpreter ends."""

from __future__ import annotations

import atexit
import contextlib
import math
import os
import sys

import torch.distributed as dist

from soybean import _native
from soybean._gloo import Links
from soybean._native import InputError, RunError
from soybean._rendezvous import Meeting, meet

# Starting takes a few seconds on a busy machine, however short the timeout for transfers.
LEAST_START_SECONDS = 30
# The others may need a failing rank's last message in order to raise the same error.
LAST_WORDS_SECONDS = 2

# At most one. Rank 0 may host the store, which lasts as long as the meeting does.
_joined: list[tuple[int, _native.RelayedJob, Links, Meeting]] = []


def join(rank: int, ranks: int, timeout: float) -> _native.RelayedJob:
    """The engine calls it once, when it first needs the other ranks."""
    if not dist.is_available() or not dist.is_gloo_available():
        raise InputError(f"WORLD_SIZE is {ranks}, and this PyTorch was built without Gloo; launch with mpirun")
    seconds = max(timeout, LEAST_START_SECONDS)
    meeting = meet(rank, ranks, seconds)
    links = Links(meeting, rank, seconds)
    job = _native.RelayedJob(rank, meeting.hosts(), links.carry)
    _joined.append((os.getpid(), job, links, meeting))
    links.watch(job.lose)
    return job


def _serve_to_the_end(job: _native.RelayedJob) -> None:
    """Another rank may yet fetch this one's part of a snapshot. Any other call of that rank's is told of this one's
    end."""
    # The leader, which has the most to do, comes here last. So only its wait says that another rank has stalled.
    _native.set_timeout(job.timeout if _native.rank() == 0 else math.inf)
    while True:
        with contextlib.suppress(InputError):
            _native.all_gather("", "ending its script")
            break
    # A server that still listened would take this rank's leaving for a loss.
    _native.close_snapshots()


def _leave() -> None:
    if not _joined or _joined[0][0] != os.getpid():
        return
    _, job, links, _ = _joined[0]
    has_failed, timeout = hasattr(sys, "last_value") or job.has_stalled, job.timeout
    try:
        if not has_failed and _native.serves_snapshots():
            _serve_to_the_end(job)
    except RunError as error:
        print(f"soybean: {error}", file=sys.stderr, flush=True)
        _native.fail_at_exit()
        has_failed = True
    except RuntimeError:
        # A step has failed, and the script has been told so.
        has_failed = True
    finally:
        job.lose(_native.rank(), "its script has ended")
        _native.end_snapshots()
        job.flush(LAST_WORDS_SECONDS if has_failed else timeout)
        links.say_farewell()
        links.close()
        job.stop()


# It is registered on import, so that it runs after the script's own handlers, which may still save.
atexit.register(_leave)
