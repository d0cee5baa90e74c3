from datetime import UTC, datetime, timedelta
from math import inf, nan

import pytest
from hypothesis import given, strategies as st

from tensorkeep import Checkpoint, Keep
from tensorkeep.retention.ledger import Ledger
from tensorkeep.retention.planner import RunFacts, plan

MONDAY = datetime(2025, 12, 29, tzinfo=UTC)


def history(steps, *, hours=None, run="r", **metrics):
    """Ids are the run's name and the place in commit order: r0, r1, …"""
    return [
        Checkpoint(
            f"{run}{place}",
            "default",
            run,
            step,
            {name: values[place] for name, values in metrics.items() if values[place] is not None},
            1,
            MONDAY + timedelta(hours=hours[place] if hours else place),
        )
        for place, step in enumerate(steps)
    ]


def judge(saved, keep, *, days_since=0, ledger=None, protected=None, optimizer=None):
    whole = {each.id for each in saved} if optimizer is None else optimizer
    facts = RunFacts("default/r", saved, MONDAY, whole, protected or {})
    return plan([facts], keep, MONDAY + timedelta(days=days_since), ledger)


def steps(decisions):
    return [each.checkpoint.step for each in decisions]


FIVE = [1, 2, 3, 4, 5]
CASES = {
    "last counts saves, not digits": (history([998, 999, 1000]), Keep(last=2), [999, 1000]),
    "last after a rewind": (history([700, 100]), Keep(last=1), [100]),
    "last with too few": (history([1, 2]), Keep(last=15), [1, 2]),
    "last and best": (history([1, 2, 3], loss=[1, 3, 2]), Keep(last=1, best="loss:min"), [1, 3]),
    "best spares the latest": (history([1, 2, 3], acc=[1, 3, 2]), Keep(best="acc:max"), [2, 3]),
    "NaN never wins": (
        history([1, 2, 3, 4], loss=[nan, 0.5, nan, 0.7]),
        Keep(best="loss:min"),
        [2, 4],
    ),
    "nor does a missing value": (
        history([1, 2, 3], acc=[None, -5, None]),
        Keep(best="acc:max", top=2),
        [2, 3],
    ),
    "only NaN": (history([1, 2], loss=[nan, nan]), Keep(best="loss:min"), [2]),
    "infinity is a value": (history([1, 2, 3], loss=[inf, 9, inf]), Keep(best="loss:min"), [2, 3]),
    "a tie for min": (history([1, 2, 3], loss=[1, 1, 1]), Keep(best="loss:min"), [1, 3]),
    "a tie for max": (history([1, 2, 3], acc=[1, 1, 1]), Keep(best="acc:max"), [1, 3]),
    "top": (history(FIVE, loss=[2, 5, 1, 4, 3]), Keep(best="loss:min", top=2), [1, 3, 5]),
    "two metrics": (
        history(FIVE, loss=[2, 1, 3, 4, 5], acc=[1, 2, 3, 9, 4]),
        Keep(best=["loss:min", "acc:max"]),
        [2, 4, 5],
    ),
    "every, with no round step": (
        history([250, 750, 1250, 1750, 3100, 3200]),
        Keep(every=1000),
        [250, 1250, 3100, 3200],
    ),
    "every, at the edges": (history([0, 999, 1000, 1001]), Keep(every=1000), [0, 1000, 1001]),
    "within, inclusive": (history([1, 2, 3], hours=[0, 1, 49]), Keep(within="2d"), [2, 3]),
    "within, with one in the future": (
        history(FIVE, hours=[0, 50, 99_000, 51, 52]),
        Keep(within="2d"),
        [2, 3, 4, 5],
    ),
    "within, with the latest in the future": (
        history([1, 2, 3, 4], hours=[0, 50, 51, 99_000]),
        Keep(within="2d"),
        [2, 3, 4],
    ),
    "within, once the day that a wrong clock showed has come": (
        history(FIVE, hours=[0, 50, 720, 51, 52]),
        Keep(within="2d"),
        [2, 3, 4, 5],
    ),
    "within, with one under a clock that was behind": (
        history([1, 2, 3, 4], hours=[0, 50, -720, 51]),
        Keep(within="2d"),
        [2, 3, 4],
    ),
    "a day in the future takes no place": (
        history(FIVE, hours=[0, 24, 99_000, 48, 49]),
        Keep(daily=2),
        [2, 3, 5],
    ),
    "a day's last, under a clock that was behind": (
        history([1, 2, 3, 4], hours=[0, 24, -720, 48]),
        Keep(daily=2),
        [2, 3, 4],
    ),
    "daily skips days with none": (
        history(FIVE, hours=[1, 25, 47.99, 240, 241]),
        Keep(daily=2),
        [3, 5],
    ),
    "a day ends at midnight UTC": (history([1, 2, 3], hours=[22, 23, 24]), Keep(daily=2), [2, 3]),
    "an ISO week spans New Year": (
        history(FIVE, hours=[-1, 0, 72, 167, 168]),
        Keep(weekly=3),
        [1, 4, 5],
    ),
}


@pytest.mark.parametrize(("saved", "keep", "kept"), CASES.values(), ids=CASES)
def test_the_rules_keep(saved, keep, kept):
    result = judge(saved, keep, days_since=1000)
    assert steps(result.kept) == kept
    assert steps(result.removed) == [each.step for each in saved if each.step not in kept]


