"""The Markdown of slow_link.py: each contender's time, and the measured ratios beside their targets."""

import operator
from collections.abc import Iterator
from typing import NamedTuple

import harness
import loopback
from harness import duration, mebibytes
from slow_link_results import ALONE, PEERS, Point, Results, Setup, label

# The least speed-up of auto over each baseline, for two CPU ranks on a link of TARGET_RATE or of TARGET_BALANCE.
# It must also be ahead of every other peer. The keys are the model, the batch and the context.
TARGET_SPEEDUPS: dict[tuple[str, int, int | None], dict[str, float]] = {
    ("alexnet", 32, None): {"data": 2, "ddp": 2.5},
    ("vgg16", 8, None): {"data": 1.5, "ddp": 2},
    ("gpt2", 2, 128): {ALONE: 1.4, "ddp": 2.5},
}
TARGET_RATE = 1e9
TARGET_BALANCE = 700  # FLOP per byte, as of a 10 TFLOP/s GPU on a 14 GB/s bus
BALANCE_TOLERANCE = 0.15
WIRE_ALLOWANCE = 1.2
WIRE_TOLERANCE = 0.03
COMPARISONS = {"at least": operator.ge, "above": operator.gt, "at most": operator.le, "exactly": operator.eq}


class Check(NamedTuple):
    ratio: str
    measured: float
    target: str
    met: bool


def check(ratio: str, measured: float, comparison: str, bound: float) -> Check:
    return Check(ratio, measured, f"{comparison} {bound:g}", COMPARISONS[comparison](measured, bound))


def balance(point: Point, rate: float) -> float:
    """The FLOPs that a rank does while it sends a byte."""
    return point.rank_flops / (rate / 8)


def speed_checks(setup: Setup, point: Point) -> Iterator[Check]:
    targets = TARGET_SPEEDUPS.get((point.model, point.batch, point.context))
    if not (targets and point.rate and (setup.devices, setup.ranks) == ("cpu", 2)):
        return
    if point.rate != TARGET_RATE and abs(balance(point, point.rate) / TARGET_BALANCE - 1) > BALANCE_TOLERANCE:
        return
    bounds = {name: ("at least", least) for name, least in targets.items()}
    bounds |= {name: ("above", 1) for name in PEERS if name not in targets}
    for baseline, bound in bounds.items():
        if {"auto", baseline} <= point.samples.keys():
            yield check(f"speed-up of auto over {label(baseline)}", point.speedup("auto", baseline), *bound)
    if "data" in point.samples and "data" in targets:
        link = setup.ranks * point.rate / 8
        allowed = [WIRE_ALLOWANCE * s.planned_bytes / link + s.forward_seconds for s in point.samples["data"]]
        ratio = harness.median_ratio(point.rounds("data"), allowed)
        yield check(f"data's step / ({WIRE_ALLOWANCE} x wire time + forward pass)", ratio, "at most", 1)
        if "ddp" in point.samples:
            yield check("data's step / PyTorch DDP's", point.speedup("ddp", "data"), "at most", 1)


def byte_checks(setup: Setup, point: Point) -> Iterator[Check]:
    if setup.devices == "cuda" and point.rate is None:  # NCCL does not use sockets then
        return
    for strategy in point.strategies:
        if not (planned := point.samples[strategy][0].planned_bytes):
            continue
        ratio = point.wire_bytes(strategy) / planned
        met = abs(ratio - 1) <= WIRE_TOLERANCE
        yield Check(f"{strategy}: wire bytes / planned between ranks", ratio, f"1 within {WIRE_TOLERANCE:.0%}", met)
        # A language model also sends its gradients' norm, and need not send the positions beyond its context.
        if strategy == "data" and point.parameters and not point.context:
            ratio = planned / (setup.element_bytes * point.parameters)
            yield check("data: planned between ranks / parameters' bytes", ratio, "exactly", 2 * (setup.ranks - 1))


def times_table(points: list[Point]) -> str:
    baselines = [name for name in ("data", ALONE, "ddp", "hybrid") if any(name in point.samples for point in points)]
    header = ["case", "program", "step", "spread", *(f"over {name}" for name in baselines), "on the wire", "forward"]
    rows = [
        [
            *(point.title, label(name), duration(point.seconds(name)), f"{harness.spread(point.rounds(name)):.0%}"),
            *(f"{point.speedup(name, over):.2f}" if over in point.samples else "" for over in baselines),
            mebibytes(point.wire_bytes(name)),
            duration(point.forward_seconds(name)) if point.forward_seconds(name) else "",
        ]
        for point in points
        for name in point.samples
    ]
    return (
        f"{harness.table(header, rows, labels=2)}\n\n"
        'A step is the median of the rounds, and spread is their range over it. "Over" is a speed-up: the median of\n'
        "each round's ratio. The kernel counts the bytes on the wire, per step and with the packets' headers."
    )


def targets_table(results: Results) -> str:
    rows = [
        [point.title, found.ratio, f"{found.measured:.3f}", found.target, harness.verdict(found.met)]
        for point in results.points
        for found in (*speed_checks(results.setup, point), *byte_checks(results.setup, point))
    ]
    table = harness.table(["case", "ratio", "measured", "target", "met"], rows, labels=2)
    return f"{table}\n\nWire time is a rank's planned bytes over the link's rate." if rows else ""


def balance_table(points: list[Point]) -> str:
    rows = [
        [
            point.title,
            f"{point.rank_flops / 1e9:,.0f}",
            f"{balance(point, point.rate):,.0f}",
            f"{8 * point.rank_flops / TARGET_BALANCE / loopback.UNITS['mbit']:.0f}mbit",
        ]
        for point in points
        if point.rate and point.rank_flops
    ]
    header = ["case", "a rank's GFLOP/s", "FLOP per byte", f"--rates for {TARGET_BALANCE} FLOP per byte"]
    return harness.table(header, rows) if rows else ""


def markdown(results: Results) -> str:
    points = results.points
    peers = dict.fromkeys(f"{p.model}, batch {p.batch}: PyTorch {p.pytorch}." for p in points if p.pytorch)
    heading = f"{results.setup}; --rounds {results.setup.rounds}. Rates are each rank's, each way."
    failures = [f"{p.title}: {label(name)} could not run: {why}" for p in points for name, why in p.failures.items()]
    parts = [heading, times_table(points), *failures, targets_table(results), balance_table(points), "\n".join(peers)]
    return "\n\n".join(filter(None, parts)) + "\n"
