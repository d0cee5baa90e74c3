import numpy as np
import pytest

from tensorkeep_dashboard import context
from tensorkeep_dashboard.components import metrics, records, words
from tensorkeep_dashboard.components.charts import Line
from tensorkeep_dashboard.components.markup import tag

CONFIG = {"optimizer": {"name": "AdamW", "lr": 3e-4}, "sizes": (8, 16), "amp": True, "note": "a b"}


def test_only_the_keys_that_differ_are_listed():
    other = CONFIG | {"optimizer": {"name": "AdamW", "lr": 0.1}, "seed": 1}
    assert records.differences([CONFIG, other]) == [
        ["optimizer.lr", "0.0003", "0.1"],
        ["seed", "–", "1"],
    ]


def test_smoothing_is_debiased_and_nan_does_not_spread():
    smoothed = metrics.smoothed(np.array([1, np.nan, 4.0]), 0.5)
    assert smoothed == pytest.approx([1, np.nan, (0.5 * 1 + 4) / 1.5], nan_ok=True)


def test_a_spike_and_a_nan_among_a_million_points_stay_visible():
    x = np.arange(1e6)
    y = np.sin(x)
    y[123_457], y[700_001] = 50, np.nan
    (line,) = metrics.curve("loss", x, y, metrics.Settings(0, False, False, None, None), "red")
    assert len(line.x) < 2000
    assert (line.x[line.y == 50].tolist(), line.x[np.isnan(line.y)].tolist()) == (
        [123_457],
        [700_001],
    )


def test_zooming_in_shows_every_point():
    x = np.arange(1e6)
    (line,) = metrics.curve("loss", x, x, metrics.Settings(0, False, False, 500, 600), "red")
    assert line.x.tolist() == list(range(499, 602))


@pytest.mark.parametrize(
    ("start", "end", "drawn"), [(120, 180, [100, 200]), (350, 400, []), (None, 50, [0, 100])]
)
def test_a_zoom_between_two_points_draws_the_line_that_joins_them(start, end, drawn):
    x = np.array([0.0, 100, 200, 300])
    (line,) = metrics.curve("loss", x, x, metrics.Settings(0, False, False, start, end), "red")
    assert line.x.tolist() == drawn


@pytest.mark.parametrize(
    ("values", "remark"),
    [
        ([0.01, 1, -np.inf], None),
        ([0.01, 1, 0], "values ≤ 0 are hidden"),
        ([-3, -1], "linear: values ≤ 0"),
        ([2, 3], "linear: narrow range"),
    ],
)
def test_the_log_axis_says_what_it_cannot_show(values, remark):
    assert metrics.axis_note([Line("loss", np.arange(len(values)), np.array(values))]) == remark


def test_thousands_keep_a_decimal():
    values = [1000.6, 999.96, 999.94, -2275.0, 0.012345678, 2e10]
    assert [*map(words.number, values)] == [
        "1,000.6",
        "1,000",
        "999.9",
        "-2,275",
        "0.01235",
        "2e+10",
    ]


def test_text_is_escaped_in_children_and_attributes():
    markup = tag("p.a", "<b>&", tag("i", 1), title='"><x')
    assert markup == '<p class="a" title="&quot;&gt;&lt;x">&lt;b&gt;&amp;<i>1</i></p>'


def test_a_view_opens_with_an_older_list_only_if_that_has_its_run(registry, monkeypatch):
    monkeypatch.setattr(context, "_CHEAP_SECONDS", -1)
    monkeypatch.setattr(context, "_MAX_REUSE_SECONDS", 0)
    shared = context.Context(registry, (), read_only=True)
    registry.start_run("old").close()
    assert len(shared.runs()) == 1
    registry.start_run("new").close()
    assert [run.name for run in shared.recent_runs("default/old")] == ["old"]
    assert [run.name for run in shared.recent_runs("default/new")] == ["new", "old"]
    monkeypatch.setattr(context, "_CHEAP_SECONDS", 60)
    registry.start_run("newest").close()
    assert len(shared.runs()) == len(shared.recent_runs()) == 3
