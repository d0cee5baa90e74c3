import json
import random
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration, DistributedType
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import set_seed
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.data import DataLoader

import tensorkeep as tk
from tensorkeep.integrations.accelerate import RegistryTracker
from tests.distributed.launching import launch
from tests.distributed.training import assert_equal

pytestmark = pytest.mark.filterwarnings("ignore")

ROWS = torch.arange(20).reshape(10, 2) % 7


@pytest.fixture(autouse=True)
def _accelerate_forgets():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


class Average:
    def __init__(self):
        self.value, self.count = torch.zeros(()), 0

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


class Training:
    """Two models, one with tied weights, and two of all else. It draws from every generator."""

    def __init__(self, tracker=None, seed=0, *, shuffler=None, **options):
        GradientState._reset_state()
        self.accelerator = accelerator = Accelerator(
            cpu=True, log_with=tracker, gradient_accumulation_steps=2, **options
        )
        accelerator.scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        set_seed(seed, device_specific=True)
        models = [
            nn.Sequential(nn.Embedding(7, 4), nn.Dropout(0.3), nn.Linear(4, 7)),
            nn.Linear(7, 1),
        ]
        models[0][2].weight = models[0][0].weight
        optimizers = [
            torch.optim.AdamW(models[0].parameters(), 0.01),
            torch.optim.SGD(models[1].parameters(), 0.01, momentum=0.9),
        ]
        schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.9) for each in optimizers]
        self.models = accelerator.prepare(*models)
        self.optimizers = accelerator.prepare(*optimizers)
        self.schedulers = accelerator.prepare(*schedulers)
        self.loader = accelerator.prepare(DataLoader(ROWS, 2, shuffle=True, generator=shuffler))
        self.averages = [Average(), Average()]
        accelerator.register_for_checkpointing(*self.averages)
        accelerator.init_trackers("ignored", {"lr": 0.01})

    def batch(self, rows):
        with self.accelerator.accumulate(*self.models):
            loss = (self.models[1](self.models[0](rows)) - random.random() - np.random.rand()) ** 2
            self.accelerator.backward(loss.mean())
            for optimizer, scheduler in zip(self.optimizers, self.schedulers, strict=True):
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        self.averages[0].count += 1
        self.averages[1].value = (self.averages[1].value + self.accelerator.reduce(loss.sum())) / 2
        self.averages[1].value.detach_()

    def epoch(self):
        for rows in self.loader:
            self.batch(rows)
        return self

    def state(self):
        return [
            [self.accelerator.unwrap_model(each).state_dict() for each in self.models],
            [each.state_dict()["state"] for each in self.optimizers],
            [each.get_last_lr() for each in self.schedulers],
            [each.state_dict() for each in self.averages],
            self.accelerator.scaler.state_dict(),
        ]


SEEDABLE = {"dataloader_config": DataLoaderConfiguration(use_seedable_sampler=True)}


@pytest.mark.parametrize("options", [{}, SEEDABLE])
def test_resuming_is_exact_whatever_the_new_process_was_seeded_with(registry, options):
    calm = Training(**options).epoch().epoch().state()
    tracker = RegistryTracker(registry, "run", resume=True)
    first = Training(tracker, **options)
    assert tracker.load_state(first.accelerator) is None
    tracker.save_state(first.epoch().accelerator, step=1)
    first.accelerator.end_training()

    tracker = RegistryTracker(registry, "run", resume=True)
    second = Training(tracker, seed=1, **options)
    assert tracker.load_state(second.accelerator).step == 1
    assert_equal(second.epoch().state(), calm)
    second.accelerator.end_training()
    assert [attempt.restored_step for attempt in registry.attempts("run")] == [None, 1]


