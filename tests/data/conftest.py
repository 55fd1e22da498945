import pytest


@pytest.fixture(autouse=True)
def isolate_cache(tmp_path_factory, monkeypatch):
    """Decoding a dataset reads every cache entry to evict stale ones, so a shared cache makes each test slower."""
    monkeypatch.setenv("CGAN_CACHE", str(tmp_path_factory.mktemp("cache")))
