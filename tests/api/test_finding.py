"""Filtering and ranking runs, and the best checkpoint of a project."""

import math

import pytest
import torch
from hypothesis import given, settings, strategies as st

import tensorkeep as tk
from tensorkeep.api.run import owned_run_of
from tensorkeep.store.layout import new_id


def trial(registry, name, losses, status=None, **options):
    with registry.start_run(name, **options) as run:
        for step, loss in enumerate(losses):
            run.save({"w": torch.tensor(step)}, step=step, metrics={"loss": loss})
        run.close(status)


def ranking(registry, project, sort, where=None):
    return [(run.name, run.score) for run in registry.runs(project, where=where, sort=sort)]


def test_a_sweep_is_filtered_ranked_and_tabled(anywhere, project):
    trial(anywhere, f"{project}/a", [3, 2], config={"lr": 0.1, "api_key": "s"}, tags={"n": 1})
    trial(anywhere, f"{project}/b", [math.nan], "failed", config={"lr": 1})
    trial(anywhere, f"{project}/c", [1, 4], config={"lr": 0.01})
    trial(anywhere, f"{project}-other/d", [0])

    assert ranking(anywhere, project, "loss:min") == [("c", 1), ("a", 2), ("b", None)]
    assert ranking(anywhere, project, "loss:max", "lr<1 status=finished") == [("c", 4), ("a", 3)]
    assert [run.name for run in anywhere.runs(project, where="tags.n=1 loss<3")] == ["a"]
    assert anywhere.runs(project, where="api_key=s") == [], "a filter must not tell a secret"
    assert str(anywhere.get(f"{project}/@best:loss:min")) == f"{project}/c@0"
    assert anywhere.load(f"{project}/@best:loss:max")["w"] == 1
    listed = [(each.run, each.step) for each in anywhere.checkpoints(f"{project}/")]
    assert listed == [("a", 0), ("a", 1), ("b", 0), ("c", 0), ("c", 1)]

    table = anywhere.table(project, where="lr<1", sort="loss:min")
    columns = ["name", "status", "loss:min", "config.lr", "metrics.loss"]
    rows = [["c", "finished", 1, 0.01, 4], ["a", "finished", 2, 0.1, 2]]
    assert table[columns].to_numpy().tolist() == rows
    assert table.loc[1, ["tags.n", "config.api_key"]].tolist() == ["1", "***"]
    assert list(anywhere.table(project, where="lr>5").columns[:3]) == ["project", "name", "status"]


def test_results_rank_and_go_on_ranking_after_their_checkpoints(anywhere, project):
    for name, score in (("a", 0.5), ("b", 0.9), ("c", 0.99)):
        trial(anywhere, f"{project}/{name}", [1])
        anywhere.record(f"{project}/{name}", {"acc": score})
    anywhere.record(f"{project}/c", {"acc": 0.7})  # A correction replaces the result.
    assert anywhere.get(f"{project}/@best:acc:max").run == "b"
    anywhere.remove(f"{project}/b")
    if not anywhere.url.startswith("http"):
        anywhere.gc(empty_trash=True)
    assert anywhere.get(f"{project}/@best:acc:max").run == "c"
    assert ranking(anywhere, project, "acc:max") == [("b", 0.9), ("c", 0.7), ("a", 0.5)]
    assert anywhere.run(f"{project}/b").results == {"acc": 0.9}


def test_standings_and_results_go_by_the_step_and_outlive_checkpoints(anywhere, project):
    trial(anywhere, f"{project}/a", [3, 1, math.nan])
    trial(anywhere, f"{project}-other/b", [0])
    for step, acc in ((2, 0.5), (0, math.inf), (1, 0.9)):
        anywhere.record(f"{project}/a@{step}", {"acc": acc})
    anywhere.remove(f"{project}/a@1")
    if not anywhere.url.startswith("http"):
        anywhere.gc(empty_trash=True)
    run = anywhere.run(f"{project}/a")
    ((name, acc),) = anywhere.results(run).items()
    assert (name, acc.steps.tolist()) == ("acc", [0, 1, 2])
    assert acc.values.tolist() == [math.inf, 0.9, 0.5]
    assert run.results == {"acc": 0.5}
    assert anywhere.standings("acc", project) == {run.id: tk.Standing(0.5, 0.5, 0.9)}
    ((last, low, high),) = anywhere.standings("loss", project).values()
    assert (math.isnan(last), low, high) == (True, 1, 3)