def steps_until_stopped(tracker, signalled_at=None):
    """The loop of docs/huggingface.md, which stops and resumes within an epoch."""
    training = Training(tracker, shuffler=torch.Generator(), **SEEDABLE)
    accelerator, loader = training.accelerator, training.loader
    last = tracker.load_state(accelerator)
    step = last.step if last else 0
    for epoch in range(step // len(loader), 3):
        loader.set_epoch(epoch)
        for rows in accelerator.skip_first_batches(loader, step % len(loader)):
            training.batch(rows)
            step += 1
            if step == signalled_at and accelerator.is_last_process:
                signal.raise_signal(signal.SIGTERM)
            if accelerator.sync_gradients and tracker.should_stop():
                tracker.save_state(accelerator, step=step)
                return training
    return training


def test_stop_on_saves_within_an_epoch_and_resuming_is_exact(registry):
    ends = []
    for name, signalled_at in [("calm", None), ("run", 6), ("run", None)]:
        tracker = RegistryTracker(registry, name, resume=True, stop_on="TERM")
        training = steps_until_stopped(tracker, signalled_at)
        training.accelerator.end_training()
        ends.append((training.state(), registry.run(name).status, tracker.interrupted))
    assert [end[1:] for end in ends[1:]] == [("interrupted", True), ("finished", False)]
    assert registry.get("run").step == 7
    assert_equal(ends[2][0], ends[0][0])
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def test_logs_config_and_policy_reach_the_run_and_a_taken_name_gets_a_number(registry):
    for _ in range(2):
        keep = tk.Keep(last=1, best="loss:min", optimizer_last=1)
        tracker = RegistryTracker(registry, "lab/run", keep=keep)
        accelerator = Training(tracker).epoch().accelerator
        assert tracker.load_state(accelerator) is None
        for step in range(3):
            accelerator.log({"val": {"f1": torch.tensor([0.5, step])}, "note": "text"})
            tracker.save_state(accelerator, step=step, metrics={"loss": step})
        assert accelerator.get_tracker("tensorkeep", unwrap=True) is tracker.run
        accelerator.end_training()
    assert sorted(run.name for run in registry.runs("lab")) == ["run", "run_1"]
    run = registry.run("lab/run_1")
    assert (run.status, run.config) == ("finished", {"lr": 0.01})
    assert registry.history("lab/run_1", "val/f1/1") == [(0, 0), (1, 1), (2, 2)]
    assert [(c.step, c.slimmed) for c in registry.checkpoints("lab/run_1")] == [
        (0, True),
        (2, False),
    ]
    assert list(registry.weights("lab/run", key="model_1")) == ["weight", "bias"]


def with_hooks(training):
    """As in the scripts of Diffusers, the hooks take the second model over from Accelerate."""
    training.notes = None

    def save(models, weights, folder):
        if not training.accelerator.is_main_process:
            return
        Path(folder, "head").mkdir()
        save_file(weights.pop(), Path(folder, "head/weights.safetensors"))
        Path(folder, "head/config.json").write_text('{"width": 7}')
        Path(folder, "empty").touch()

    def load(models, folder):
        models.pop().load_state_dict(load_file(Path(folder, "head/weights.safetensors")))
        config = json.loads(Path(folder, "head/config.json").read_text())
        training.notes = config, Path(folder, "empty").read_bytes()

    training.accelerator.register_save_state_pre_hook(save)
    training.accelerator.register_load_state_pre_hook(load)
    return training


@pytest.mark.parametrize("imported", [False, True])
def test_hooks_get_back_the_files_that_they_wrote(registry, tmp_path, imported):
    tracker = RegistryTracker(registry, "run")
    first = with_hooks(Training(tracker)).epoch()
    if imported:
        first.accelerator.save_state(tmp_path / "exp/checkpoint-1")
        (saved,) = registry.import_path(tmp_path / "exp")
    else:
        saved = tracker.save_state(first.accelerator, step=1).result()
    first.epoch().accelerator.end_training()

    second = with_hooks(Training(tracker, seed=1))
    tracker.load_state(second.accelerator, saved)
    assert second.notes == ({"width": 7}, b"")
    assert_equal(second.epoch().state(), first.state())
    second.accelerator.end_training()


@pytest.mark.parametrize("safe_serialization", [True, False])
def test_accelerates_folders_import_as_one_run_that_resumes_exactly(
    registry, tmp_path, safe_serialization
):
    calm = Training()
    for number in range(3):
        folder = tmp_path / f"exp/checkpoints/checkpoint_{number}"
        calm.epoch().accelerator.save_state(folder, safe_serialization=safe_serialization)
    made = registry.import_path(tmp_path / "exp")
    assert [(each.run, each.step) for each in made] == [("exp", 0), ("exp", 1), ("exp", 2)]
    assert registry.import_path(tmp_path / "exp") == []

    tracker = RegistryTracker(registry, "branch")
    resumed = Training(tracker, seed=1)
    tracker.load_state(resumed.accelerator, "exp@1")
    assert_equal(resumed.epoch().state(), calm.state())
    assert tracker.save_state(resumed.accelerator, step=2).result().parents == (made[1].ref,)
    resumed.accelerator.end_training()


def test_what_does_not_fit_is_refused_and_nothing_is_loaded(registry):
    with registry.start_run("plain") as run:
        run.save({"model": nn.Linear(1, 1)}, step=0)
    tracker = RegistryTracker(registry, "run")
    training = Training(tracker)
    accelerator = training.accelerator
    tracker.save_state(accelerator, step=0)
    with pytest.raises(tk.MismatchError, match="not saved by RegistryTracker"):
        tracker.load_state(accelerator, "plain")
    training.epoch().accelerator.register_for_checkpointing(Average())
    with pytest.raises(tk.MismatchError, match=r"differ in number: 2 in .*, 3 here"):
        tracker.load_state(accelerator)
    assert training.averages[0].count == 5
    accelerator.end_training()


def test_a_call_out_of_turn_says_what_to_do_and_starts_no_run(registry):
    tracker = RegistryTracker(registry, "run")
    with pytest.raises(tk.InvalidInputError, match=r"accelerator\.prepare"):
        tracker.load_state(Accelerator(cpu=True, log_with=tracker))
    with pytest.raises(tk.InvalidInputError, match="log_with=tracker"):
        tracker.save_state(Training().accelerator, step=0)
    accelerator = Training(tracker).accelerator
    accelerator.end_training()
    with pytest.raises(tk.InvalidInputError, match="between `init_trackers` and `end_training`"):
        tracker.save_state(accelerator, step=0)
    accelerator.state.distributed_type = DistributedType.FSDP
    with pytest.raises(tk.InvalidInputError, match="not with FSDP"):
        tracker.save_state(accelerator, step=0)
    assert [run.name for run in registry.runs()] == ["run"]


def resume_with_ddp(url, token):
    registry = tk.Registry(url, token=token)
    for name, options in [("epochs", {}), ("seedable", SEEDABLE)]:
        calm = Training(**options).epoch().epoch().state()
        for seed in range(2):
            tracker = RegistryTracker(registry, name, resume=True)
            training = with_hooks(Training(tracker, seed, **options))
            tracker.load_state(training.accelerator)
            tracker.save_state(training.epoch().accelerator, step=seed + 1)
            tracker.finish()  # `end_training` would also destroy the process group.
        assert_equal(training.state(), calm)
        assert training.notes == ({"width": 7}, b"")

    ends = []
    for name, signalled_at in [("calm", None), ("steps", 4), ("steps", None)]:
        tracker = RegistryTracker(registry, name, resume=True, stop_on="TERM")
        ends.append((steps_until_stopped(tracker, signalled_at).state(), tracker.interrupted))
        tracker.finish()
    assert_equal(ends[2][0], ends[0][0])
    return training.accelerator.num_processes, [interrupted for _, interrupted in ends]


def test_two_processes_stop_together_and_resume_exactly_through_a_server(server):
    ends = launch(2, resume_with_ddp, server.url, server.token("train"), timeout=None)
    assert ends == [(2, [False, True, False])] * 2
    assert [attempt.restored_step for attempt in server.registry.attempts("steps")] == [None, 5]

    tracker = RegistryTracker(server.registry, "alone")
    alone = Training(tracker)
    tracker.load_state(alone.accelerator, "epochs")
    alone.accelerator.end_training()
    assert_equal(alone.models[0].state_dict(), server.registry.weights("epochs"))
