"""Runs the commands of scripts/gpu-check, each within its timeout and all within one budget of time."""

import contextlib
import math
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DROPPED = "Dropped the fast path"
# A process that is stuck in the driver may outlast SIGKILL.
SECONDS_TO_DIE = 3


class SetupError(Exception):
    """Nothing can be checked; the message says what to do."""


class CheckError(Exception):
    """One row has failed."""


class OutOfTimeError(Exception):
    """The budget ended before a command did. `output` is what the command had printed by then."""

    def __init__(self, message: str, output: str = "") -> None:
        super().__init__(message)
        self.output = output


def say(message: str) -> None:
    print(f"gpu-check: {message}", file=sys.stderr, flush=True)


def show_failure(words: Sequence[object], *outputs: str) -> None:
    tails = (line for output in outputs for line in output.splitlines()[-40:])
    say("\n    ".join([f"{shlex.join(map(str, words))} failed:", *tails]))


def execute(words: list[str], environment: dict[str, str], seconds: float) -> tuple[int | None, str, str]:
    """Returns the status, or None if the command had to be ended, then its standard output and standard error."""
    # All ranks are on this machine, so NCCL has no need to listen on a network.
    variables = {"NCCL_SOCKET_IFNAME": "lo", "PYTHONDONTWRITEBYTECODE": "1"} | os.environ | environment
    # Files and not pipes, whose end would not come while any descendant of the command lives.
    with (
        tempfile.TemporaryFile("w+", errors="replace") as output,
        tempfile.TemporaryFile("w+", errors="replace") as errors,
    ):
        try:
            # A group of its own, so that children that hang on a GPU can be ended with it.
            process = subprocess.Popen(
                words, cwd=ROOT, env=variables, stdout=output, stderr=errors, start_new_session=True
            )
        except OSError as error:
            raise CheckError(f"cannot run {words[0]}: {error.strerror}") from None
        status = None
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                status = process.wait(seconds)
        finally:
            if status is None:
                with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, signal.SIGKILL)
                    process.wait(SECONDS_TO_DIE)
        output.seek(0)
        errors.seek(0)
        return status, output.read(), errors.read()


class Runner:
    """The budget starts when this is made. `dropped` gathers the commands' log lines about dropped fast paths."""

    def __init__(self, budget: float, timeout: float | None) -> None:
        self.start = time.monotonic()
        self.budget, self.timeout = budget, timeout
        self.dropped: list[str] = []

    def seconds_used(self) -> float:
        return time.monotonic() - self.start

    def seconds_left(self) -> float:
        return self.budget - self.seconds_used()

    def run(self, command: Sequence[object], environment: dict[str, str], default_timeout: float = math.inf) -> str:
        """Returns standard output. On failure it shows the command and the end of its output, and raises CheckError."""
        words = [str(word) for word in command]
        timeout, left = self.timeout or default_timeout, self.seconds_left()
        if left <= 0:
            raise OutOfTimeError("no time was left")
        status, output, errors = execute(words, environment, min(timeout, left))
        self.dropped += [line.strip() for line in errors.splitlines() if DROPPED in line]
        if status == 0:
            return output
        if status is None and left < timeout:
            raise OutOfTimeError(f"the budget ended {left:.0f} s into a command", output)
        show_failure(words, output, errors)
        if status is None:
            raise CheckError(f"no end after {timeout:g} s; see --timeout")
        problem = f"signal {-status}" if status < 0 else f"status {status}"
        raise CheckError(": ".join([problem, *errors.strip().splitlines()[-1:]]))
