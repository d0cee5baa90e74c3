import csv
from pathlib import Path

from playwright.sync_api import expect

from tests.dashboard.using import figure, fill, press, visit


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
        run.log({"loss": 700}, step=201)
        expect(figure(page, "last")).to_have_text("700")
        expect(zoomed).to_be_visible()

    expect(page.locator(".title .chip")).to_have_text("finished")
    fill(page, "Statistics of the last", "2")
    expect(figure(page, "mean")).to_have_text("450")
    expect(figure(page, "std")).to_have_text("250")
    page.get_by_role("link", name="Reset the zoom").click()
    expect(page.get_by_role("img", name="loss, from 0 to 201")).to_be_visible()
    with page.expect_download() as download:
        press(page, "CSV")
    rows = list(csv.reader(Path(download.value.path()).read_text().splitlines()))
    assert (len(rows), rows[151][:3], rows[-1][:3]) == (
        203,
        ["loss", "150", "nan"],
        ["loss", "201", "700.0"],
    )
