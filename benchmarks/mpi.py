"""Starting soybean's ranks on this machine, with Open MPI or MPICH."""

import argparse
import shutil
import subprocess
import sys

import harness

# Open MPI's own traffic stays on the loopback.
OPEN_MPI_FLAGS = "--allow-run-as-root --oversubscribe --bind-to none --mca oob_tcp_if_include lo"
OPEN_MPI_OVER_TCP = "--mca pml ob1 --mca btl tcp,self"


def launcher(mpirun: str, over_tcp: bool = False) -> list[object]:
    """The words before -np. They bind no rank to a core. MPICH takes its transport from the environment instead."""
    version = subprocess.run([mpirun, "--version"], capture_output=True, text=True).stdout
    if "open-mpi" not in version and "Open MPI" not in version:
        return [mpirun]
    flags = f"{OPEN_MPI_FLAGS} --mca btl_tcp_if_include lo {OPEN_MPI_OVER_TCP if over_tcp else ''}"
    return [mpirun, *flags.split()]


def require(args: argparse.Namespace) -> None:
    if not shutil.which(args.mpirun):
        sys.exit(f"cannot find {args.mpirun}; install the package openmpi-bin, or give --mpirun")
    if not harness.soybean(args, "devices").report["mpi"]["built"]:
        sys.exit(f"{args.soybean} was built without MPI; install libopenmpi-dev and run scripts/build")
