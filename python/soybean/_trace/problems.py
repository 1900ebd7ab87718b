"""Gathers all that cannot be honoured, so that a user hears of it at once."""

from __future__ import annotations

import inspect
from typing import Any

from soybean._native import InputError


def defined_at(code: Any) -> str:
    """The file and line of a function or a class, if it has any."""
    code = inspect.unwrap(getattr(code, "func", code))
    for candidate in (code, getattr(code, "backward", None), type(code).__call__):
        if found := getattr(candidate, "__code__", None):
            return f"{found.co_filename}:{found.co_firstlineno}"
    return ""


class Problems:
    def __init__(self) -> None:
        self._lines: dict[str, dict[str, None]] = {}
        self.has_raised = False

    def add(self, cause: str, line: str = "") -> None:
        self._lines.setdefault(cause, {})[line] = None

    def error(self) -> InputError:
        self.has_raised = True
        text = "".join(
            f"\n- {cause}" + "".join(f"\n    at {line}" for line in lines if line)
            for cause, lines in self._lines.items()
        )
        return InputError(f"SoyBean cannot train as PyTorch would, because of:{text}")

    def require_none(self) -> None:
        if self._lines:
            raise self.error()
