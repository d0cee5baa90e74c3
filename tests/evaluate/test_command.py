import h5py
import numpy as np
import pytest
import torch
from munch import Munch
from torch import nn

import tensorkeep as tk
from tensorkeep.evaluate.evaluator import score_checkpoint
from tensorkeep.evaluate.user_functions import build_model
from tests.evaluate.thresholds import cut_at
from tests.support import missing

DATA = ("--model", "nets:build", "--data", "data.h5")


@pytest.fixture(autouse=True)
def trained(registry, project):
    signature = tk.Signature(labels=["low", "high"])
    with registry.start_run("r", config={"classes": 2}, signature=signature) as run:
        run.save(cut_at(6), step=1)
        run.save(cut_at(2), step=2)


def test_results_are_recorded_where_references_see_them(registry, cli, project):
    shown = cli(registry, "eval", "r@1", *DATA).out
    assert "default/r@1  eval/accuracy=0.9" in shown
    assert [line.split() for line in shown.splitlines()[-2:]] == [
        ["low", "5", "·"],
        ["high", "1", "4"],
    ]
    assert cli(registry, "eval", "r", *DATA, "--json").json["metrics"]["eval/accuracy"] == 0.7
    assert registry.get("r@best:eval/accuracy:max").step == 1
    (evaluation,) = registry.evaluations("r@2")
    assert evaluation.details["confusion"] == [[2, 3], [0, 5]]
    assert evaluation.details["data"] == str(project / "data.h5")
    assert [each["index"] for each in evaluation.details["worst"][:3]] == [4, 3, 2]


def test_a_signature_given_later_applies_to_earlier_checkpoints(registry):
    registry.start_run("r", resume=True, signature=tk.Signature(mean=3)).close()
    assert (
        score_checkpoint(registry, "r@2", nn.Linear(1, 2), "data.h5").metrics["eval/accuracy"] == 1
    )


def test_a_function_replaces_the_scoring(registry, cli):
    done = cli(
        registry,
        "eval",
        "r@1",
        "--model",
        "nets.py:plain",
        "--fn",
        "nets:threshold",
        "--device",
        "cpu",
    )
    assert done.code == 0, done.err
    assert registry.get("r@1").metrics == {"threshold": 6, "on_cpu": 1}


@pytest.mark.parametrize(
    ("arguments", "dtype"),
    [
        ("r {}", torch.float32),
        ("r {} --amp", torch.bfloat16),
        ("r --amp {}", torch.bfloat16),
        ("{} --amp r", torch.bfloat16),
        ("{} --amp -- r", torch.bfloat16),
        ("--amp fp16 {}", torch.bfloat16),  # The run of that name.
        ("--amp fp16 {} r", torch.float16),
        ("r {} --amp float16", torch.float16),
        ("--amp=bfloat16 r {}", torch.bfloat16),
    ],
)
def test_amp_takes_a_dtype_or_stands_alone(registry, cli, arguments, dtype):
    with registry.start_run("fp16") as run:
        run.save(cut_at(6), step=1)
    options = "--model nets:plain --fn nets:precision --device cpu --json"
    done = cli(registry, "eval", *arguments.format(options).split())
    assert done.json["metrics"]["eps"] == torch.finfo(dtype).eps


def test_amp_names_the_dtypes_that_it_takes(registry, cli):
    done = cli(registry, "eval", "r", "--amp", "int8", *DATA)
    assert (done.code, "bfloat16" in done.err) == (2, True)


def test_the_checkpoint_is_leased_while_it_is_scored(registry):
    model, kept = nn.Linear(1, 2), []
    model.register_forward_hook(
        lambda *_: kept.extend(registry.prune("r", keep=tk.Keep(last=1)).kept)
    )
    score_checkpoint(registry, "r@1", model, "data.h5")
    assert [each.checkpoint.step for each in kept] == [1, 2]
    assert len(registry.prune("r", keep=tk.Keep(last=1)).removed) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--model nets:build", "either --data"),
        ("--model nets --data data.h5", "Write pkg.mod:function"),
        ("--model other.nets:build --data data.h5", "No module other.nets in"),
        ("--model nets:bild --data data.h5", "It defines: build, plain"),
        ("--model nets:broken --data data.h5", "nets.py:16: division by zero"),
        ("--model nets:build --data none.h5", "none.h5"),
        ("--model nets:build --data data.h5 --label y", "Its fields are image, label"),
        ("--model nets:build --data data.h5 --device cuda:99", "cuda"),
        ("--model nets:build --fn builtins:print", "Return a dict"),
    ],
)
def test_a_mistake_is_one_message_and_records_nothing(registry, cli, arguments, message):
    done = cli(registry, "eval", "r", *arguments.split())
    assert (done.code, len(done.err.splitlines())) == (1, 1)
    assert message.lower() in done.err.lower()
    assert registry.evaluations("r") == []


