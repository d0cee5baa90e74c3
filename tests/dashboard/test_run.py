import csv
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from playwright.sync_api import expect

from tensorkeep_dashboard.components import metrics, url
from tensorkeep_dashboard.views.run import page as run_view
from tensorkeep_dashboard.views.run.history import History
from tests.dashboard.drawing import draw, text
from tests.dashboard.using import HOSTILE, figure, fill, params, press, train, visit


def attempt(registry, steps, loss, *, saves=(), restore=None):
    """Start the run "r", or start it again, and log one loss at each of `steps`."""
    state = {"weight": torch.ones(1)}
    with registry.start_run("r", resume=True) as run:
        if restore is not None:
            run.restore(state, f"r@{restore}")
        for step in steps:
            run.log({"loss": loss}, step=step)
            if step in saves:
                run.save(state, step=step)


def marks(history, **axis):
    found = history.markers("loss", history.series("loss"), **axis)
    return [(marker.x, marker.label) for marker in found if marker.label]


def test_each_abandoned_attempt_is_a_line_of_its_own(registry):
    attempt(registry, range(5), 1, saves=[2])
    attempt(registry, range(3, 9), 2, saves=[6], restore=2)
    attempt(registry, [7, 8], 3, restore=6)
    attempt(registry, [7], 4, restore=6)
    history = History.of(registry, "r")
    old = history.abandoned("loss", history.series("loss"))
    assert [(number, part.steps.tolist(), set(part.values)) for number, part in old] == [
        (1, [3, 4], {1}),
        (2, [7, 8], {2}),
        (3, [7, 8], {3}),
    ]
    assert marks(history, time=False) == [(2, "resumed"), (6, "resumed"), (6, "resumed")]
    flags = [row["abandoned"] for row in csv.DictReader(history.csv(abandoned=True).splitlines())]
    assert flags == ["0"] * 8 + ["1"] * 6


def test_a_restart_with_no_checkpoint_is_marked_and_sets_the_step_back(registry):
    attempt(registry, range(1, 9), 1, saves=[8])
    assert registry.run("r").last_step == 8
    attempt(registry, [2, 3, 4], 2)
    attempt(registry, [1, 2], 3)
    history = History.of(registry, "r")
    assert [run.last_step for run in registry.runs()] == [history.run.last_step] == [2]
    assert marks(history, time=False) == [(2, "restarted"), (1, "restarted")]
    starts = [each.started.timestamp() * 1000 for each in registry.attempts("r")[1:]]
    assert marks(history, time=True) == [(start, "restarted") for start in starts]


def test_charts_and_csv_have_results_also_a_nan_and_those_of_removed_checkpoints(registry):
    for saved, value in zip(train(registry, "r", [1, 2, 3]), [0.25, np.nan, 0.75], strict=True):
        registry.record(saved, {"=acc": value})
    registry.remove("r@1")
    history = History.of(registry, "r")
    assert history.names() == ["val_loss", "=acc"]
    assert [row[:3] for row in csv.reader(history.csv().splitlines())][:5] == [
        ["metric", "step", "value"],
        ["'=acc", "1", "0.25"],
        ["'=acc", "2", "nan"],
        ["'=acc", "3", "0.75"],
        ["val_loss", "1", "1.5"],
    ]
    assert metrics.series_of(registry, history.run, "=acc").steps.tolist() == [1, 2, 3]
    assert not len(metrics.series_of(registry, history.run, "absent"))


def test_a_result_of_a_metric_that_is_also_logged_has_a_chart_of_its_own(registry):
    train(registry, "r", [1, 2])
    registry.record("r@2", {"val_loss": 0.08})
    history = History.of(registry, "r")
    assert history.names() == ["val_loss", "val_loss (recorded)"]
    assert "val_loss (recorded),2,0.08," in history.csv()


def test_each_run_has_a_file_name_of_its_own(registry):
    runs = [registry.start_run(name) for name in ("a b", "a*b")]
    for run in runs:
        run.close()
    names = {History.of(registry, run.name).file_name() for run in runs}
    assert len(names) == 2
    assert all(re.fullmatch(r"default-a_b-\w+\.csv", name) for name in names)


