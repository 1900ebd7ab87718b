"""The charts of slow_link.py."""

import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import charts
import loopback
from harness import MIB
from slow_link_results import PEERS, Point, Results, label

# Ours are in colours, and PyTorch's in greys and browns.
COLORS = {
    **{"auto": charts.GREEN, "data": charts.ORANGE, "model": charts.PURPLE, "owt": charts.BLUE},
    **{"fsdp": "#e69f00", "tensor": "#5e3c99", "pipeline": "#f0e442", "single": "#56b4e9"},
    **{"ddp": charts.GREY, "hybrid": charts.SILVER, "fsdp2": "#333333", "tp": "#8c6d46", "pp": "#cdb891"},
}
LEGEND_COLUMNS = 4
PANELS_PER_ROW = 3


def group(points: Iterable[Point], title: Callable[[Point], str]) -> dict[str, list[Point]]:
    groups: dict[str, list[Point]] = {}
    for point in points:
        groups.setdefault(title(point), []).append(point)
    return groups


def baseline(point: Point) -> str:
    return next(name for name in ("ddp", "data", *point.samples) if name in point.samples)


def add_legend(figure: Any, marks: dict[str, Any]) -> None:
    figure.legend(marks.values(), marks.keys(), loc="outside lower center", ncols=LEGEND_COLUMNS, frameon=False)


def draw_headline(results: Results, path: Path) -> None:
    """A group of bars for each model and batch, at the first rate."""
    points = [point for point in results.points if point.rate == results.points[0].rate]
    references = " or ".join(dict.fromkeys(label(baseline(point)) for point in points))
    title = f"Link: {loopback.describe(points[0].rate)}. {results.setup}"
    figure = charts.make_figure(title, 9, 1.5 + 0.2 * sum(len(point.samples) + 1 for point in points))
    speed, wire = figure.subplots(1, 2, sharey=True)
    top, middles, legend = 0, [], {}
    for point in points:
        for place, name in enumerate(point.samples, top):
            legend[label(name)] = speed.barh(place, point.speedup(name, baseline(point)), color=COLORS[name])
            speed.bar_label(legend[label(name)], fmt="%.2f", padding=3)
            wire.bar_label(wire.barh(place, point.wire_bytes(name) / MIB, color=COLORS[name]), fmt="%.0f", padding=3)
        middles.append(top + (len(point.samples) - 1) / 2)
        top += len(point.samples) + 1
    speed.set_yticks(middles, [f"{point.model}\nbatch {point.batch}" for point in points])
    speed.invert_yaxis()
    for axes, name in ((speed, f"speed-up over {references}"), (wire, "MiB on the wire per step")):
        axes.set_xlabel(name)
        axes.margins(x=0.15)
    add_legend(figure, legend)
    charts.save(figure, path)


def draw_sweep(
    title: str, panels: dict[str, list[Point]], quantity: str, tick: Callable[[Point], str], path: Path
) -> None:
    """Each panel's points lie along its horizontal axis, in the order given."""
    rows, columns = math.ceil(len(panels) / PANELS_PER_ROW), min(len(panels), PANELS_PER_ROW)
    figure = charts.make_figure(title, 9, 0.8 + 2.6 * rows)
    legend = {}
    for number, (heading, points) in enumerate(panels.items(), 1):
        axes, reference = figure.add_subplot(rows, columns, number), baseline(points[0])
        for name in points[0].samples:
            style = {"color": COLORS[name], "marker": ".", "linestyle": "--" if name in PEERS else "-"}
            speedups = [p.speedup(name, reference) if {name, reference} <= set(p.samples) else math.nan for p in points]
            (legend[label(name)],) = axes.plot(speedups, **style)
        axes.set_xticks(range(len(points)), [tick(point) for point in points])
        axes.set(title=heading, xlabel=quantity, ylabel=f"speed-up over {label(reference)}", ylim=(0, None))
    add_legend(figure, legend)
    charts.save(figure, path)


def draw(results: Results, folder: Path) -> None:
    draw_headline(results, folder / "slow_link.svg")
    title, points = str(results.setup), results.points
    by_rate = group(sorted(points, key=lambda p: p.rate or math.inf), lambda p: f"{p.model}, batch {p.batch}")
    if len(by_rate) < len(points):
        path = folder / "slow_link_by_rate.svg"
        draw_sweep(title, by_rate, "link", lambda p: loopback.describe(p.rate).replace(" ", "\n"), path)
    by_batch = group(sorted(points, key=lambda p: p.batch), lambda p: f"{p.model}, {loopback.describe(p.rate)}")
    if len(by_batch) < len(points):
        draw_sweep(title, by_batch, "batch", lambda p: str(p.batch), folder / "slow_link_by_batch.svg")
