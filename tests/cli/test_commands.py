import math
import signal
import subprocess
import sys

import pytest
import torch
from torch import nn

import tensorkeep as tk
from tests.states import flip_a_bit, packs
from tests.support import repo_of


@pytest.fixture
def trained(registry):
    """Steps 0 to 3 of 40,400 bytes each; the best is 1."""
    with registry.start_run("r", config={"lr": 0.1, "password": "hunter2"}) as run:
        for step, loss in enumerate([0.9, 0.1, 0.5, math.nan]):
            run.save(nn.DataParallel(nn.Linear(100, 100)), step=step, metrics={"loss": loss})
    return registry


def steps(registry):
    return [each.step for each in registry.checkpoints("r")]


def test_init_creates_once_and_remembers(cli, tmp_path):
    folder = tmp_path / "new"
    assert cli(folder, "migrate").code == 1
    assert "Created" in cli(folder, "init", "--store", tmp_path / "bytes", "--mlflow", "off").out
    again = cli(folder, "init").out
    assert again.split() == [
        *f"Found the registry {folder} store {tmp_path}/bytes MLflow off".split()
    ]
    assert "up to date" in cli(folder, "migrate").out
    assert cli(folder, "runs", "--json").json == []


def test_the_url_comes_from_the_environment(cli, trained, monkeypatch):
    monkeypatch.setenv("TENSORKEEP_URL", trained.url)
    assert cli(None, "runs").out.splitlines()[1].split()[:4] == ["r", "finished", "3", "4"]


def test_listings_as_json(cli, trained):
    (run,) = cli(trained, "runs", "--json").json
    assert (run["name"], run["size"], run["metrics"]) == ("r", 4 * 40_400, {"loss": "NaN"})
    shown = cli(trained, "show", "r@best:loss:min", "--json").json
    assert (shown["step"], shown["config"]["lr"]) == (1, 0.1)
    assert [(t["name"], t["normalized"]) for t in shown["tensors"]] == [
        ("module.weight", "weight"),
        ("module.bias", "bias"),
    ]
    assert cli(trained, "du", "--json").json[0]["stored"] == 4 * 40_400
    assert "2 of 2 tensors differ" in cli(trained, "diff", "r@0", "r").out


@pytest.mark.parametrize("command", ["runs --json", "show r", "show r --json"])
def test_secrets_are_not_printed(cli, trained, command):
    printed = cli(trained, *command.split()).out
    assert "password" in printed
    assert "hunter2" not in printed


def test_stored_text_is_not_markup_or_control_codes(cli, registry):
    with registry.start_run("[red]x:smile:") as run:
        run.save({"\x1b[2Jw": torch.ones(1)}, step=0)
    printed = cli(registry, "show", "[red]x:smile:").out
    assert "default/[red]x:smile:@0" in printed
    assert "\\x1b[2Jw" in printed


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("ls nothing", "No run default/nothing"),
        ("show r@7", "The nearest is 3"),
        ("policy set r", "would keep nothing"),
        ("policy set r --last 0", "at least 1"),
        ("policy set r --best loss", "loss:min"),
        ("policy set r --file absent.yaml", "absent.yaml"),
        ("prune nothing/", "No project nothing"),
        ("undelete r@1", "holds nothing"),
        ("promote r model", "not mirrored"),
        ("schedule", "Say when"),
        ("schedule --cron daily", "not a cron schedule"),
        ("schedule --every 5", "not a length of time"),
    ],
)
def test_a_users_error_is_one_message(cli, trained, command, cause):
    done = cli(trained, *command.split())
    assert (done.code, done.out, done.err.count("\n")) == (1, "", 1)
    assert cause in done.err


