import resource

import pytest

import tensorkeep as tk
from tensorkeep import settings


@pytest.mark.parametrize(
    ("cpus", "files", "workers", "warns"),
    [(1, 1024, 0, False), (6, 1024, 4, False), (64, 1024, 4, True), (64, 255, 0, True)],
)
def test_num_workers(monkeypatch, caplog, cpus, files, workers, warns):
    monkeypatch.setattr(settings, "cpus", lambda: cpus)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (files, files))
    assert tk.num_workers() == workers
    assert ("ulimit -n" in caplog.text) == warns


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://me:hunter2@127.0.0.1:1/db",
        "postgresql://me:hun@ter2@127.0.0.1:port/db",
        "postgres://me@127.0.0.1:1/db?password=hunter2",
        "mysql://me:hunter2@127.0.0.1/db",
    ],
)
def test_a_password_reaches_no_error(url):
    with pytest.raises(tk.TensorkeepError) as raised:
        tk.Registry(url).runs()
    assert "ter2" not in str(raised.value)
    assert raised.value.__cause__ is None
