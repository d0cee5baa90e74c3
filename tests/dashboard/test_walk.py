import h5py
import torch
from playwright.sync_api import expect

from tests.dashboard.using import HOSTILE, visit


def test_markup_in_names_and_values_is_text_and_secrets_are_hidden(
    page, server, shared_registry, tmp_path
):
    with h5py.File(tmp_path / f"{HOSTILE}.h5", "w") as file:
        file[HOSTILE] = [HOSTILE, "b"]
        file[HOSTILE].attrs[HOSTILE] = HOSTILE
    config = {HOSTILE: HOSTILE, "api_key": "hunter2"}
    with shared_registry.start_run(HOSTILE, project=HOSTILE, config=config) as run:
        for step in (1, 2):
            run.save({HOSTILE: torch.ones(2)}, step=step, metrics={HOSTILE: 1})
        run.attach_samples(tmp_path / f"{HOSTILE}.h5")
    ref = f"{HOSTILE}/{HOSTILE}"
    shared_registry.remove(f"{ref}@1")
    attached = f"attached/{shared_registry.attachments(ref)[0].id}"
    for view, selection, last in [
        ("", {"compare": ref, "metric": HOSTILE}, "h2"),
        ("run", {"run": ref}, "td .mono"),
        ("checkpoint", {"run": ref}, "h2"),
        ("storage", {"tab": "policy", "target": ref, "best": f"{HOSTILE}:min"}, "td"),
        ("storage", {"tab": "trash"}, ".entry"),
        ("samples", {"file": attached, "view": "tree", "path": HOSTILE}, "td .mono"),
        ("run", {"run": f"{HOSTILE}/missing"}, "[role=alert]"),
    ]:
        visit(page, server, view, **selection)
        expect(page.locator(last).filter(has_text=HOSTILE).first).to_be_visible()
        expect(page.locator("[data-test-script-state=notRunning]")).to_be_attached()
        assert not page.locator("img[src=x], img[src=j], .katex, strong:text-is('bold')").count()
        assert "hunter2" not in page.content()
