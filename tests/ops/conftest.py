"""Keeps each test's tuning results and validation setting to itself."""

import pytest


@pytest.fixture(autouse=True)
def cache_dir(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENJET_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("TOKENJET_VALIDATE_OPS", raising=False)
    return tmp_path / "cache"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
