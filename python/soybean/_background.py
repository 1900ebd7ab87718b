"""The one checkpoint that a process may be writing beside its steps, and what becomes of its error."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
from collections.abc import Iterator

from soybean import _native, _ranks
from soybean._native import RunError


def _write(writer: _native.CheckpointWriter, what: str) -> None:
    try:
        writer.write()
    except Exception as error:
        raise RunError(f"{what} was not written, and any earlier one there is as it was: {error}") from None


class _Writing(threading.Thread):
    """It is no daemon, so the interpreter waits for it."""

    def __init__(self, writer: _native.CheckpointWriter, what: str) -> None:
        super().__init__(name="soybean checkpoint", daemon=False)
        self.error: str | None = None
        self._work = [(writer, what)]

    def run(self) -> None:
        writer, what = self._work.pop()
        try:
            _write(writer, what)
            _spare.append(writer)
        except RunError as error:
            self.error = str(error)
            # The script may make no further call that could raise it.
            if _native.rank() == 0:
                print(f"soybean: {error}", file=sys.stderr, flush=True)


_lock = threading.RLock()
# At most one, whose outcome the script has yet to be told. All ranks have one or none.
_untold: list[_Writing] = []
# At most one, which has ended well, and whose memory the next may use.
_spare: list[_native.CheckpointWriter] = []


def finish() -> None:
    """Waits for the write that is under way, and raises its RunError, if it has one."""
    with _lock:
        if _untold:
            _untold[0].join()
            if (error := _untold.pop().error) is not None:
                raise RunError(error)


def check() -> None:
    """The same for a write that has ended, and nothing for another. All ranks call it at once."""
    if (latest := _untold[:]) and not _ranks.union({"writing"} if latest[0].is_alive() else set(), "starting a step"):
        with _lock:
            if _untold == latest:
                finish()


@contextlib.contextmanager
def next_turn() -> Iterator[None]:
    """For a new write. The last one's error is raised only afterwards, so that it does not cost this one too."""
    with _lock:
        try:
            finish()
        finally:
            yield


def write(writer: _native.CheckpointWriter, what: str, waits: bool) -> None:
    """Within `next_turn`. A thread that starts while the interpreter ends would not be waited for."""
    is_ending = not threading.main_thread().is_alive()
    earlier = _spare.pop() if _spare else None
    if _ranks.union({"waits"} if waits or is_ending else set()) or not writer.copy_values(earlier):
        _write(writer, what)
    else:
        thread = _Writing(writer, what)
        thread.start()
        _untold.append(thread)


def _set_exit_status() -> None:
    try:
        finish()
    except RunError:
        _native.fail_at_exit()


def _forget_in_child() -> None:
    """A forked process has neither the thread that writes, nor one that held the lock."""
    global _lock, _untold
    _lock, _untold = threading.RLock(), []


atexit.register(_set_exit_status)
os.register_at_fork(after_in_child=_forget_in_child)
