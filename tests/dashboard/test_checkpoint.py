import math

import pytest
import torch
from playwright.sync_api import expect

import tensorkeep as tk
from tensorkeep_dashboard.views.checkpoint import page as checkpoint
from tests.dashboard.drawing import draw, text
from tests.dashboard.using import figure, press, row, steps, train, visit
from tests.faults.states import train as train_with_optimizer
from tests.states import saved


def test_a_checkpoint_is_inspected_pinned_and_removed(page, server, shared_registry):
    made = train(shared_registry, "inspected", [2, 3], keep=tk.Keep(last=5))
    visit(page, server, "run", run="default/inspected")
    page.get_by_role("link", name="step 3").click()
    expect(row(page, "module.fc.weight").get_by_role("cell").nth(1)).to_have_text("fc.weight")
    expect(figure(page, "mean")).to_have_text("3")
    expect(page.get_by_text("last 1 of 5")).to_be_visible()
    expect(page.locator("code")).to_contain_text(f'load_into(model, "{made[1].ref}")')
    page.get_by_role("link", name="Difference").click()
    expect(row(page, "fc.weight")).to_contain_text("50%")

    press(page, "Pin")
    expect(page.get_by_role("status")).to_contain_text("is pinned")
    press(page, "Remove")
    press(page, "Move it to the trash")
    expect(page.get_by_role("alert")).to_contain_text("is protected")
    press(page, "Cancel")
    press(page, "Unpin")
    press(page, "Unpin it")
    expect(page.get_by_role("status")).to_contain_text("no longer pinned")
    press(page, "Remove")
    expect(page.get_by_role("dialog")).to_be_visible()
    assert steps(shared_registry, "inspected") == [2, 3]
    press(page, "Move it to the trash")
    expect(page.get_by_text("Why it was removed")).to_be_visible()
    assert steps(shared_registry, "inspected") == [2]

    press(page, "Undelete")
    expect(page.get_by_text("Why it is kept")).to_be_visible()
    assert steps(shared_registry, "inspected") == [2, 3]


def test_slimming_is_announced_and_undone(page, server, shared_registry):
    first, _ = train_with_optimizer(shared_registry, "slim/r", [1, 2])
    shared_registry.set_policy("slim/r", tk.Keep(last=2, optimizer_last=1))
    shared_registry.prune("slim/r")
    visit(page, server, "checkpoint", run="slim/r", id=first.id)
    expect(page.get_by_text("Its optimizer state is in the trash")).to_be_visible()
    press(page, "Undelete")
    expect(page.get_by_text("The next pruning takes its optimizer state")).to_be_visible()
    assert "optimizer" in shared_registry.load(first)


def test_lineage_goes_both_ways_and_a_link_outlives_a_rename(registry):
    (base,) = train(registry, "base", [1])
    with registry.start_run("tuned") as run:
        run.restore(state := {"module.fc.weight": torch.zeros(10, 100)}, base)
        child, *_ = [run.save(state, step=step).result() for step in (5, 6, 7)]
    registry.rename("base", "p/origin")
    app = draw(checkpoint, registry, run="default/base", id=base.id)
    assert "Led to default/tuned@5 and 2 later checkpoints" in text(app)
    assert app.selectbox[0].value == "p/origin"
    assert "Came from p/origin@1" in text(draw(checkpoint, registry, run="tuned", id=child.id))


@pytest.fixture
def diverged(registry):
    """From zeros to ones in 120 layers, and to NaN in one value of the second model."""
    for step in (0, 1):
        model = {f"layer{n}.bias": torch.full([2], float(step)) for n in range(120)}
        ema = {"w": torch.tensor([0.0, math.nan if step else 0.0])}
        torch.manual_seed(step)
        saved(registry, {"model": model, "ema": ema, "random": tk.RandomState()}, step=step)
    return registry


@pytest.mark.parametrize("order", ["model", "moved"])
def test_a_nan_in_a_second_model_comes_first_even_against_zeros(diverged, order):
    lines = text(draw(checkpoint, diverged, tab="difference", order=order)).splitlines()
    header = next(n for n, line in enumerate(lines) if "Largest change" in line)
    assert lines[header + 1].startswith(" ema/w changed 1 not finite")
    assert lines[header + 2].startswith(" model/layer0.bias changed 2 from zero 1.414")
    assert any("1 with NaN or infinities 121 changed" in line for line in lines)


def test_an_entry_can_be_chosen_and_the_rest_is_named_as_left_out(diverged):
    app = draw(checkpoint, diverged, tab="difference")
    entry = next(each for each in app.selectbox if each.label == "Entry")
    assert entry.options == ["model", "ema"]
    said = text(entry.select("model").run())
    assert "By layer 120 changed" in said
    assert "Not compared: 4 tensors" in said


def test_tensors_counts_what_is_not_finite_and_lists_it_first(diverged):
    said = text(draw(checkpoint, diverged))
    assert "NaN or infinite: 1 value in 1 tensor" in said
    assert "Size \n ema/w 1 not finite" in said
    assert "population std 0" in said


@pytest.mark.parametrize(
    ("params", "words"),
    [
        ({"tab": "difference", "from_run": "a/typo"}, "There is no run a/typo"),
        ({"tab": "difference", "from_id": "typo"}, "no other checkpoint with the id typo"),
        ({"tensor": "typo"}, "has no tensor typo"),
    ],
)
def test_what_a_link_names_is_never_replaced_by_something_else(diverged, params, words):
    said = text(draw(checkpoint, diverged, **params))
    assert words in said
    assert "By layer" not in said
    assert "population std" not in said


def test_configs_that_differ_only_in_how_a_number_is_written_are_the_same(registry):
    for name, config in (("a", {"decay": 1, "ema": 1}), ("b", {"decay": 1.0, "ema": True})):
        train(registry, name, [1], config=config)
    assert registry.diff("a", "b").config == {"ema": (1, True)}
