"""The Runs view."""

import math
import re

import pytest
import torch
from playwright.sync_api import expect
from streamlit.testing.v1 import AppTest

import tensorkeep as tk
from tensorkeep_dashboard.components import records
from tensorkeep_dashboard.context import Context
from tensorkeep_dashboard.views.runs import columns, listing, sweep
from tests.dashboard.using import fill, params, press, row, train, visit


def runs_view(context):
    from tensorkeep_dashboard.views.runs.page import render

    render(context)


@pytest.fixture
def drawn(registry):
    """Draws the view without a browser. `rows` has the text of each cell of its tables."""

    def draw(**query):
        app = AppTest.from_function(runs_view, args=(Context(registry, (), read_only=False),))
        app.query_params = query
        assert not app.run(timeout=60).exception
        markup = "".join(each.proto.body for each in app.get("html"))
        assert "could not be drawn" not in markup
        app.words = re.sub("<[^>]*>", "", markup)
        app.rows = [
            [re.sub("<[^>]*>", "", cell).strip() for cell in re.findall("<td.*?</td>", line)]
            for line in re.findall("<tr><td.*?</tr>", markup)
        ]
        return app

    return draw


def logged(registry, name, values, metric="val_cross_entropy", **options):
    with registry.start_run(name, **options) as run:
        for step, value in enumerate(values):
            run.log({metric: value}, step=step)


def standings(app):
    return [(cells[1].rpartition(" ")[2], *cells[4:6]) for cells in app.rows]


def test_the_best_goes_by_the_policy_else_by_the_user_and_is_never_guessed(registry, drawn):
    logged(registry, "p/good", [3, 1, 2])
    logged(registry, "p/bad", [9, 5, math.nan])
    logged(registry, "p/silent", [])
    assert standings(drawn())[1:] == [("bad", "NaN", "5 … 9"), ("good", "2", "1 … 3")]
    assert "The best is" not in drawn(view="sweep", key="x").words

    registry.set_policy("p/", tk.Keep(best="val_cross_entropy:min"))
    ranked = [("good", "2", "1"), ("bad", "NaN", "5"), ("silent", "–", "–")]
    assert standings(drawn(sort="best:val_cross_entropy")) == ranked
    assert "The best is p / good with 1." in drawn(view="sweep", key="x").words
    chosen = drawn(best="val_cross_entropy:max", sort="best:val_cross_entropy", order="down")
    assert standings(chosen) == [("bad", "NaN", "9"), ("good", "2", "3"), ranked[2]]


def test_policies_that_disagree_give_no_direction(registry):
    logged(registry, "p/a", [])
    policies = {"p/": ["x:min", "a:b:max"], "p/a": ["x:max", "y:min"], "other/": "y:max"}
    policies = {target: tk.Keep(best=best) for target, best in policies.items()}
    assert columns.ruled_directions(policies, registry.runs()) == {"y": "min", "a:b": "max"}


def test_an_abandoned_point_is_not_the_best_and_a_result_is_a_column(registry, drawn):
    state = {"w": torch.ones(1)}
    with registry.start_run("r", keep=tk.Keep(best="loss:min")) as run:
        run.save(state, step=1, metrics={"loss": 0.5})
        run.log({"loss": 0.08}, step=2)
    with registry.start_run("r", resume=True) as run:
        run.restore(state)
        run.log({"loss": 0.4}, step=2)
    registry.record("r@1", {"test/acc": 0.75})
    assert drawn().rows[0][4:8] == ["0.4", "0.4", "0.75", "0.75"]


def test_default_columns_suit_the_project_are_in_the_url_and_can_be_cleared(registry, drawn):
    for number in range(3):
        logged(registry, f"big/{number}", [1], "loss")
    for lr in (1, 1.0, 0.5):
        logged(registry, "small/r", [1], "dice", config={"lr": lr, "batch": 8})
    shown = drawn(project="small")
    assert [choice.value for choice in shown.multiselect] == [["dice"], ["lr"]]
    assert {"metric", "key"} <= shown.query_params.keys()
    cleared = drawn(project="small", metric="", key="")
    assert [choice.value for choice in cleared.multiselect] == [[], []]
    assert len(cleared.rows[0]) == len(shown.rows[0]) - 3
    assert drawn(project="gone").rows == []


def test_tags_and_notes_are_shown_and_searched(registry, drawn):
    logged(registry, "a", [], tags={"stage": "draft"})
    logged(registry, "b", [])
    registry.annotate("b", note="Night scenes")
    assert [cells[1] for cells in drawn(q="night").rows] == ["default / b Night scenes"]
    assert [cells[1] for cells in drawn(q="stage=draft").rows] == ["default / a stage=draft"]


def test_a_comparison_tells_equal_names_apart_and_says_what_it_lacks(registry, drawn):
    logged(registry, "p/r", [1], config={"lr": 1, "sizes": [1, 2], "amp": True})
    logged(registry, "q/r", [], config={"lr": 1.0, "sizes": (1.0, 2), "amp": 1})
    shown = drawn(compare=["p/r", "q/r", "p/gone"])
    assert "Not in q/r." in shown.words
    assert "No run is called p/gone" in shown.words
    assert shown.rows[2:] == [["amp", "True", "1"]]
    assert records.differences([{"x": math.nan, "y": None}, {"x": math.nan, "y": "None"}]) == [
        ["y", "None", "'None'"]
    ]


def test_columns_come_once_there_are_metrics_and_a_key_may_be_short(registry, drawn):
    registry.start_run("early", config={"optimizer": {"lr": 0.25}}).close()
    assert not {"metric", "key"} & drawn().query_params.keys()
    assert drawn(key="lr").rows[0][4] == "0.25"