def test_a_model_that_does_not_fit_gets_advice_that_a_command_can_follow(registry, cli):
    with registry.start_run("wide", config={"classes": 3}) as run:
        run.save(cut_at(6), step=1)
    *differences, advice = cli(registry, "eval", "wide", *DATA).err.splitlines()
    assert "  bias: (2,) saved, (3,) in the model" in differences
    assert advice.startswith("Make --model build the model as it was saved")


def test_build_gets_the_config_unless_its_argument_is_for_something_else():
    def width(build):
        return build_model(build, Munch(width=7)).out_features

    assert width(lambda c=None: nn.Linear(1, c.width)) == 7
    assert width(lambda model_cfg=(): nn.Linear(1, model_cfg.width)) == 7
    assert width(lambda *, config: nn.Linear(1, config.width)) == 7
    assert width(lambda classes=3: nn.Linear(1, classes)) == 3
    assert width(lambda *, weights=None: nn.Linear(1, weights or 3)) == 3
    with pytest.raises(tk.InvalidInputError, match=r"depth\. .* config has the keys width\."):
        width(lambda config: config.depth)


def test_input_chooses_among_the_splits_of_a_file(registry, cli):
    with h5py.File("data.h5", "w") as file:
        for split, labels in (("train", [0, 0, 0, 0]), ("val", [0, 0, 1, 1])):
            file[f"{split}/image"], file[f"{split}/label"] = [[0.0], [1.0], [2.0], [3.0]], labels
        file["val/classes"] = ["low", "high"]
    assert "as in --input /train/image." in cli(registry, "eval", "r", *DATA).err
    for more in ("/train/image", "/val/image --label /val/label"):
        done = cli(registry, "eval", "r", *DATA, "--input", *more.split())
        assert registry.get("r").metrics["eval/accuracy"] == (1 if "val" in more else 0.5)
    assert done.err.count("classes (2 long)") == 1


def test_an_imported_resnet_50_gives_the_original_outputs(registry, project):
    transformers = pytest.importorskip("transformers")
    from sklearn.datasets import load_sample_images

    try:
        original = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    except OSError as error:
        missing(f"microsoft/resnet-50 cannot be downloaded: {error}")
    wrapped = {f"module._orig_mod.{name}": value for name, value in original.state_dict().items()}
    torch.save({"epoch": 90, "state_dict": wrapped}, project / "resnet.pth.tar")
    (checkpoint,) = registry.import_path(project / "resnet.pth.tar")

    photographs = np.stack(load_sample_images().images)[:, 100:324, 200:424]
    mean, std = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    pixels = (torch.tensor(photographs) / 255 - torch.tensor(mean)) / torch.tensor(std)
    pixels = pixels.permute(0, 3, 1, 2).contiguous()
    fresh = transformers.ResNetForImageClassification(original.config).eval()
    registry.load_into(fresh, "resnet@90")
    with torch.no_grad():
        expected = original(pixels).logits
        assert torch.equal(fresh(pixels).logits, expected)

    with h5py.File("photographs.h5", "w") as file:
        file["image"], file["label"] = photographs, expected.argmax(1)
    signature = tk.Signature(
        layout="RGB", size=224, scale=1 / 255, mean=mean, std=std, output="logits"
    )
    registry.start_run("resnet", resume=True, signature=signature).close()
    loss = nn.functional.cross_entropy(expected, expected.argmax(1)).item()
    assert score_checkpoint(registry, checkpoint, fresh, "photographs.h5").metrics == {
        "eval/accuracy": 1,
        "eval/loss": pytest.approx(loss, abs=1e-4),
    }
