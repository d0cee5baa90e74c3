"""`where` and `sort`, on runs that are made up."""

import math

import pytest

import tensorkeep as tk
from tensorkeep.records import Standing
from tensorkeep.refs import parse_ranking
from tensorkeep.search.conditions import parse
from tensorkeep.search.select import Outline, Search

CONFIG = {"optimizer": {"name": "AdamW", "lr": 3e-4}, "sizes": (8, 16), "amp": True, "note": "a b"}
CONFIG |= {"seed": 2**60 + 1, "warmup": None, "wd": "1e-2", "batch size": 8, "status": "mine"}
CONFIG |= {"criterion": {"loss": "dice"}, "trainer": {"stage": "fit"}, "files": "*.png;a&b"}
RUNS = [
    Outline(1, "p", "a", "finished", CONFIG, {"stage": "In review", "version": "1.10"}, None),
    Outline(2, "p", "b", "failed", {"optimizer": {"lr": 0.1}}, {"version": "1.1"}, None),
    Outline(3, "p", "c", "running", {}, {}, None),
]
METRICS = {
    "val/loss": {
        1: Standing(0.4, 0.2, 0.9),
        2: Standing(math.nan, 0.1, 0.5),
        3: Standing(math.nan),
    },
    "loss": {1: Standing(0.4, 0.2, 0.9), 2: Standing(2, 2, 2)},
    "lr": {1: Standing(0, 0, 1), 2: Standing(0, 0, 2)},
}


def found(where="", sort=None):
    search = Search(RUNS, lambda name: METRICS.get(name, {}), lambda: METRICS)
    return "".join(run.name for run, _ in search.select(parse(where), sort and parse_ranking(sort)))


@pytest.mark.parametrize(
    ("where", "names"),
    [
        ("", "abc"),
        ("optimizer.lr=0.0003", "a"),
        ("lr = 3e-4", "a"),
        ("config.lr>=0.001", "b"),
        ("metrics.lr=0", "ab"),
        ("lr<1e-3, name=adamw", "a"),
        ("lr<1e-3 AND name!=adamw", ""),
        ("lr<1 && status!=failed", "a"),
        ("lr!=1&&status=failed", "b"),
        ("lr!=1;status=failed;", "b"),
        ("lr<1 and 'batch size'=8", "a"),
        ("files='*.png;a&b'", "a"),
        ("run.name=c", "c"),
        ("name!=a", "bc"),
        ("loss<1", "a"),
        ("loss=dice", "a"),
        ("stage!='in review'", ""),
        ("stage!=test", "a"),
        ("amp=true sizes=[8, 16] warmup=null wd=0.01", "a"),
        ("note='a b' \"batch size\"=8", "a"),
        ("tags.stage=“in review”", "a"),
        ("name>1", ""),
        (f"seed={2**60}", ""),
        (f"seed={2**60 + 1}", "a"),
        ("status=FINISHED", "a"),
        ("config.status=mine", "a"),
        ("version=1.1", "b"),
        ("tags.version>1", "ab"),
        ("tags.stage!=done", "a"),
        ("val/loss<0.3", ""),
        ("val/loss:min<0.3", "ab"),
        ("val/loss=nan", "bc"),
    ],
)
def test_what_a_filter_lets_through(where, names):
    assert found(where) == names


@pytest.mark.parametrize(
    ("sort", "names"),
    [("val/loss:min", "bac"), ("val/loss:max", "abc"), ("lr:max", "bac"), ("config.lr:max", "bac")],
)
def test_runs_rank_by_their_best_and_those_without_one_come_last(sort, names):
    assert found(sort=sort) == names


@pytest.mark.parametrize("key", ["optimizer.name", "tags.stage", "name", "status"])
def test_text_names_no_winner(key):
    with pytest.raises(tk.NotFoundError, match=f"No run has a number for '{key}'"):
        found(sort=f"{key}:min")


@pytest.mark.parametrize(
    ("where", "why"),
    [
        ("lr<1 adamw", "'adamw' is not a condition"),
        ("lr<1 or amp=true", "there is no `or`"),
        ("lr=<1", "is not a condition"),
        ("lr=1,2", "'2' is not a condition"),
        ("lr<", "is not a condition"),
        ("note='a b", "is not a condition"),
        ("name!=best_*", "no wildcards"),
        ("name!=a|b", "no `or`"),
        ("lr!=[0.1, 1]", "No run's lr is a list"),
        ("lr<small", "'small', which is no number"),
        ("a=1 " * 3000, "up to 10,000 characters"),
        ({"lr": 1}, "A filter is text"),
    ],
    ids=range(12),
)
def test_what_is_no_filter_is_named(where, why):
    with pytest.raises(tk.InvalidInputError, match=why):
        found(where)


@pytest.mark.parametrize(
    ("where", "sort", "meant"),
    [
        ("optimiser.lr<1", None, "optimizer.lr"),
        ("status=failed tags.stge=x", None, "tags.stage"),
        ("status=finshed", None, "finished"),
        ("val_loss:min<1", None, "val/loss"),
        ("", "Val/Loss:min", "val/loss"),
    ],
)
def test_a_mistyped_name_gets_the_nearest(where, sort, meant):
    with pytest.raises(tk.NotFoundError, match=f"Did you mean {meant}"):
        found(where, sort)
