"""What a user does on a page."""

from urllib.parse import parse_qs, urlencode, urlsplit

import torch

HOSTILE = "<img src=x onerror=alert(1)> **bold** :red[x] $a$ ![i](j)"


def visit(page, server, view, /, **params):
    page.goto(f"{server.address}/{view}?{urlencode(params, doseq=True)}")


def drawn(page):
    """Wait until a view is on the page, and the server has nothing more to draw."""
    page.locator("[data-test-script-state=notRunning] h1").wait_for()


def params(page):
    return parse_qs(urlsplit(page.url).query)


def row(page, text):
    return page.get_by_role("row").filter(has_text=text)


def figure(scope, name):
    return scope.locator(f"dt:text-is('{name}') + dd")


def press(page, label):
    page.get_by_role("button", name=label).click()


def field(page, label):
    """A widget by its label. One that was replaced lingers until the end of the draw."""
    return page.get_by_label(label, exact=True).and_(page.locator(":not([data-retained] *)"))


def fill(page, label, text):
    field(page, label).fill(text)
    field(page, label).press("Enter")


def train(registry, name, steps, **options):
    """Saves 4,000 bytes at each step that nothing else shares, with the mean `step`."""
    with registry.start_run(name, **options) as run:
        for step in steps:
            state = {"module.fc.weight": step + 1e-5 * torch.rand(10, 100)}
            run.save(state, step=step, metrics={"val_loss": abs(step - 2) + 0.5})
    return registry.checkpoints(run)


def steps(registry, run):
    return [checkpoint.step for checkpoint in registry.checkpoints(run)]
