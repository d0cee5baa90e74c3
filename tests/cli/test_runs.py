"""The commands that find and tidy runs."""

import csv
import io
import sys

import pytest

from tests.api.test_finding import trial


@pytest.fixture
def sweep(registry):
    trial(registry, "p/a", [2, 3], config={"lr": 0.1, "text": "=cmd()", "shift": -1})
    trial(registry, "p/b", [1], config={"lr": 0.01})
    trial(registry, "p/c", [5], "failed", config={"lr": 1})
    trial(registry, "p/d", [6], "failed", config={"lr": 2})
    trial(registry, "q/e", [7], "failed")
    return registry


def names(registry):
    return "".join(run.name for run in registry.runs())


def test_runs_are_ranked_in_a_table_and_as_csv(sweep, cli):
    lines = cli(sweep, "runs", "p", "--where", "lr<1", "--sort", "loss:min").out.splitlines()
    assert [line.split()[:2] for line in lines] == [["RUN", "BEST"], ["p/b", "1"], ["p/a", "2"]]
    first, *others = csv.DictReader(io.StringIO(cli(sweep, "runs", "--csv").out))
    assert (first["config.text"], first["config.shift"]) == ("'=cmd()", "-1")
    assert (first["metrics.loss"], others[0]["config.text"], len(others)) == ("3.0", "", 4)
    assert cli(sweep, "ls", "p/").out.splitlines()[3].split()[:2] == ["b", "0"]
    old, new = cli(sweep, "runs", "--project", "pp"), cli(sweep, "runs", "pp")
    assert (old.code, new.code, "Did you mean p?" in old.err, old.err) == (0, 1, True, new.err)


def test_a_run_is_tagged_and_renamed(sweep, cli):
    cli(sweep, "annotate", "p/a", "--tag", "x=1", "--tag", "url=a=b", "--note", "Good.")
    assert cli(sweep, "annotate", "p/a", "--tag", "x=", "--json").json["tags"] == {"url": "a=b"}
    assert "NAME=TEXT" in cli(sweep, "annotate", "p/a", "--tag", "x").err
    assert cli(sweep, "rename", "p/a", "z").out == "p/a is now p/z.\n"
    assert cli(sweep, "runs").out.splitlines()[1].split()[-2:] == ["url=a=b", "Good."]


def test_runs_are_removed_by_a_filter_and_a_refused_one_holds_up_no_other(sweep, cli):
    sweep.pin("p/c")
    failed = "rm", "--run", "p/", "--where", "status=failed"
    assert "would remove 1 run with 1 checkpoint" in cli(sweep, *failed, "--dry-run").out
    assert names(sweep) == "abcde"
    done = cli(sweep, *failed)
    assert (done.code, "p/c is protected" in done.err, names(sweep)) == (1, True, "abce")
    assert cli(sweep, "trash").out.splitlines()[1].split()[:2] == ["p/d", "run"]
    assert cli(sweep, "undelete", "--run", "p/d").out == "p/d is back.\n"


def test_every_filter_that_is_given_holds_and_a_project_is_undeleted_at_once(sweep, cli):
    both = "--where", "status=failed", "--where", "lr<1.5"
    assert [run["name"] for run in cli(sweep, "runs", *both, "--json").json] == ["c"]
    cli(sweep, "rm", "--run", *both)
    assert names(sweep) == "abde"
    cli(sweep, "rm", "--run", "p/", "q/")
    cli(sweep, "undelete", "--run", "p/")
    assert names(sweep) == "abcd"
    assert "No run of p/ is in the trash" in cli(sweep, "undelete", "--run", "p/").err


@pytest.mark.parametrize(
    "words",
    [["--run"], ["--run", "p/", "--where", " "], ["--run", "p/a", "p/typo"], ["p/a", "--dry-run"]],
)
def test_an_unclear_removal_removes_nothing(sweep, cli, words):
    assert (cli(sweep, "rm", *words).code, names(sweep), sweep.trash()) == (1, "abcde", [])


@pytest.mark.parametrize(("answer", "left"), [("\n", "abcde"), ("y\n", "cde")])
def test_a_terminal_is_asked_first(sweep, cli, monkeypatch, answer, left):
    monkeypatch.setattr(sys, "stdin", io.StringIO(answer))
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True, raising=False)
    assert "Move 2 runs with 3 checkpoints" in cli(sweep, "rm", "--run", "p/a", "p/b").err
    assert names(sweep) == left
