"""Runs scripts under mpirun."""

import subprocess
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "apps"))
from mpi_support import launcher


def run_python(*arguments, ranks):
    words, environment = launcher(tcp=False, binding="none")
    command = [*words, "-np", str(ranks), sys.executable, "-B", *map(str, arguments)]
    run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400)
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout
