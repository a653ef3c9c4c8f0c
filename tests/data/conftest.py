import pytest

from gtscale.data import source
from gtscale.data.readers import ogb
from gtscale.data.readers.tables import text


@pytest.fixture
def small_chunks(monkeypatch):
    """Make small graphs cross the chunk boundaries that large ones do."""
    monkeypatch.setattr(source, "CHUNK", 32)
    monkeypatch.setattr(text, "BLOCK_BYTES", 256)
    monkeypatch.setattr(ogb, "_BLOCK_BYTES", 1024)
