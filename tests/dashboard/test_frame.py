import psutil
import pytest
from playwright.sync_api import expect

import tensorkeep as tk
from tests.dashboard.browser import dashboard
from tests.dashboard.using import figure, fill, params, train, visit


def test_signing_in_to_an_empty_read_only_dashboard_that_then_fills(page, tmp_path):
    with dashboard(tmp_path, "--read-only", TENSORKEEP_UI_PASSWORD="pässword &1") as server:
        visit(page, server, "checkpoint", tab="difference")
        fill(page, "Password", "wrong")
        expect(page.get_by_role("alert")).to_have_text("That is not the password.")
        fill(page, "Password", "pässword &1")
        expect(page.get_by_role("heading", name="No runs yet")).to_be_visible()
        expect(page.locator("code").first).to_contain_text("start_run")
        assert params(page) == {"tab": ["difference"]}
        assert not (tmp_path / "registry").exists()

        train(tk.Registry(tmp_path / "registry", mlflow=False), "first", [1])
        expect(page.get_by_role("heading", name="No runs yet")).to_be_hidden()
        page.reload()
        for label in ("Pin", "Promote", "Remove"):
            expect(page.get_by_role("button", name=label).first).to_be_disabled()
        page.goto("about:blank")


def test_the_dashboard_has_not_loaded_torch(page, server, shared_registry):
    if not hasattr(psutil.Process, "memory_maps"):
        pytest.skip("this system does not list a process's libraries")
    train(shared_registry, "light", [1, 2])
    visit(page, server, "checkpoint", run="default/light")
    expect(figure(page, "mean")).to_have_text("2")
    libraries = " ".join(each.path for each in psutil.Process(server.pid).memory_maps())
    assert "numpy" in libraries
    assert "libtorch" not in libraries
