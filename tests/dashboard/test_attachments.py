from streamlit.testing.v1 import AppTest

from tensorkeep_dashboard.context import Context
from tests.dashboard.test_public_files import samples_view


def test_logged_samples_open_as_samples_and_plain_files_are_not_offered(registry, tmp_path):
    (tmp_path / "notes.txt").write_text("notes")
    with registry.start_run("r") as run:
        run.log_samples("val", {"caption": ["a cat"]}, step=1)
        run.attach(tmp_path / "notes.txt")
    context = Context(registry, (), read_only=False)
    app = AppTest.from_function(samples_view, args=(context,), default_timeout=60).run()
    assert not app.exception
    assert app.selectbox[0].options == ["val (default/r, step 1)"]
    assert "view" not in app.query_params
