import operator
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from ignite.engine import Events
from monai import handlers, transforms
from monai.data import CacheDataset, DataLoader, Dataset
from monai.engines import SupervisedEvaluator, SupervisedTrainer
from monai.losses import DiceLoss
from monai.networks.nets import UNet
from monai.utils import set_determinism

import tensorkeep as tk
from tensorkeep.cli.main import app
from tensorkeep.integrations.ignite import RegistryHandler
from tests.states import assert_same

pytestmark = pytest.mark.filterwarnings("ignore")

EXAMPLE = Path(__file__).parents[2] / "examples/monai_unet.py"
KEYS = ["image", "label"]


@pytest.fixture(autouse=True)
def _determinism_ends_with_the_test():
    yield
    set_determinism(None)


class Training:
    """An epoch has 3 iterations, and every second epoch is validated."""

    def __init__(
        self,
        registry=None,
        name="run",
        workers=0,
        first=(),
        better=operator.gt,
        amp=False,
        **options,
    ):
        set_determinism(0)
        cases = [{"image": x, "label": (x > 0).float()} for x in torch.randn(6, 1, 8, 8)]
        augment = transforms.Compose(
            [
                transforms.EnsureTyped(KEYS),
                transforms.RandFlipd(KEYS, prob=0.5),
                transforms.OneOf([transforms.RandGaussianNoised("image", prob=0.7)] * 2),
            ]
        )
        forked = {"multiprocessing_context": "fork"} if workers else {}
        data = CacheDataset(cases, augment, progress=False)
        self.net = net = UNet(2, 1, 1, (2, 4), (2,), norm="BATCH", dropout=0.1)
        optimizer = torch.optim.Adam(net.parameters(), lr=0.05)
        cycle = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0)
        scored = Dataset(cases, transforms.Compose([transforms.RandFlipd(KEYS, prob=0.5)]))
        self.evaluator = evaluator = SupervisedEvaluator(
            "cpu",
            DataLoader(scored, batch_size=6),
            net,
            postprocessing=transforms.AsDiscreted("pred", threshold=0.0),
            key_val_metric={
                "dice": handlers.MeanDice(output_transform=handlers.from_engine(["pred", "label"]))
            },
            metric_cmp_fn=better,
        )
        self.state = {"net": net, "optimizer": optimizer, "cycle": cycle, "plateau": plateau}
        options = {"evaluator": evaluator, "resume": True} | options
        ours = [RegistryHandler(registry, name, self.state, **options)] if registry else []
        self.trainer = SupervisedTrainer(
            "cpu",
            5,
            DataLoader(data, workers, batch_size=2, shuffle=True, **forked),
            net,
            optimizer,
            DiceLoss(sigmoid=True),
            amp=amp,
            train_handlers=[
                *ours,
                *(make(net) for make in first),
                handlers.StatsHandler(output_transform=lambda _: None),
                handlers.ValidationHandler(2, evaluator, exec_at_start=True),
                handlers.LrScheduleHandler(cycle, print_lr=False, epoch_level=False),
                handlers.LrScheduleHandler(
                    plateau,
                    print_lr=False,
                    step_transform=lambda _: evaluator.state.metrics["dice"],
                ),
            ],
        )

    def run(self, at=None, then=lambda: signal.raise_signal(signal.SIGTERM)):
        if at:
            self.trainer.add_event_handler(Events.ITERATION_STARTED(once=at), then)
        self.trainer.run()
        states = {key: each.state_dict() for key, each in self.state.items()}
        return states | {"stats": {**self.evaluator.get_stats()}, "random": torch.get_rng_state()}


@pytest.mark.parametrize(("workers", "stops"), [(0, [3, 6, 8]), (1, [8])])
def test_a_training_with_random_transforms_resumes_bit_for_bit(registry, workers, stops):
    calm = Training(workers=workers).run()
    for stop in [*stops, None]:
        resumed = Training(registry, workers=workers, stop_on="TERM").run(stop)
    assert [each.restored_step for each in registry.attempts("run")] == [None, *stops]
    assert_same(resumed, calm)
    assert [step for step, _ in registry.history("run", "dice")] == [0, 6, 12]
    assert [step for step, _ in registry.history("run", "train/loss")] == [*range(1, 16)]


@pytest.mark.parametrize(("better", "choose"), [(operator.gt, max), (operator.lt, min)])
def test_the_policy_keeps_the_best_by_the_key_metric(registry, better, choose):
    training, scores = Training(registry, better=better, keep=tk.Keep(last=1)), {}

    @training.evaluator.on(Events.COMPLETED)
    def note(evaluator):
        scores[training.trainer.state.iteration] = evaluator.state.metrics["dice"]

    training.run()
    assert scores[6] != scores[12]
    best = choose((6, 12), key=scores.get)
    assert [each.step for each in registry.checkpoints("run")] == [best, 15]
    assert registry.get("run@best").metrics["dice"] == scores[best]


def test_a_resume_wins_over_pretrained_weights_that_monai_loads_from_an_export(registry, tmp_path):
    Training(registry, "base").run()
    registry.export("base", tmp_path / "base.pt")
    first = [lambda net: handlers.CheckpointLoader(tmp_path / "base.pt", {"net": net})]
    calm = Training(first=first).run()
    with pytest.raises(ZeroDivisionError):  # Which the StatsHandler logs and raises again.
        Training(registry, first=first).run(8, lambda: 1 / 0)
    assert registry.run("run").status == "failed"
    assert_same(Training(registry, first=first).run(), calm)


def test_the_trainers_own_scaler_is_resumed(registry):
    for stop in (4, None):
        training = Training(registry, amp=True, stop_on="TERM")
        scaler = torch.amp.GradScaler("cpu", init_scale=1, growth_interval=3)
        training.trainer.add_event_handler(Events.STARTED, setattr, "scaler", scaler)
        training.run(stop)
    assert scaler.get_scale() == 2**5


def test_it_is_refused_among_the_val_handlers(registry):
    handler = RegistryHandler(registry, "run", {})
    with pytest.raises(tk.InvalidInputError, match="train_handlers"):
        SupervisedEvaluator("cpu", DataLoader([1]), torch.nn.Identity(), val_handlers=[handler])


def test_the_example_resumes_and_ends_with_eval_giving_monais_dice(tmp_path, monkeypatch, capfd):
    registry, log = tk.Registry(tmp_path / ".tensorkeep", mlflow=False), tk.Run.log
    registry.start_run("sets-mirroring-off").close()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE)])

    def log_or_ctrl_c(run, metrics, *, step):
        if step == 15:
            signal.raise_signal(signal.SIGINT)
        log(run, metrics, step=step)

    def in_this_process(command, cwd):
        """Another would spend most of this test's time on importing MONAI."""
        monkeypatch.syspath_prepend(cwd)
        app([*map(str, command[3:])], standalone_mode=False)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(tk.Run, "log", log_or_ctrl_c)
        runpy.run_path(str(EXAMPLE), run_name="__main__")
    monkeypatch.setattr(subprocess, "check_call", in_this_process)
    runpy.run_path(str(EXAMPLE), run_name="__main__")

    assert [each.restored_step for each in registry.attempts("gland_1")] == [None, 12]
    metrics = registry.get("gland_1@best").metrics
    assert metrics["eval/dice"] == pytest.approx(metrics["val_dice"], abs=1e-6)
    assert metrics["eval/dice"] > 0.7
    assert "lesion" in capfd.readouterr().out
