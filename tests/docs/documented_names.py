"""Usage: documented_names.py PAGE. Prints a declaration for each op and public type that the library's page names.

The compiler refuses any of those that the installed headers lack.
"""

import re
import sys
from pathlib import Path


def names_between(page, start, end):
    text = page[page.index(start) :]
    names = re.findall(r"`(\w+)`", text[len(start) : text.index(end)])
    if not names:
        sys.exit(f"the page has no names after {start!r}")
    return names


if __name__ == "__main__":
    page = Path(sys.argv[1]).read_text(encoding="utf-8")
    plain = names_between(page, "### Ops", "The general ops") + names_between(
        page, "## What is public", "Everything else"
    )
    general = names_between(page, "| kind | functions |", "The headers in")
    for name in [*plain, *(f"ops::{name}" for name in general)]:
        print(f"using soybean::{name};")
