"""The product as a user gets it: built into a wheel, and installed away from the checkout."""

import json
import os
import re
import sys

import pytest

import tensorkeep as tk
from tests.dashboard.browser import chromium, dashboard
from tests.environments import ROOT, Environment, run, with_what_it_requires
from tests.faults.processes import STRESS
from tests.states import saved

pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """With what it says that it needs, and no more. Only a long round fetches all that anew."""
    lent = with_what_it_requires("torch" if STRESS > 1 else "tensorkeep") - {"tensorkeep"}
    return Environment(tmp_path_factory.mktemp("wheel"), ROOT, lent).bin


def test_the_demo_works_and_shows_in_mlflow_and_the_dashboard(installed, tmp_path, monkeypatch):
    from mlflow import MlflowClient
    from playwright.sync_api import expect

    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("PATH", f"{installed}{os.pathsep}{os.environ['PATH']}")
    registry = tk.Registry("registry")
    run("tensorkeep", "--url", "registry", "init")
    # The worst of its project, so a `best_runs` there would take its checkpoint.
    saved(tk.Registry("registry", mlflow=False), {}, "digits/mine", metrics={"val_loss": 9.0})
    rounds = (1, 2) if STRESS > 1 else (1,)
    for version in rounds:
        printed = run("tensorkeep", "--url", "registry", "demo")
        compared = re.findall(r"^(?:best single|average of).* ([\d.]+) +([\d.]+)%$", printed, re.M)
        assert [float(accuracy) > 95 for _, accuracy in compared] == [True, True]
        champion = registry.get("models:/digits@champion")
        assert champion.project == f"digits_{version}"
        assert f"{champion.metrics['val_loss']:.4f}" == min(loss for loss, _ in compared)
        assert "resumed from step 114" in printed
        assert re.findall(r"run ranks (\d) of 4 by val_loss", printed) == ["3", "4"]
        assert f"(version {version})" in printed
        assert printed.endswith(f"tensorkeep --url {tmp_path}/registry ui\n")

    runs = json.loads(run("tensorkeep", "--url", "registry", "runs", "--json"))
    assert [each["status"] for each in runs] == ["finished"] * (1 + 6 * len(rounds))
    assert registry.get("digits/mine")
    client = MlflowClient(registry.mlflow_uri)
    for project in (f"digits_{version}" for version in rounds):
        sweep = registry.runs(project, where="tags.stage=sweep", sort="val_loss:min")
        assert [each.checkpoints > 0 for each in sweep] == [True, True, False, False]
        last = registry.checkpoints(sweep[0])[-3:]
        assert registry.get(f"{project}/average").parents == tuple(each.ref for each in last)
        assert "module.head.1.weight" in registry.load(last[0])["model"]
        for each in sweep:
            mirrored = client.get_run(each.mlflow_run_id).data
            assert mirrored.params["model.hidden"] == "256"
            assert mirrored.metrics["val_loss"] == each.metrics["val_loss"]

    monkeypatch.setattr(sys, "executable", str(installed / "python"))
    with dashboard(tmp_path) as server, chromium() as browser:
        page = browser.new_page()
        page.goto(f"{server.address}/run?run=digits_1/lr-0.003")
        expect(page.get_by_text("val_accuracy").first).to_be_visible(timeout=60_000)
