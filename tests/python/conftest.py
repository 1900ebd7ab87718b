import pytest
import torch

from soybean import _compiler


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def compiled(monkeypatch):
    """The recordings that have been compiled since the test began."""
    queries = []
    capture = _compiler.Capture
    monkeypatch.setattr(
        _compiler, "Capture", lambda *given, **named: queries.append(given[0]) or capture(*given, **named)
    )
    return queries
