import pytest
import torch

from soybean import _tracer


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def traces(monkeypatch):
    calls = []
    export = _tracer.export
    monkeypatch.setattr(_tracer, "export", lambda *given: calls.append(given) or export(*given))
    return calls
