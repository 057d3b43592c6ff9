import pytest


@pytest.fixture
def data_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("NBSUPPORT_DATA", str(tmp_path))
    return tmp_path
