"""Starts the contenders of slow_link.py on the private loopback, and times them."""

import argparse
import math
import os
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import harness
import loopback
import mpi
from harness import duration, say
from slow_link_results import ALONE, PEERS, Point, Sample, describe_case, label

WARM_UP_STEPS = 2  # as in soybean bench
MPICH_ON_LOOPBACK = {"MPIR_CVAR_NOLOCAL": "1", "FI_PROVIDER": "tcp", "UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "lo"}
# InfiniBand is outside the namespace's control, so it is off at every rate.
NCCL_ON_THIS_MACHINE = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_NET": "Socket", "NCCL_IB_DISABLE": "1"}
NCCL_ON_SOCKETS = {"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1", "NCCL_NVLS_ENABLE": "0", "NCCL_MNNVL_ENABLE": "0"}


@dataclass(frozen=True)
class Case:
    model: Path
    batch: int
    context: int | None  # the tokens in a row, for a language model
    steps: int  # timed in each round
    contenders: list[str]

    @property
    def flags(self) -> list[object]:
        return ["--batch", self.batch, *(["--context", self.context] if self.context else [])]


def can_split(args: argparse.Namespace) -> bool:
    """Whether pytorch_split_step.py can do what is asked. Where it cannot, a language model's only peer is DDP."""
    return bool(args.devices == "cpu" and args.precision != "bf16")


def one_gpu_each(ranks: int) -> dict[str, str]:
    """Hides the other GPUs, which soybean's ranks would share out among themselves."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(ranks))))
    return {"CUDA_VISIBLE_DEVICES": ",".join(visible.split(",")[:ranks])}


def bytes_between_ranks(plan: Any, ranks: int) -> int:
    """The first cuts divide the ranks, and the rest divide a rank's workers."""
    if plan["devices"] == ranks:
        return int(plan["bytes_per_step"])
    return sum(sent for cut, sent in enumerate(plan["bytes_per_cut"]) if math.prod(plan["cuts"][:cut]) < ranks)


class Contest:
    """Measures one case, at any number of link rates."""

    def __init__(self, case: Case, args: argparse.Namespace, link: loopback.PrivateLoopback) -> None:
        self.case, self.args, self.link = case, args, link
        self.on_gpus = args.devices == "cuda"
        self.precision = ["--precision", args.precision] if args.precision else []
        self.parameters: int | None = None
        self.pytorch_used: str | None = None
        self.planned_bytes: dict[str, int] = {}  # by strategy

    def measure(self, rate: loopback.Rate) -> Point:
        self.link.limit(rate, self.args.ranks)
        case = self.case
        samples: dict[str, list[Sample]] = {contender: [] for contender in case.contenders}
        failures: dict[str, str] = {}
        title = describe_case(case.model.stem, case.batch, case.context, rate)
        for number, contender in harness.take_turns(case.contenders, self.args.rounds):
            if contender in failures:
                continue
            try:
                sample = self.sample(contender)
            except harness.ProgramError as error:
                if contender not in PEERS:
                    raise
                say(f"{error}\n{title}: {label(contender)} could not run, and is left out")
                failures[contender] = error.reason
                del samples[contender]
                continue
            say(f"{title}: round {number}/{self.args.rounds}: {label(contender)}: {duration(sample.seconds)}")
            samples[contender].append(sample)
        if not samples:
            sys.exit(f"{title}: no contender could run")
        measured = (self.parameters, self.pytorch_used, samples)
        return Point(case.model.stem, case.batch, rate, *measured, case.context, failures)

    def sample(self, contender: str) -> Sample:
        if contender not in PEERS:
            return self.soybean_alone() if contender == ALONE else self.soybean(contender)
        return self.pytorch_split(contender) if self.case.context and can_split(self.args) else self.pytorch(contender)

    def environment(self) -> dict[str, str]:
        if not self.on_gpus:
            return {}
        return NCCL_ON_THIS_MACHINE | one_gpu_each(self.args.ranks) | (NCCL_ON_SOCKETS if self.link.limited else {})

    def run_soybean(self, name: str, *flags: object) -> Any:
        devices = "cuda" if self.on_gpus else f"cpu:{self.args.workers}"
        command = [*mpi.launcher(self.args.mpirun, over_tcp=True), "-np", self.args.ranks]
        command += [self.args.soybean, name, self.case.model, *self.case.flags, "--devices", devices, *flags, "--json"]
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
        if strategy not in self.planned_bytes:
            plan = self.run_soybean("plan", "--strategy", strategy, *self.precision)
            self.parameters = plan["parameters"]
            self.planned_bytes[strategy] = bytes_between_ranks(plan, self.args.ranks)
        (result,) = bench["results"]
        profile = (result["forward_seconds"], bench["device"]["flops"] * self.args.workers) if layers else ()
        return Sample(result["seconds_per_step"], wire_bytes, self.planned_bytes[strategy], *profile)

    def soybean_alone(self) -> Sample:
        threads = max(harness.cores() // (self.args.ranks * self.args.workers), 1)
        devices = ["cuda:0"] if self.on_gpus else [f"cpu:{self.args.workers}", "--threads", threads]
        flags = [*self.case.flags, "--strategies", "auto", "--steps", self.case.steps, *self.precision]
        (result,) = harness.soybean(self.args, "bench", self.case.model, "--devices", *devices, *flags).report[
            "results"
        ]
        return Sample(result["seconds_per_step"], 0)

    def pytorch_split(self, peer: str) -> Sample:
        command = [self.args.python, harness.ROOT / "benchmarks" / "pytorch_split_step.py", self.case.model]
        command += [*self.case.flags, "--split", peer, "--ranks", self.args.ranks, "--threads", harness.cores()]
        command += ["--warmup", WARM_UP_STEPS, "--steps", self.case.steps]
        report = harness.run(command, harness.KEEP_FREED_MEMORY).report
        self.pytorch_used = f"{report['version']}, each split checked against one process"
        return Sample(report["seconds_per_step"], report["loopback_bytes_per_step"])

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
        flags = [*self.case.flags, "--devices", devices, "--warmup", WARM_UP_STEPS]
        flags += ["--steps", self.case.steps, *(["--hybrid"] if peer == "hybrid" else [])]
        report = self.run_pytorch(self.memory_format, *flags)
        self.pytorch_used = f"{report['version']}, {self.memory_format}"
        return Sample(report["seconds_per_step"], report["loopback_bytes_per_step"])
