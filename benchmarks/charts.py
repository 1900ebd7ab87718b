"""The charts' common style. This is the only module that needs matplotlib."""

from pathlib import Path
from typing import Any

from matplotlib import rcParams
from matplotlib.figure import Figure

GREEN, ORANGE, BLUE, GREY = "#00875f", "#d55e00", "#0072b2", "#777777"
PURPLE, SILVER = "#cc79a7", "#b5b5b5"

# Text stays text, which keeps the files small, and the same figures give the same bytes.
rcParams["svg.fonttype"] = "none"
rcParams["svg.hashsalt"] = "soybean"
rcParams["font.sans-serif"] = ["DejaVu Sans", "Verdana", "Arial"]
rcParams["font.size"] = 9
rcParams["axes.spines.top"] = rcParams["axes.spines.right"] = False


def make_figure(title: str, width: float, height: float) -> Any:
    figure = Figure(figsize=(width, height), layout="constrained")
    figure.suptitle(title)
    return figure


def save(figure: Any, path: Path) -> None:
    figure.savefig(path, metadata={"Date": None, "Creator": None})
    path.write_text("".join(f"{line.strip()}\n" for line in path.read_text("utf-8").splitlines()), "utf-8")
