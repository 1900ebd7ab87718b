"""Gathers all that cannot be honoured, so that a user hears of it at once."""

from __future__ import annotations

import functools
import inspect
import linecache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from soybean._native import InputError

LIBRARY_FOLDERS = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[1]}/")


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        text = linecache.getline(self.file, self.number).strip()
        return f"{self.file}:{self.number}" + (f": {text}" if text else "")


@functools.lru_cache(maxsize=4096)
def is_users(file: str) -> bool:
    """Whether it is neither PyTorch's nor ours."""
    return not file.startswith(LIBRARY_FOLDERS)


def defined_at(code: Any) -> Line | None:
    """That of a function or a class, if it has any."""
    code = inspect.unwrap(getattr(code, "func", code))
    for candidate in (code, getattr(code, "backward", None), type(code).__call__):
        if found := getattr(candidate, "__code__", None):
            return Line(found.co_filename, found.co_firstlineno)
    return None


class Problems:
    def __init__(self) -> None:
        self._lines: dict[str, dict[Line | None, None]] = {}

    def __bool__(self) -> bool:
        return bool(self._lines)

    def add(self, cause: str, line: Line | None = None) -> None:
        self._lines.setdefault(cause, {})[line] = None

    def extend(self, others: Problems) -> None:
        for cause, lines in others._lines.items():
            self._lines.setdefault(cause, {}).update(lines)

    def error(self) -> InputError:
        text = "".join(
            f"\n- {cause}" + "".join(f"\n    at {line}" for line in lines if line)
            for cause, lines in self._lines.items()
        )
        return InputError(f"SoyBean cannot train as PyTorch would, because of:{text}")

    def require_none(self) -> None:
        if self._lines:
            raise self.error()
