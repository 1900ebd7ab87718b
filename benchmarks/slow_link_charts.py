"""The charts of slow_link.py."""

import math
from collections.abc import Callable, Iterable
from pathlib import Path

import charts
import loopback
from harness import MIB
from slow_link_results import CONTENDERS, PEERS, Point, Results, label

COLORS = dict(
    zip(CONTENDERS, (charts.GREEN, charts.ORANGE, charts.PURPLE, charts.BLUE, charts.GREY, charts.SILVER), strict=True)
)
PANELS_PER_ROW = 3


def group(points: Iterable[Point], title: Callable[[Point], str]) -> dict[str, list[Point]]:
    groups: dict[str, list[Point]] = {}
    for point in points:
        groups.setdefault(title(point), []).append(point)
    return groups


def baseline(point: Point) -> str:
    return next(name for name in ("ddp", "data", *point.samples) if name in point.samples)


def draw_headline(results: Results, path: Path) -> None:
    """A group of bars for each model and batch, at the first rate."""
    points = [point for point in results.points if point.rate == results.points[0].rate]
    contenders, reference = list(points[0].samples), baseline(points[0])
    count = len(contenders)
    title = f"Link: {loopback.describe(points[0].rate)}. {results.setup}"
    figure = charts.make_figure(title, 9, 1.3 + 0.24 * count * len(points))
    speed, wire = figure.subplots(1, 2, sharey=True)
    for side, name in enumerate(contenders):
        places = [row + 0.85 * ((side + 0.5) / count - 0.5) for row in range(len(points))]
        style = {"height": 0.8 / count, "color": COLORS[name]}
        bars = speed.barh(places, [point.speedup(name, reference) for point in points], label=label(name), **style)
        speed.bar_label(bars, fmt="%.2f", padding=3)
        bars = wire.barh(places, [point.wire_bytes(name) / MIB for point in points], **style)
        wire.bar_label(bars, fmt="%.0f", padding=3)
    speed.set_yticks(range(len(points)), [f"{point.model}\nbatch {point.batch}" for point in points])
    speed.invert_yaxis()
    for axes, name in ((speed, f"speed-up over {label(reference)}"), (wire, "MiB on the wire per step")):
        axes.set_xlabel(name)
        axes.margins(x=0.15)
    figure.legend(loc="outside lower center", ncols=count, frameon=False, columnspacing=1)
    charts.save(figure, path)


def draw_sweep(
    title: str, panels: dict[str, list[Point]], quantity: str, tick: Callable[[Point], str], path: Path
) -> None:
    """Each panel's points lie along its horizontal axis, in the order given."""
    rows, columns = math.ceil(len(panels) / PANELS_PER_ROW), min(len(panels), PANELS_PER_ROW)
    figure = charts.make_figure(title, 9, 0.8 + 2.6 * rows)
    for number, (heading, points) in enumerate(panels.items(), 1):
        axes, reference = figure.add_subplot(rows, columns, number), baseline(points[0])
        for name in points[0].samples:
            style = {"color": COLORS[name], "marker": ".", "linestyle": "--" if name in PEERS else "-"}
            axes.plot([point.speedup(name, reference) for point in points], label=label(name), **style)
        axes.set_xticks(range(len(points)), [tick(point) for point in points])
        axes.set(title=heading, xlabel=quantity, ylabel=f"speed-up over {label(reference)}", ylim=(0, None))
    lines, names = figure.axes[0].get_legend_handles_labels()
    figure.legend(lines, names, loc="outside lower center", ncols=len(names), frameon=False, columnspacing=1)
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
