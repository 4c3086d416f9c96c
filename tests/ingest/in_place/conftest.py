import pytest

from streamds.format import parquet
from streamds.sources import records


@pytest.fixture(autouse=True)
def small_parts(monkeypatch, tmp_path):
    """A few kilobytes are enough to be cut into parts, blocks and segments."""
    monkeypatch.setattr(parquet, "_LARGEST_BLOCK", 2000)
    monkeypatch.setattr(parquet, "_BLOCK_BYTES", 700)
    monkeypatch.setattr(records, "_SMALLEST_SECTION", 2000)
    monkeypatch.setattr(records, "_SEGMENT_BYTES", 500)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
