"""Checks that includes point one way, as docs/contributing/architecture.md orders the folders."""

import re
import sys
from pathlib import Path

# A folder may include itself and the rows above its own. The folders of one row know nothing of each other.
ORDERS = [
    [["engine"], ["ops", "tiling", "data"], ["models"], ["train"], ["soybean", "apps", "python"]],
    [[f"engine/{name}"] for name in ("core", "graph", "program", "device", "comm", "runtime")],
    [[f"tiling/{name}"] for name in ("plan", "lower", "cost", "search", "report")],
]


def place(path: str, order: list[list[str]]) -> tuple[int, str] | None:
    """The row and folder of a file, if the order has one for it."""
    found = [(row, folder) for row, folders in enumerate(order) for folder in folders if path.startswith(folder + "/")]
    return found[0] if found else None


def faults(root: Path) -> list[str]:
    found = []
    for file in sorted(path for row in ORDERS[0] for folder in row for path in (root / folder).rglob("*")):
        if file.suffix not in {".h", ".cpp", ".cu", ".cuh"}:
            continue
        name = file.relative_to(root).as_posix()
        for included in re.findall(r'^#include "(.+)"', file.read_text(encoding="utf-8"), re.MULTILINE):
            for order in ORDERS:
                own, other = place(name, order), place(included, order)
                if own and other and own != other and other[0] >= own[0]:
                    found.append(f"{name}: {own[1]}/ may not include {included}")
    return found


if __name__ == "__main__":
    sys.exit("\n".join(faults(Path(sys.argv[1]))) or None)
