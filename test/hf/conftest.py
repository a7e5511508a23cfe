import pytest
from recording import Recordings

from torchqkern.hf import _replay
from torchqkern.hf.decoder import forward
from torchqkern.hf.decoder.composed import ComposedLayer


@pytest.fixture
def recordings(monkeypatch):
    """Has the CPU decode as a GPU does."""
    made = Recordings()
    monkeypatch.setattr(_replay, "recorder_for", made.recorder_for)
    monkeypatch.setattr(forward, "kind_for", lambda device: ComposedLayer)
    return made