def test_a_tags_link_finds_that_value_and_no_longer_one(registry, drawn):
    values = ["1", "10", 'a "b" c', "it's"]
    for number, value in enumerate(values):
        registry.start_run(f"r{number}", tags={"my fold": value}).close()
    for number, value in enumerate(values):
        found = registry.runs(where=listing.tag_filter("my fold", value))
        assert [run.name for run in found] == [f"r{number}"]


def test_a_sweeps_axes_suit_their_values():
    rates = sweep.axis_of("lr", [{"lr": 10.0**-power} for power in range(5)] + [{}])
    assert (rates.option()["type"], rates.positions[-2:]) == ("log", [1e-4, None])
    mixed = sweep.axis_of("x", [{"x": "adam"}, {"x": 10}, {"x": 2.0}, {"x": 2}, {}])
    assert (mixed.categories, mixed.positions) == (["2", "10", "adam", "not set"], [2, 1, 0, 0, 3])


def test_the_only_run_can_be_found_in_the_trash(registry, drawn):
    logged(registry, "r", [1])
    registry.remove_run("r")
    assert [cells[1] for cells in drawn().rows] == ["default / r"]


def test_runs_are_filtered_sorted_and_compared(page, server, shared_registry):
    for name, lr, count in (("fast", 0.1, 4), ("slow", 0.001, 1), ("slower", 0.0001, 2)):
        config = {"optimizer": {"lr": lr}, "seed": 7}
        train(shared_registry, name, range(1, count + 1), project="sweep", config=config)
    visit(page, server, "", project="sweep")
    cells = ["", "sweep / fast", "finished", "4", "2.5", "0.5 … 2.5", "0.1", "4", "16.0 kB"]
    expect(row(page, "fast").get_by_role("cell")).to_have_text([*cells, re.compile(".")])
    names = page.locator("td strong")
    page.get_by_role("link", name="max", exact=True).click()
    expect(page.locator("td b")).to_have_text(["2.5", "1.5", "1.5"])
    assert params(page)["best"] == ["val_loss:max"]
    page.get_by_role("link", name="Step").click()
    expect(names).to_have_text(["slow", "slower", "fast"])
    page.get_by_text("Sweep", exact=True).click()
    expect(page.get_by_role("img", name="3 runs across optimizer.lr, val_loss")).to_be_visible()
    expect(page.get_by_role("img", name="val_loss (max) against optimizer.lr")).to_be_visible()
    page.get_by_text("Table", exact=True).click()
    fill(page, "Filter", "lr<0.01")
    expect(names).to_have_text(["slow", "slower"])

    page.get_by_label("Compare sweep/slow", exact=True).click()
    page.get_by_label("Compare sweep/slower").click()
    expect(page.get_by_role("img", name="slow, slower, from 1 to 2")).to_be_visible()
    differences = page.locator("table").last.locator("td")
    expect(differences).to_have_text(["optimizer.lr", "0.001", "0.0001"])

    page.get_by_role("link", name="sweep / slower").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("sweep / slower")
    page.go_back()
    expect(page.get_by_label("Filter", exact=True)).to_have_value("lr<0.01")


def test_a_run_that_trains_does_not_close_a_dialog(page, server, shared_registry):
    page.clock.install()
    with shared_registry.start_run("busy/r") as run:
        visit(page, server, "", project="busy", compare="busy/r")
        press(page, "Tag")
        page.get_by_label("Note", exact=True).fill("Half a thought")
        run.save(torch.nn.Linear(1, 1), step=77).result()
        page.clock.fast_forward(6000)
        page.wait_for_timeout(1000)
        expect(page.get_by_label("Note", exact=True)).to_have_value("Half a thought", timeout=1)
        page.keyboard.press("Escape")
        expect(row(page, "busy / r")).to_contain_text("77")
        run.save(torch.nn.Linear(1, 1), step=88).result()
        page.clock.fast_forward(6000)
        expect(row(page, "busy / r")).to_contain_text("88")


def test_ticked_runs_are_tagged_renamed_removed_and_undeleted(page, server, shared_registry):
    for name in ("a", "b"):
        train(shared_registry, name, [1, 2], project="ticked")
    shared_registry.pin("ticked/b@1")
    visit(page, server, "", project="ticked")
    dialog = page.get_by_role("dialog")
    page.get_by_label("Compare ticked/a").click()
    press(page, "Rename")
    dialog.get_by_label("New name").fill("b")
    press(dialog, "Save")
    expect(dialog.get_by_role("alert")).to_contain_text("ticked/b")
    dialog.get_by_label("New name").fill("c")
    press(dialog, "Save")
    expect(page.get_by_label("Compare ticked/c")).to_be_checked()

    page.get_by_label("Tick all on this page").click()
    expect(page.get_by_role("heading", name="2 ticked")).to_be_visible()
    press(page, "Tag")
    for label, text in (("Tag", "stage"), ("Value", "old"), ("Note", "Superseded.")):
        dialog.get_by_label(label, exact=True).fill(text)
    press(dialog, "Save")
    expect(row(page, "stage=old")).to_have_count(2)
    tagged = [(run.name, run.tags, run.note) for run in shared_registry.runs("ticked")]
    assert tagged == [(name, {"stage": "old"}, "Superseded.") for name in "cb"]

    press(page.locator(".st-key-ticked"), "Remove")
    expect(dialog).to_contain_text("pinned")
    expect(dialog).to_contain_text("Remove ticked/c? That is 1 run with 2 checkpoints")
    press(dialog, "Move to the trash")
    expect(page.locator("td strong")).to_have_text(["b"])
    assert [run.name for run in shared_registry.trashed_runs("ticked/")] == ["c"]
    press(page, "Undelete")
    expect(page.locator("td strong")).to_have_text(["b", "c"])
    assert len(shared_registry.checkpoints("ticked/c")) == 2