def test_a_policy_is_set_previewed_applied_and_undone(cli, trained):
    assert (
        "remove 2 checkpoints"
        in cli(trained, "policy", "set", "r", "--last=1", "--best=loss:min").out
    )
    assert cli(trained, "policy", "show", "--json").json == {
        "default/r": {"last": 1, "best": "loss:min"}
    }
    reasons = [each["reasons"] for each in cli(trained, "ls", "r", "--json").json]
    assert (reasons[1], reasons[3]) == (["best loss (0.1)"], ["last 1 of 1"])
    assert reasons[0][0].startswith("to be removed")
    preview = cli(trained, "prune", "--dry-run").out
    assert [line.split()[1] for line in preview.splitlines()[1:5]] == ["remove", "keep"] * 2
    assert "freeing 80.8 kB" in preview
    assert steps(trained) == [0, 1, 2, 3]

    cli(trained, "pin", "r@0")
    assert "pinned" in cli(trained, "rm", "r@0").err
    cli(trained, "prune")
    assert steps(trained) == [0, 1, 3]
    assert "r@2" in cli(trained, "trash").out
    assert "will take it again" in cli(trained, "undelete", "r@2").err
    for command in ("unpin r@0", "policy clear r", "rm r@0"):
        assert cli(trained, *command.split()).code == 0
    assert cli(trained, "gc", "--empty-trash", "--json").json["emptied"] == 1
    assert steps(trained) == [1, 2, 3]
    actions = [event["action"] for event in cli(trained, "audit", "r", "--json").json]
    assert actions == ["policy", "pin", "remove", "undelete", "unpin", "policy", "remove"]


@pytest.mark.parametrize(
    "text",
    [
        "last: 3\noptimizer_last: 2\nbest: [a:min, b:max]\nwithin: 2d\n",
        "\ufefflast: '3'\r\noptimizer-last: 2.0\r\n"
        "best:\r\n- a:min\r\n- b:MAX\r\nwithin: 2d\r\nidle:\r\n",
        "lr: 1\nkeep: {last: 3, optimizer_last: 2, best: ['a: min', b:max], within: 2d}",
    ],
)
def test_a_policy_file_as_people_type_it_with_flags_on_top(cli, trained, tmp_path, text):
    (file := tmp_path / "keep.yaml").write_bytes(text.encode())
    cli(trained, "policy", "set", "default/", "--file", file, "--optimizer-last", "1")
    expected = tk.Keep(last=3, optimizer_last=1, best=["a:min", "b:max"], within="2d")
    assert trained.policies() == {"default/": expected}


def test_a_typo_in_a_policy_file_is_refused(cli, trained, tmp_path):
    (file := tmp_path / "keep.yaml").write_text("last: 3\nweeky: 4\n")
    assert "Did you mean `weekly`" in cli(trained, "policy", "set", "r", "--file", file).err
    assert trained.policies() == {}


def test_verify_names_the_damage_and_fails(cli, trained):
    assert cli(trained, "verify").code == 0
    flip_a_bit(next(path for path in packs(trained) if trained.get("r@2").id in path.name))
    done = cli(trained, "verify")
    assert done.code == 1
    assert done.out.splitlines()[0].startswith("default/r@2 is damaged")
    assert done.out.splitlines()[1] == "  module.weight"


def test_rebuild_says_what_only_the_catalog_held(cli, trained):
    (repo_of(trained).location.folder / "catalog.db").unlink()
    assert "tensorkeep rebuild" in cli(trained, "runs").err
    printed = cli(trained, "rebuild").out
    assert "1 run and 4 checkpoints" in printed
    assert "logged metrics" in printed


def scheduler(registry, *options):
    command = [sys.executable, "-m", "tensorkeep", "--url", registry.url, "schedule", *options]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def test_the_scheduler_repeats_until_sigterm(trained):
    trained.set_policy("r", tk.Keep(last=1))
    with scheduler(trained, "--every", "1s") as service:
        try:
            passes = (line for line in service.stdout if "removed" in line)
            assert "removed 3 checkpoints" in next(passes)
            assert "removed 0 checkpoints" in next(passes)
        finally:
            service.send_signal(signal.SIGTERM)
        assert "Traceback" not in service.stdout.read()
    assert (service.returncode, steps(trained)) == (0, [3])


def test_one_pass_shows_damage_in_its_exit_status(trained):
    for path in packs(trained):
        flip_a_bit(path)
    with scheduler(trained, "--once") as once:
        assert "is damaged" in once.stdout.read()
    assert once.returncode == 1
