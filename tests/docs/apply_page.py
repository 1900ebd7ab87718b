"""Usage: apply_page.py PAGE ROOT OVERLAY. Writes the files that a page adds or changes under OVERLAY, and lists them.

A `cpp` block whose first line is a comment with a path is a new file. A `diff` block names a file of ROOT, and adds
its `+` lines after the one line that it quotes. It lists nothing if a reader has already followed the page in ROOT.
"""

import re
import sys
from pathlib import Path


def files_of(page, root):
    yield from re.findall(r"(?ms)^```cpp\n// (\S+)\n(.*?)^```", page)
    for name, quoted, added in re.findall(r"(?ms)^```diff\n--- (\S+)\n (.*?\n)(\+.*?)^```", page):
        text = (root / name).read_text(encoding="utf-8")
        if text.count(quoted) != 1:
            sys.exit(f"{name} must have this line once, since the page quotes it: {quoted}")
        yield name, text.replace(quoted, quoted + re.sub(r"(?m)^\+", "", added))


if __name__ == "__main__":
    page, root, overlay = map(Path, sys.argv[1:])
    content = page.read_text(encoding="utf-8")
    first_new_file, _ = next(files_of(content, root))
    files = {} if (root / first_new_file).exists() else dict(files_of(content, root))
    for name, text in files.items():
        path = overlay / name
        path.parent.mkdir(parents=True, exist_ok=True)
        # A file that keeps its time is not compiled again.
        if not path.exists() or path.read_text(encoding="utf-8") != text:
            path.write_text(text, encoding="utf-8")
    print(";".join(files), end="")
