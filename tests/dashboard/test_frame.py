import re

import psutil
import pytest
from playwright.sync_api import expect
from streamlit.testing.v1 import AppTest

import tensorkeep as tk
from tests.dashboard.browser import dashboard
from tests.dashboard.using import drawn, field, figure, fill, params, press, train, visit

# While `held` is a list, it collects what the server says, as a slow network would.
SLOW_NETWORK = """
const listen = WebSocket.prototype.addEventListener;
WebSocket.prototype.addEventListener = function (type, handle) {
  const late = (event) => (window.held ? held.push(() => handle(event)) : handle(event));
  listen.call(this, type, type === "message" ? late : handle);
};
"""


def choice(page, label):
    return page.get_by_role("radio", name=label).and_(page.locator(":not([data-retained] *)"))


def top_bar(page, view):
    return page.get_by_test_id("stTopNavLink").filter(has=page.get_by_text(view, exact=True))


def choose_unanswered(page, *labels):
    """Make each choice once the server has answered the last, and only then hear the answers."""
    page.evaluate("window.held = []")
    for label in labels:
        heard = page.evaluate("held.length")
        choice(page, label).click()
        page.wait_for_function(f"held.length > {heard} + 15")
    page.evaluate("held.splice(0).forEach((handle) => handle()); window.held = null")


def test_no_choice_is_lost_while_answers_are_late_and_a_live_page_redraws(
    page, server, shared_registry
):
    page.add_init_script(SLOW_NETWORK)
    with shared_registry.start_run("late", project="frame") as run:
        run.log({"loss": 1}, step=1)
        visit(page, server, "run", run="frame/late", **{"from": 0})
        expect(figure(page, "last")).to_have_text("1")
        for step, (labels, x, y) in enumerate(
            [(["Log", "Time"], "time", "log"), (["Linear", "Log", "Step"], "step", "log")], 2
        ):
            drawn(page)
            choose_unanswered(page, *labels)
            run.log({"loss": step}, step=step)
            expect(figure(page, "last")).to_have_text(str(step))
            assert params(page) == {"run": ["frame/late"], "x": [x], "y": [y]}
            expect(choice(page, x)).to_be_checked()
            expect(choice(page, y)).to_be_checked()

    choose_unanswered(page, "Linear")
    expect(page).to_have_url(re.compile("y=linear"))
    choose_unanswered(page, "Log", "Linear")
    fill(page, "Statistics of the last", "1")
    expect(page).to_have_url(re.compile("y=linear.*last=1"))
    page.go_back()
    expect(field(page, "Statistics of the last")).to_have_value("")
    expect(choice(page, "Linear")).to_be_checked()


def test_a_link_keeps_what_was_chosen_since_it_was_drawn(page, server, shared_registry):
    train(shared_registry, "linked", [1, 2], project="frame")
    visit(page, server, "run", run="frame/linked", to=5)
    drawn(page)
    reset = page.get_by_role("link", name="Reset the zoom").element_handle()
    choice(page, "Log").evaluate("(log, reset) => { log.click(); reset.click(); }", reset)
    expect(page.get_by_text("Drag across a chart")).to_be_visible()
    assert params(page) == {"run": ["frame/linked"], "y": ["log"]}
    expect(choice(page, "Log")).to_be_checked()


def test_an_emptied_list_stays_empty_in_place_of_its_default():
    def view():
        import streamlit as st

        from tensorkeep_dashboard.components import url

        chosen = ["a"] if (given := url.values("pick")) is None else given
        st.multiselect("Pick", ["a", "b"], **url.bind("pick", chosen))

    app = AppTest.from_function(view, default_timeout=30).run()
    app.multiselect[0].unselect("a").run()
    assert app.run().multiselect[0].value == []
    assert app.query_params in ({"pick": ""}, {"pick": [""]})


def test_a_button_can_put_back_the_url_that_a_widget_replaced():
    def view():
        import streamlit as st

        from tensorkeep_dashboard.components import mirrors, url

        with mirrors.in_step():
            url.search("Search")
            st.button("Ask")
            st.button("Clear", on_click=st.query_params.clear)

    app = AppTest.from_function(view, default_timeout=30).run()
    app.text_input[0].input("loss").run()
    assert app.button[0].click().run().text_input[0].value == "loss"
    assert app.button[1].click().run().text_input[0].value == ""


def test_a_list_keeps_its_place_and_filters_and_every_view_keeps_the_dark(
    browser, server, shared_registry
):
    for number in range(20):
        shared_registry.start_run(f"row{number:02}", project="long").close()
    with browser.new_context(viewport={"width": 1280, "height": 800}) as profile:
        page = profile.new_page()
        visit(page, server, "", project="long", compare="long/row19")
        table = page.locator("div.table").first
        tick = table.get_by_role("checkbox", name="long/row03")
        drawn(page)
        tick.focus()
        top = table.evaluate("table => table.scrollTop")
        assert top > 0
        for compared in (["long/row19", "long/row03"], ["long/row19"]):
            old = table.element_handle()
            page.keyboard.press("Space")
            page.wait_for_function("old => !old.isConnected", arg=old)
            assert params(page)["compare"] == compared
            assert table.evaluate("table => table.scrollTop") == top

        filtered = page.url
        top_bar(page, "Run").click()
        expect(page).to_have_url(re.compile(r"/run\?run="))
        page.get_by_test_id("stMainMenu").click()
        page.get_by_role("menuitemradio", name="Dark").click()
        page.reload()
        drawn(page)
        expect(page.get_by_test_id("stApp")).to_have_css("background-color", "rgb(15, 18, 25)")
        page.go_back()
        expect(page).to_have_url(filtered)


def test_signing_in_to_an_empty_read_only_dashboard_that_then_fills(page, tmp_path):
    with dashboard(tmp_path, "--read-only", TENSORKEEP_UI_PASSWORD="pässword &1") as server:
        visit(page, server, "checkpoint", tab="difference")
        fill(page, "Password", "wrong")
        expect(page.get_by_role("alert")).to_have_text("That is not the password.")
        fill(page, "Password", "pässword &1")
        expect(page.get_by_role("heading", name="No runs yet")).to_be_visible()
        expect(page.locator("code").first).to_contain_text("start_run")
        assert params(page) == {"tab": ["difference"]}
        assert not (tmp_path / "registry").exists()

        train(tk.Registry(tmp_path / "registry", mlflow=False), "first", [1])
        expect(page.get_by_role("heading", name="No runs yet")).to_be_hidden()
        page.reload()
        for label in ("Pin", "Promote", "Remove"):
            expect(page.get_by_role("button", name=label).first).to_be_disabled()

        press(page, "Sign out")
        fill(page, "Password", "pässword &1")
        expect(page.get_by_role("heading", name="Runs")).to_be_visible()
        # As from another tab: this one learns of it when it next asks the server for something.
        page.request.post(f"{server.address}/sign-out")
        expect(page.get_by_label("Password")).to_be_visible()
        page.goto("about:blank")


def test_the_dashboard_has_not_loaded_torch(page, server, shared_registry):
    if not hasattr(psutil.Process, "memory_maps"):
        pytest.skip("this system does not list a process's libraries")
    train(shared_registry, "light", [1, 2])
    visit(page, server, "checkpoint", run="default/light")
    expect(figure(page, "mean")).to_have_text("2")
    libraries = " ".join(each.path for each in psutil.Process(server.pid).memory_maps())
    assert "numpy" in libraries
    assert "libtorch" not in libraries
