"""What slow_link.py measures, as it is saved in slow_link.json."""

import json
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path

import harness
import loopback

STRATEGIES = ("auto", "data", "model", "owt", "fsdp", "tensor", "pipeline")
ALONE = "single"  # one of our ranks, with the whole batch and no more cores than a rank has
PEERS = {
    "ddp": "PyTorch DDP",
    "hybrid": "PyTorch DDP + DTensor",
    "fsdp2": "PyTorch FSDP2",
    "tp": "PyTorch tensor parallel",
    "pp": "PyTorch pipeline",
}
CONTENDERS = (*STRATEGIES, ALONE, *PEERS)


@dataclass(frozen=True)
class Setup:
    machine: str
    devices: str  # cpu or cuda
    ranks: int
    workers: int  # of each rank
    rounds: int
    element_bytes: int = 4  # of what is sent

    def __str__(self) -> str:
        workers = f" of {self.workers} workers" if self.workers > 1 else ""
        return f"{self.ranks} {'GPU' if self.devices == 'cuda' else 'CPU'} ranks{workers} on {self.machine}"


@dataclass(frozen=True)
class Sample:
    """A step of one contender in one round. PyTorch has the first two, and only data on CPUs has the last two."""

    seconds: float
    wire_bytes: float  # by the kernel's count
    planned_bytes: int = 0  # between ranks
    forward_seconds: float = 0
    rank_flops: float = 0  # per second, in a large matrix product


@dataclass(frozen=True)
class Point:
    """Every contender on one model, batch and link."""

    model: str
    batch: int
    rate: loopback.Rate
    parameters: int | None  # known if any of ours ran
    pytorch: str | None  # its version and memory format, if it ran
    samples: dict[str, list[Sample]]  # by contender, one for each round
    context: int | None = None  # the tokens in a language model's row
    failures: dict[str, str] = field(default_factory=dict)  # the error of each peer that could not run

    @property
    def title(self) -> str:
        return describe_case(self.model, self.batch, self.context, self.rate)

    @property
    def strategies(self) -> list[str]:
        return [contender for contender in self.samples if contender in STRATEGIES]

    @property
    def rank_flops(self) -> float:
        """Zero if it was not measured."""
        return statistics.median([sample.rank_flops for sample in self.samples.get("data", [])] or [0])

    def rounds(self, contender: str) -> list[float]:
        return [sample.seconds for sample in self.samples[contender]]

    def seconds(self, contender: str) -> float:
        return statistics.median(self.rounds(contender))

    def wire_bytes(self, contender: str) -> float:
        return statistics.median(sample.wire_bytes for sample in self.samples[contender])

    def forward_seconds(self, contender: str) -> float:
        return statistics.median(sample.forward_seconds for sample in self.samples[contender])

    def speedup(self, contender: str, over: str) -> float:
        return harness.median_ratio(self.rounds(over), self.rounds(contender))


@dataclass(frozen=True)
class Results:
    setup: Setup
    points: list[Point]

    def json(self) -> str:
        return json.dumps(asdict(self), indent=2) + "\n"

    @staticmethod
    def read(path: Path) -> "Results":
        saved = json.loads(path.read_text())
        for point in saved["points"]:
            point["samples"] = {name: [Sample(**s) for s in samples] for name, samples in point["samples"].items()}
        return Results(Setup(**saved["setup"]), [Point(**point) for point in saved["points"]])


def describe_case(model: str, batch: int, context: int | None, rate: loopback.Rate) -> str:
    return f"{model}, batch {batch}{f' x {context}' if context else ''}, {loopback.describe(rate)}"


def label(contender: str) -> str:
    return "soybean, one rank" if contender == ALONE else PEERS.get(contender, f"soybean {contender}")