def test_imported_and_rebuilt_runs_rank_by_their_checkpoints(registry, tmp_path):
    torch.save({"model": {"w": torch.ones(1)}, "loss": 0.25}, tmp_path / "old.pt")
    registry.import_path(tmp_path / "old.pt")
    trial(registry, "new", [0.5, 0.75])
    expected = [("old", 0.25), ("new", 0.5)]
    assert ranking(registry, None, "loss:min") == expected
    (tmp_path / "registry/catalog.db").unlink()
    registry.rebuild()
    assert ranking(registry, None, "loss:min") == expected


def test_a_point_that_a_resume_abandoned_does_not_rank_here_or_in_a_copy(
    anywhere, project, tmp_path
):
    state, other = {"w": torch.ones(1)}, tk.Registry(tmp_path / "other", mlflow=False)
    with anywhere.start_run(f"{project}/a") as run:
        run.save(state, step=1, metrics={"loss": 0.5}).result()
        run.log({"loss": 0.08, "once": 1}, step=2)
        run.log({"x": 0}, step=3)
    anywhere.copy(run, other)
    with anywhere.start_run(f"{project}/a", resume=True) as run:
        run.restore(state)
        run.log({"x": 0}, step=2)
        assert ranking(anywhere, project, "loss:min") == [("a", 0.5)]
        run.log({"loss": 0.4}, step=2)
    anywhere.copy(run, other)
    for registry in (anywhere, other):
        assert ranking(registry, project, "loss:min") == [("a", 0.4)]
        assert ranking(registry, project, "once:max") == [("a", None)]


def test_the_ranking_is_always_that_of_the_line(registry):
    logs = st.tuples(st.just("log"), st.sampled_from("xy"), st.integers(-2, 3), st.integers(0, 9))
    others = st.tuples(st.sampled_from(["flush", "save", "restore", "restart", "interrupt"]))

    @settings(max_examples=15)
    @given(st.lists(logs | logs | others, min_size=4, max_size=14))
    def check(actions):
        name, step, state = f"{new_id()}/r", 0, {"w": torch.ones(1)}
        run = registry.start_run(name)
        run.log({"x": 5, "y": 5}, step=0)
        for kind, *rest in [*actions, ("restart",)]:
            if kind == "log":
                run.log({rest[0]: rest[2]}, step=(step := step + rest[1]))
                continue
            if kind == "save":
                run.save(state, step=step).result()
            elif kind == "restore":
                step = getattr(run.restore(state), "step", 0)
            elif kind != "flush":
                run.close("interrupted" if kind == "interrupt" else None)
                run = registry.start_run(name, resume=True)
            owned_run_of(run).recorder.flush()
            for metric, direction, pick in (("x", "min", min), ("y", "max", max)):
                best = pick((value for _, value in registry.history(run, metric)), default=None)
                assert ranking(registry, run.project, f"{metric}:{direction}") == [("r", best)]
        run.close()

    check()


def test_a_projects_best_goes_by_its_policy_or_by_those_of_its_runs(registry):
    trial(registry, "p/a", [1, 3], keep=tk.Keep(last=5, best="loss:min"))
    trial(registry, "p/b", [1, 4])
    assert str(registry.get("p/@best")) == "p/a@0", "the earlier wins a tie"
    registry.set_policy("p/b", tk.Keep(best="loss:max"))
    with pytest.raises(tk.InvalidInputError, match="as in p/@best:val_loss:min"):
        registry.get("p/@best")
    registry.set_policy("p/", tk.Keep(best="loss:max"))
    assert str(registry.pin("p/@best")) == "p/b@1"
    with pytest.raises(tk.InvalidInputError, match="is a project"):
        registry.get("p/@latest")


def test_a_mistyped_name_is_an_error_or_where_it_gave_nothing_a_warning(anywhere, project, caplog):
    trial(anywhere, f"{project}/a", [1])
    typo = project[:-1]
    for call in (
        lambda: anywhere.runs(typo, sort="loss:min"),
        lambda: anywhere.table(typo),
        lambda: anywhere.checkpoints(f"{typo}/"),
        lambda: anywhere.get(f"{typo}/@best:loss:min"),
    ):
        with pytest.raises(tk.NotFoundError, match=f"No project {typo}. Did you mean {project}"):
            call()
    with pytest.raises(tk.NotFoundError, match=r"Did you mean loss\?"):
        anywhere.get(f"{project}/@best:los:min")

    assert anywhere.trash(f"{project}/") == anywhere.history(f"{project}/a", "loss", abandoned=True)
    assert caplog.messages == []
    for listing in (anywhere.runs, anywhere.attachments, anywhere.trash, anywhere.audit):
        assert listing(f"{typo}/") == []
    assert anywhere.history(f"{project}/a", "los") == []
    assert [f"Did you mean {project}" in each for each in caplog.messages] == [True] * 4 + [False]
    assert "Did you mean loss?" in caplog.messages[-1]
