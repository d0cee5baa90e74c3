import os

import pytest

from tests.services import use_s3


@pytest.fixture
def aws_home(monkeypatch, tmp_path):
    """An empty ~/.aws and no AWS_* settings, so that nothing finds this machine's credentials."""
    for name in [name for name in os.environ if name.upper().startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("BOTO_CONFIG", os.devnull)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    (tmp_path / ".aws").mkdir()
    return tmp_path / ".aws"


@pytest.fixture
def s3_url(s3, aws_home, monkeypatch):
    return use_s3(s3, monkeypatch)
