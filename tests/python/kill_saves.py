"""Kills a rank during step.save, again and again, and holds each resumed run against an unbroken one.

    tests/python/kill_saves.py 100

The run goes on from each checkpoint on the other count of ranks, two or three, and under another plan. It needs Open
MPI. Importing PyTorch would take most of the time, so mpirun starts only placeholders, and the ranks are forks of this
process that take over their environments.
"""

import multiprocessing
import multiprocessing.connection
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import torch
from launch import mpi_support
from resumable import Net, Resumable, adam, assert_agree

import soybean

STRATEGIES = ("data", "fsdp", "tensor", "random:1", "random:2")
SECONDS = 120
forking = multiprocessing.get_context("fork")


def save_to_the_end(run, folder):
    run.step.save(folder / "checkpoint")
    for thread in threading.enumerate():
        if thread is not threading.current_thread():
            thread.join()


def be_rank(environment, folder, number, victim):
    os.environ.update(environment)
    run = Resumable(number, strategy=STRATEGIES[number % len(STRATEGIES)])
    if number > 0:
        run.step.load(folder / "checkpoint")
    loaded, values = run.step.steps, run.train(1).values()
    if soybean.rank() == 0:
        torch.save((loaded, values), folder / f"resumed-{number}.pt")
    start = time.perf_counter()
    save_to_the_end(run, folder)
    # SIGALRM kills at once, as SIGKILL does, and its clock runs only during a save.
    left = 1e-6 + random.Random(number).random() * (time.perf_counter() - start)
    while True:
        run.train(1)
        if soybean.rank() == victim:
            (folder / "saving").write_text(str(run.step.steps))
            signal.setitimer(signal.ITIMER_REAL, left)
        save_to_the_end(run, folder)
        left = signal.setitimer(signal.ITIMER_REAL, 0)[0] or 1e-6


def run_until_killed(folder, number):
    """Returns the step that was being saved."""
    ranks, draw = 2 + number % 2, random.Random(-number)
    words, environment = mpi_support.launcher(tcp=True, binding="none")
    placeholder = 'env -0 > "$0/$$" && mv "$0/$$" "$0/$$.env" && exec sleep "$1"'
    with tempfile.TemporaryDirectory() as places, (folder / "mpirun.log").open("w") as log:
        command = [*words, "--mca", "odls_base_sigkill_timeout", "0", "-np", str(ranks), "sh", "-c", placeholder]
        mpirun = subprocess.Popen(
            [*command, places, str(SECONDS)], env=environment, stdin=subprocess.DEVNULL, stderr=log
        )
        processes = []
        try:
            while len(files := list(Path(places).glob("*.env"))) < ranks:
                assert mpirun.poll() is None, Path(log.name).read_text()
                time.sleep(0.01)
            victim = draw.randrange(ranks)
            for file in files:
                own = dict(entry.split("=", 1) for entry in file.read_text().split("\0") if entry)
                processes.append(forking.Process(target=be_rank, args=(own, folder, number, victim)))
                processes[-1].start()
            assert multiprocessing.connection.wait([process.sentinel for process in processes], SECONDS)
            # The others go on for a moment, as they do until a launcher ends them.
            time.sleep(draw.choice([0, 0.002, 0.05]))
        finally:
            for process in processes:
                process.kill()
                process.join()
            mpirun.terminate()
            mpirun.wait()
    assert -signal.SIGALRM in [process.exitcode for process in processes]
    return int((folder / "saving").read_text())


def main(kills):
    torch.set_num_threads(1)
    adam(Net()).step()  # It imports much of PyTorch that the ranks need.
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # The last run is there to resume from the last kill.
        saving = [run_until_killed(folder, number) for number in range(kills + 1)]
        unbroken, left = Resumable(), Counter()
        for number in range(1, kills + 1):
            loaded, values = torch.load(folder / f"resumed-{number}.pt")
            assert saving[number - 1] - loaded in (0, 1), (number, loaded)
            left[loaded == saving[number - 1]] += 1
            assert_agree(values, unbroken.train(loaded + 1 - unbroken.step.steps).values())
    print(f"{kills} kills resumed: {left[False]} from the checkpoint before, and {left[True]} from the new one")


if __name__ == "__main__":
    main(int(sys.argv[1]))
