"""The product as a user gets it: built into a wheel, and installed away from the checkout."""

import json
import os
import re
import site
import subprocess
import sys
from pathlib import Path

import pytest

import tensorkeep as tk
from tests.dashboard.browser import chromium, dashboard

pytestmark = pytest.mark.timeout(600)


def run(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A new environment's bin folder. It borrows this one's libraries, but not the checkout."""
    folder = tmp_path_factory.mktemp("wheel")
    run(
        sys.executable,
        "-m",
        "hatchling",
        "build",
        "-t",
        "wheel",
        "-d",
        folder,
        cwd=Path(__file__).parents[1],
    )
    run(sys.executable, "-m", "venv", "--without-pip", folder / "venv")
    python = folder / "venv" / "bin" / "python"
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        python,
        "install",
        "--no-deps",
        *folder.glob("*.whl"),
    )
    (packages,) = folder.glob("venv/lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    found = run(python, "-c", "import tensorkeep; print(tensorkeep.__file__)", cwd=folder)
    assert found.startswith(str(packages))
    return python.parent


def test_the_demo_works_twice_and_shows_in_mlflow_and_the_dashboard(
    installed, tmp_path, monkeypatch
):
    from mlflow import MlflowClient
    from playwright.sync_api import expect

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{installed}{os.pathsep}{os.environ['PATH']}")
    for version in (1, 2):
        printed = run("tensorkeep", "--url", "registry", "demo")
        assert float(re.search(r"Held-out accuracy: ([\d.]+)%", printed)[1]) > 95
        assert "resumed from step 190" in printed
        assert f"(version {version})" in printed
        assert printed.endswith(f"tensorkeep --url {tmp_path}/registry ui\n")

    registry = tk.Registry("registry")
    runs = json.loads(run("tensorkeep", "--url", "registry", "runs", "--json"))
    assert [each["status"] for each in runs] == ["finished"] * 6
    client = MlflowClient(registry.mlflow_uri)
    for each in runs:
        mirrored = client.get_run(each["mlflow_run_id"]).data
        assert mirrored.params["model.hidden"] == "256"
        assert mirrored.metrics["val_loss"] == each["metrics"]["val_loss"]
        for checkpoint in registry.checkpoints(each["ref"]):
            assert "module.head.1.weight" in registry.load(checkpoint)["model"]

    monkeypatch.setattr(sys, "executable", str(installed / "python"))
    with dashboard(tmp_path) as server, chromium() as browser:
        page = browser.new_page()
        page.goto(f"{server.address}/run?run=digits/wide")
        expect(page.get_by_text("val_accuracy").first).to_be_visible(timeout=60_000)
