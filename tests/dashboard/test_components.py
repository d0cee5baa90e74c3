import numpy as np
import pytest

from tensorkeep_dashboard.components import metrics, records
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


def test_text_is_escaped_in_children_and_attributes():
    markup = tag("p.a", "<b>&", tag("i", 1), title='"><x')
    assert markup == '<p class="a" title="&quot;&gt;&lt;x">&lt;b&gt;&amp;<i>1</i></p>'
