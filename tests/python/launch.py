"""Runs scripts under mpirun or torchrun, on the loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "apps"))
import mpi_support

LAUNCHERS = ("mpirun", "torchrun")
TORCHRUN = (sys.executable, "-m", "torch.distributed.run")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run_python(*arguments, ranks, launcher="mpirun"):
    if launcher == "mpirun":
        words, environment = mpi_support.launcher(tcp=False, binding="none")
        words = [*words, "-np", ranks]
    else:
        place = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
        words, environment = [*TORCHRUN, *place, "--nproc-per-node", ranks, "--no-python"], os.environ
    command = list(map(str, [*words, sys.executable, *arguments]))
    run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400)
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


def run_without_agent(*arguments, ranks):
    """With only the variables that torchrun sets, so that nothing ends a rank when another fails. Returns each one's
    status and output."""
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(ranks)}
    command = [sys.executable, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    processes = [subprocess.Popen(command, env=os.environ | place | {"RANK": str(i)}, **pipes) for i in range(ranks)]
    try:
        outputs = [process.communicate(timeout=120)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [(process.returncode, output) for process, output in zip(processes, outputs, strict=True)]