def test_every_reason_is_given():
    keep = Keep(last=2, best="loss:min", every=100, within="30m", daily=1, weekly=1)
    saved = history([10, 20, 30, 140], loss=[3, 2, 1, 0.25])
    result = judge(saved, keep, days_since=1, protected={"r2": ["x"]})
    assert [each.reasons for each in result.kept] == [
        ("first in steps 0–99",),
        ("last 2 of 2", "x"),
        (
            *("last 1 of 2", "best loss (0.25)", "first in steps 100–199"),
            *("within 30m of the newest", "newest of day 2025-12-29", "newest of week 2026-W01"),
        ),
    ]
    assert result.removed[0].reasons == (f"no rule of {keep!r} keeps it",)


def test_a_metric_that_no_checkpoint_has_stops_all_removal():
    keep = Keep(last=1, best="val_los:min", optimizer_last=1, idle="1d")
    result = judge(history([1, 2], val_loss=[1, 2], acc=[1, 2]), keep, days_since=2)
    assert (steps(result.kept), result.removed, result.slimmed) == ([1, 2], [], [])
    assert "Metrics seen: acc, val_loss." in result.warnings[0]


@pytest.mark.parametrize(
    ("options", "slimmed"),
    [
        ({}, [1, 3]),
        ({"protected": {"r0": ["pinned"]}}, [3]),
        ({"optimizer": {"r0", "r2", "r3"}}, [1]),
        ({"optimizer": set()}, []),
    ],
)
def test_older_optimizer_states_are_slimmed(options, slimmed):
    saved = history(FIVE, loss=[0, 1, 1, 1, 1])
    result = judge(saved, Keep(last=3, best="loss:min", optimizer_last=2), **options)
    assert (steps(result.kept), steps(result.slimmed)) == ([1, 3, 4, 5], slimmed)


def test_a_lease_on_one_checkpoint_does_not_cost_another_its_optimizer_state():
    saved, keep = history([0, 5, 6]), Keep(every=10, optimizer_last=2)
    assert judge(saved, keep, protected={"r1": ["leased"]}).slimmed == []


@pytest.mark.parametrize(
    ("rules", "days", "protected", "kept"),
    [
        ({"best": "loss:min"}, 29, {}, [1, 2, 3]),
        ({"best": "loss:min"}, 30, {}, [2]),
        ({}, 30, {}, [3]),
        ({}, 30, {"r0": ["pinned"]}, [1, 3]),
    ],
)
def test_an_idle_run_keeps_its_best_or_else_its_latest(rules, days, protected, kept):
    saved, keep = history([1, 2, 3], loss=[2, 1, 3]), Keep(last=3, idle="30d", **rules)
    assert steps(judge(saved, keep, days_since=days, protected=protected).kept) == kept


def sharing(saved):
    """100 bytes that all share, and for each its own 10 of weights and 20 of optimizer state."""
    parts = {(each.id, False): ["shared", f"w{each.id}"] for each in saved}
    parts |= {(each.id, True): [f"o{each.id}"] for each in saved}
    sizes = {
        blob: {"s": 100, "w": 10, "o": 20}[blob[0]] for each in parts.values() for blob in each
    }
    return Ledger(parts, sizes)


@pytest.mark.parametrize(
    ("rules", "kept"),
    [
        ({"max_bytes": 250}, FIVE),
        ({"max_bytes": 249}, [2, 3, 4, 5]),
        ({"max_bytes": 190, "best": "loss:min"}, [1, 4, 5]),
        ({"max_bytes": 170, "optimizer_last": 1}, FIVE),
    ],
)
def test_max_bytes_removes_the_oldest_and_counts_shared_bytes_once(rules, kept):
    saved = history(FIVE, loss=FIVE)
    result = judge(saved, Keep(last=5, **rules), ledger=sharing(saved))
    assert (steps(result.kept), result.warnings) == (kept, [])


def test_max_bytes_says_when_it_cannot_fit():
    saved, keep = history(FIVE, loss=FIVE), Keep(last=5, best="loss:min", max_bytes=1)
    result = judge(saved, keep, ledger=sharing(saved), protected={"r2": ["pinned"]})
    assert steps(result.kept) == [1, 3, 5]
    assert "cannot fit in max_bytes=1 B: what may not be removed takes 190 B" in result.warnings[0]


def test_a_projects_max_bytes_takes_the_oldest_of_all_its_runs():
    a, b = history([1, 2, 3], hours=[0, 3, 4], run="a"), history([7, 8], hours=[1, 2], run="b")
    facts = [RunFacts("default/a", a, MONDAY), RunFacts("default/b", b, MONDAY)]
    result = plan(facts, Keep(last=9, max_bytes=190), MONDAY, sharing(a + b))
    assert steps(result.removed) == [1, 7]


COUNT = st.none() | st.integers(1, 4)


@given(
    st.lists(st.tuples(st.integers(0, 30), st.floats(), st.booleans()), min_size=1, max_size=12),
    st.builds(
        Keep,
        last=st.integers(1, 4),
        best=st.sampled_from([None, "loss:min", "loss:max"]),
        every=st.none() | st.integers(1, 10),
        daily=COUNT,
        optimizer_last=COUNT,
    ),
)
def test_pruning_spares_the_protected_and_a_second_one_finds_nothing(rows, keep):
    hours = [9 * place for place in range(len(rows))]
    saved = history([row[0] for row in rows], loss=[row[1] for row in rows], hours=hours)
    pins = {each.id: ["pinned"] for each, row in zip(saved, rows, strict=True) if row[2]}
    first = judge(saved, keep, days_since=2, protected=pins)
    assert all(each.reasons for each in first.kept + first.removed)
    touched = {each.checkpoint.id for each in first.removed + first.slimmed}
    assert not touched & {*pins, saved[-1].id}
    left = [each.checkpoint for each in first.kept]
    whole = {each.id for each in left} - touched
    second = judge(left, keep, days_since=2, protected=pins, optimizer=whole)
    assert second.removed == second.slimmed == []