def test_the_heading_has_tags_note_and_predictions_and_a_hung_run_ages(
    page, server, shared_registry, folder
):
    with shared_registry.start_run("hung", project="frame", tags={"stage": "draft"}) as run:
        run.log_samples("val", {"prediction": np.zeros((1, 2))}, step=1)
        shared_registry.annotate(run, note=HOSTILE)
        with closing(sqlite3.connect(folder / "registry/catalog.db", timeout=30)) as db, db:
            db.execute("UPDATE tk_runs SET updated = updated - 20 WHERE name = 'hung'")
        visit(page, server, "run", run="frame/hung")
        expect(page.locator(".annotations > *")).to_have_text(["stage=draft", HOSTILE])
        predictions = page.get_by_role("link", name="Predictions over training")
        expect(predictions).to_have_attribute("href", "./predictions?run=frame%2Fhung")
        age = figure(page, "updated")
        expect(age).to_have_text(re.compile(r"\d+ s ago"))
        expect(age).not_to_have_text(age.inner_text())


def test_a_chart_grows_during_training_and_keeps_its_zoom(page, server, shared_registry):
    with shared_registry.start_run("live") as run:
        for step in range(101):
            run.log({"loss": step}, step=step)
        visit(page, server, "run", run="default/live")
        expect(page.get_by_role("img", name="loss, from 0 to 100")).to_be_visible()
        for step in range(101, 201):
            run.log({"loss": float("nan") if step == 150 else step}, step=step)
        chart = page.get_by_role("img", name="loss, from 0 to 200")
        expect(chart).to_be_visible()
        expect(figure(page, "NaN or ∞")).to_have_text("1")

        box = chart.bounding_box()
        left, width = box["x"] + 56, box["width"] - 56 - 18
        page.mouse.move(left + width * 50.5 / 200, box["y"] + 100)
        page.mouse.down()
        page.mouse.move(left + width * 99.5 / 200, box["y"] + 100)
        page.mouse.up()
        zoomed = page.get_by_role("img", name="loss, from 50 to 100")
        expect(zoomed).to_be_visible()
        page.mouse.move(left + width / 2, box["y"] + 100)
        tooltip = zoomed.get_by_text("step 75", exact=True)
        expect(tooltip).to_be_visible()
        # The checkpoint is within the zoom, so its mark makes the chart draw again.
        run.log({"loss": 700}, step=201)
        run.save({"weight": torch.ones(1)}, step=60)
        expect(figure(page, "last")).to_have_text("700")
        expect(page.get_by_role("link", name="step 60")).to_be_visible()
        page.wait_for_timeout(300)  # ECharts hides a tooltip after a delay.
        expect(tooltip).to_be_visible()

    expect(page.locator(".title .chip")).to_have_text("finished")
    fill(page, "Statistics of the last", "2")
    expect(figure(page, "mean")).to_have_text("450")
    expect(figure(page, "population std")).to_have_text("250")
    fill(page, "Statistics of the last", "")
    expect(figure(page, "min")).to_have_text("0")
    assert "last" not in params(page)
    page.get_by_role("link", name="Reset the zoom").click()
    expect(page.get_by_role("img", name="loss, from 0 to 201")).to_be_visible()
    with page.expect_download() as download:
        press(page, "CSV")
    assert download.value.suggested_filename.startswith("default-live-")
    rows = list(csv.reader(Path(download.value.path()).read_text().splitlines()))
    assert (len(rows), rows[151][:3], rows[-1][:3]) == (
        203,
        ["loss", "150", "nan"],
        ["loss", "201", "700.0"],
    )


def test_beyond_the_newest_runs_any_can_be_typed(registry, monkeypatch):
    monkeypatch.setattr(url, "_LISTED", 2)
    for name in "abcd":
        registry.start_run(name).close()
    app = draw(run_view, registry, run="default/a")
    assert app.selectbox[0].options == ["default/d", "default/c", "default/a"]
    assert app.selectbox[0].proto.accept_new_options
    assert "The newest 2 are listed" in text(app)
