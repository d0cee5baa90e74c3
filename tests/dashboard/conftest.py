import h5py
import numpy as np
import pytest

import tensorkeep as tk
from tests.dashboard.browser import chromium, dashboard


@pytest.fixture(scope="package")
def browser():
    from playwright.sync_api import expect

    expect.set_options(timeout=30_000)
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("dashboard")


@pytest.fixture(scope="package")
def shared_registry(folder):
    """Each test adds runs of its own."""
    return tk.Registry(folder / "registry", mlflow=False)


@pytest.fixture(scope="package")
def data(folder):
    """A --data folder with 30 samples; the image of sample i has the value i in one corner."""
    (folder / "data").mkdir()
    with h5py.File(folder / "data" / "corners.h5", "w") as file:
        for i in range(30):
            image = np.zeros((12, 16, 3), "u1")
            image[0, 0] = i
            file[f"sample_{i}/image"] = image
            file[f"sample_{i}/heatmap"] = np.linspace(0, 1, 12 * 16).reshape(12, 16)
            file[f"sample_{i}/junc_points"] = [[1, 2], [9, 13], [4, 4]]
            file[f"sample_{i}/line_map"] = np.eye(3)[::-1]
            file[f"sample_{i}/label"] = 100 + i
    with h5py.File(folder / "private.h5", "w") as file:
        file["secret"] = 1
    (folder / "data" / "shortcut.h5").symlink_to(folder / "private.h5")
    return folder / "data"


@pytest.fixture(scope="package")
def server(folder, data):
    with dashboard(folder, "--data", data) as server:
        yield server


@pytest.fixture(scope="package")
def profile(browser):
    """One for all tests, so that the page's scripts are fetched and compiled once."""
    return browser.new_context(viewport={"width": 1440, "height": 1100})


@pytest.fixture
def page(profile, server):
    """Fails its test on a request to another host, a script error, or a logged traceback."""
    page, faults = profile.new_page(), []
    logged = len(server.log.read_text())
    inside = ("http://127.0.0.1:", "data:", "blob:")
    page.on("request", lambda request: request.url.startswith(inside) or faults.append(request))
    page.on("pageerror", lambda error: faults.append(error))
    yield page
    page.close()
    assert not faults
    assert "Traceback" not in server.log.read_text()[logged:]
