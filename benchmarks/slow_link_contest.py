"""Starts the contenders of slow_link.py on the private loopback, and times them."""

import argparse
import math
import os
import subprocess
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import harness
import loopback
from harness import duration, say
from slow_link_results import PEERS, Point, Sample, label

WARM_UP_STEPS = 2  # as in soybean bench
OPEN_MPI_FLAGS = (
    "--allow-run-as-root --oversubscribe --bind-to none "
    "--mca pml ob1 --mca btl tcp,self --mca btl_tcp_if_include lo --mca oob_tcp_if_include lo"
)
MPICH_ON_LOOPBACK = {"MPIR_CVAR_NOLOCAL": "1", "FI_PROVIDER": "tcp", "UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "lo"}
# InfiniBand is outside the namespace's control, so it is off at every rate.
NCCL_ON_THIS_MACHINE = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_NET": "Socket", "NCCL_IB_DISABLE": "1"}
NCCL_ON_SOCKETS = {"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1", "NCCL_NVLS_ENABLE": "0", "NCCL_MNNVL_ENABLE": "0"}


@dataclass(frozen=True)
class Case:
    model: Path
    batch: int
    steps: int  # timed in each round


def launcher(mpirun: str, ranks: int) -> list[object]:
    version = subprocess.run([mpirun, "--version"], capture_output=True, text=True).stdout
    is_open_mpi = "open-mpi" in version or "Open MPI" in version
    return [mpirun, "-np", ranks, *(OPEN_MPI_FLAGS.split() if is_open_mpi else [])]


def one_gpu_each(ranks: int) -> dict[str, str]:
    """Hides the other GPUs, which soybean's ranks would share out among themselves."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(ranks))))
    return {"CUDA_VISIBLE_DEVICES": ",".join(visible.split(",")[:ranks])}


def bytes_between_ranks(plan: Any, ranks: int) -> int:
    """The first cuts divide the ranks, and the rest divide a rank's workers."""
    return sum(sent for cut, sent in enumerate(plan["bytes_per_cut"]) if math.prod(plan["cuts"][:cut]) < ranks)


class Contest:
    """Measures one case, at any number of link rates."""

    def __init__(self, case: Case, args: argparse.Namespace, link: loopback.PrivateLoopback) -> None:
        self.case, self.args, self.link = case, args, link
        self.on_gpus = args.devices == "cuda"
        self.precision = ["--precision", args.precision] if args.precision else []
        self.parameters: int | None = None
        self.pytorch_used: str | None = None

    def measure(self, rate: loopback.Rate) -> Point:
        self.link.limit(rate, self.args.ranks)
        samples: dict[str, list[Sample]] = {contender: [] for contender in self.args.contenders}
        title = f"{self.case.model.stem}, batch {self.case.batch}, {loopback.describe(rate)}"
        for number, contender in harness.take_turns(self.args.contenders, self.args.rounds):
            sample = self.pytorch(contender) if contender in PEERS else self.soybean(contender)
            say(f"{title}: round {number}/{self.args.rounds}: {label(contender)}: {duration(sample.seconds)}")
            samples[contender].append(sample)
        return Point(self.case.model.stem, self.case.batch, rate, self.parameters, self.pytorch_used, samples)

    def environment(self) -> dict[str, str]:
        if not self.on_gpus:
            return {}
        return NCCL_ON_THIS_MACHINE | one_gpu_each(self.args.ranks) | (NCCL_ON_SOCKETS if self.link.limited else {})

    def run_soybean(self, name: str, *flags: object) -> Any:
        devices = "cuda" if self.on_gpus else f"cpu:{self.args.workers}"
        command = [*launcher(self.args.mpirun, self.args.ranks), self.args.soybean, name, self.case.model]
        command += ["--batch", self.case.batch, "--devices", devices, *flags, "--json"]
        report = harness.run(command, MPICH_ON_LOOPBACK | self.environment()).report
        if report["devices"] != (expected := self.args.ranks * self.args.workers):
            sys.exit(f"soybean {name} used {report['devices']} devices, not {expected}; see `soybean devices`")
        return report

    def soybean(self, strategy: str) -> Sample:
        sent_before = loopback.bytes_sent()
        # --layers adds to the wire and slows a GPU, so it goes only where a target needs the forward pass.
        layers = ["--layers"] if strategy == "data" and not self.on_gpus else []
        flags = ["--strategies", strategy, "--steps", self.case.steps, *layers, *self.precision]
        bench = self.run_soybean("bench", *flags)
        wire_bytes = (loopback.bytes_sent() - sent_before) / (WARM_UP_STEPS + self.case.steps)
        plan = self.run_soybean("plan", "--strategy", strategy, *self.precision)
        self.parameters = plan["parameters"]
        (result,) = bench["results"]
        profile = (result["forward_seconds"], bench["device"]["flops"] * self.args.workers) if layers else ()
        return Sample(result["seconds_per_step"], wire_bytes, bytes_between_ranks(plan, self.args.ranks), *profile)

    def run_pytorch(self, memory_format: str, *flags: object) -> Any:
        command = [self.args.python, harness.ROOT / "benchmarks" / "pytorch_step.py", self.case.model, *flags]
        command += ["--memory-format", memory_format, "--threads", harness.cores(), *self.precision]
        return harness.run(command, harness.KEEP_FREED_MEMORY | self.environment()).report

    @cached_property
    def memory_format(self) -> str:
        """The faster on one rank's batch. One process decides, since waiting for the link would hide the difference."""
        candidates = [self.args.memory_format] if self.args.memory_format else harness.memory_formats(self.case.model)
        if len(candidates) == 1:
            return candidates[0]
        flags = ["--batch", math.ceil(self.case.batch / self.args.ranks), "--warmup", 1, "--steps", self.case.steps]
        flags += ["--devices", "cuda:0" if self.on_gpus else "cpu"]
        seconds = {name: self.run_pytorch(name, *flags)["seconds_per_step"] for name in candidates}
        say(f"PyTorch on one rank's batch: {', '.join(f'{name} {duration(s)}' for name, s in seconds.items())}")
        return min(seconds, key=seconds.__getitem__)

    def pytorch(self, peer: str) -> Sample:
        devices = f"cuda:{','.join(map(str, range(self.args.ranks)))}" if self.on_gpus else f"cpu:{self.args.ranks}"
        flags = ["--batch", self.case.batch, "--devices", devices, "--warmup", WARM_UP_STEPS]
        flags += ["--steps", self.case.steps, *(["--hybrid"] if peer == "hybrid" else [])]
        report = self.run_pytorch(self.memory_format, *flags)
        self.pytorch_used = f"{report['version']}, {self.memory_format}"
        return Sample(report["seconds_per_step"], report["loopback_bytes_per_step"])
