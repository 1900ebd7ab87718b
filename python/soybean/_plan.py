"""How a model is split, beside the baselines."""

import html
import json
from pathlib import Path
from typing import Any

from soybean import _memory, _native
from soybean._trainer import Trainer


class Plan:
    """Prints as `soybean plan` does, and draws itself in a notebook.

    The keys of `soybean plan --json`, such as `bytes_per_step` and `predicted_seconds`, are its attributes.
    """

    def __init__(self, session: _native.Session, trainer: Trainer) -> None:
        self._text, self._json, self._page = session.report(
            type(trainer.model).__name__, _memory.host_bytes(trainer.catalogue, trainer.updates, trainer.moments)
        )
        #: The training graph, with a line for each of the engine's ops.
        self.graph = session.graph()

    def as_dict(self) -> dict[str, Any]:
        return dict(json.loads(self._json))

    def save_html(self, path: str | Path) -> None:
        """Writes a page that draws where each tensor lies and where the bytes go."""
        Path(path).write_text(self._page, encoding="utf-8")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in (keys := self.as_dict()):
            raise AttributeError(f"a plan has no {name!r}")
        return keys[name]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self.as_dict()]

    def __repr__(self) -> str:
        return self._text.rstrip("\n")

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles to itself.
        style = "width: 100%; height: 40em; border: 0"
        return f'<iframe sandbox title="SoyBean\'s plan" style="{style}" srcdoc="{html.escape(self._page)}"></iframe>'
