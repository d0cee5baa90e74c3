import os
import re
import subprocess
import sys
from pathlib import Path

import tensorkeep as tk
from tests.server.serving import Server
from tests.support import eventually

ROOT = Path(__file__).parents[1]


def train_twice(folder):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    script = f"{example * 2}import sys; assert 'mlflow' not in sys.modules"
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    losses = [float(line.removeprefix("avg_loss: ")) for line in done.stdout.splitlines()]
    assert len(losses) == 5
    assert losses[-1] < losses[0] / 100
    assert done.stderr == ""
    registry = tk.Registry(os.environ.get("TENSORKEEP_URL", folder / ".tensorkeep"))
    assert [each.step for each in registry.checkpoints("detector")] == [300, 400, 500]
    assert [each.restored_step for each in registry.attempts("detector")] == [None, 500]
    assert len(registry.history("detector", "loss")) == 500


def test_the_training_example_runs_and_resumes(tmp_path):
    train_twice(tmp_path)


def test_it_runs_unchanged_through_a_server_which_mirrors_it(tmp_path, monkeypatch):
    from mlflow import MlflowClient

    served, trainer = tk.Registry(tmp_path / "served"), tmp_path / "trainer"
    trainer.mkdir()
    with Server(served, tmp_path) as server:
        monkeypatch.setenv("TENSORKEEP_URL", server.url)
        monkeypatch.setenv("TENSORKEEP_TOKEN", server.token("train", "default"))
        train_twice(trainer)
        eventually(lambda: served.status().mlflow_backlog == 0, 120)
    assert list(trainer.iterdir()) == []
    mirrored = MlflowClient(served.mlflow_uri).get_run(served.run("detector").mlflow_run_id)
    assert (mirrored.info.status, mirrored.data.params) == ("FINISHED", {"lr": "0.01"})


def test_links_between_the_docs_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name}: {name}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                slugs = [
                    re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings
                ]
                assert anchor in slugs, f"{page.name}: {name}#{anchor}"


def test_the_paths_that_the_development_page_names_exist():
    page = (ROOT / "docs/development.md").read_text()
    paths = set(re.findall(r"`([\w/-]+(?:\.pyi?|\.txt|/))`", page)) - {"ckpt/", "h5/", "yaml/"}
    assert len(paths) > 30
    places = ROOT, ROOT / "registry/tensorkeep"
    assert {path for path in paths if not any((at / path).exists() for at in places)} == set()
