import re
import subprocess
import sys
from pathlib import Path

import tensorkeep as tk

ROOT = Path(__file__).parents[1]


def test_the_training_example_runs_and_resumes(tmp_path):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    done = subprocess.run(
        [sys.executable, "-c", example * 2], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    losses = [float(line.removeprefix("avg_loss: ")) for line in done.stdout.splitlines()]
    assert len(losses) == 5
    assert losses[-1] < losses[0] / 100
    registry = tk.Registry(tmp_path / "runs")
    assert [each.step for each in registry.checkpoints("detector")] == [300, 400, 500]
    assert [each.restored_step for each in registry.attempts("detector")] == [None, 500]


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
