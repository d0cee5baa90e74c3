import pytest

import tensorkeep as tk
from tests.faults.sites import Site


@pytest.fixture
def tally(request):
    """Prints what a test counted, for `make stress` to show."""

    def show(**counts):
        figures = ", ".join(f"{name.replace('_', ' ')} {n:,}" for name, n in counts.items())
        print(f"\n{request.node.name}: {figures}")

    return show


@pytest.fixture
def site(request, tmp_path):
    """The site that the test's parameter names."""
    name, url, store = request.param, tmp_path / "registry", None
    if name not in ("sqlite", "server", "shared"):
        store = request.getfixturevalue("s3_url") if "s3" in name else url / "store"
        url = request.getfixturevalue("postgres_url")
    with Site(name, tk.Registry(url, store=store, mlflow=False)).connected() as site:
        yield site
