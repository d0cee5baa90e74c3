import os
import pickle
import signal
import sys

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import BackboneFinetuning, ModelCheckpoint
from lightning.pytorch.loggers import MLFlowLogger
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.utils.data import DataLoader

import tensorkeep as tk
from tensorkeep.integrations.lightning import RegistryCheckpoint
from tests.api.trainings import WIDTH, Net, Phased, WarmUp
from tests.distributed.launching import launch
from tests.distributed.training import assert_equal
from tests.support import has, uncompiled

pytestmark = pytest.mark.filterwarnings("ignore")


class Module(lightning.LightningModule):
    """An epoch has 4 steps. The validation loss is lowest at step 8."""

    crash_at = None

    def __init__(self, lr=0.1, optimizer=torch.optim.Adam):
        super().__init__()
        self.save_hyperparameters()
        self.model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5), nn.Linear(8, 1))

    def training_step(self, batch):
        if self.global_step == self.crash_at:
            raise ZeroDivisionError
        self.log("seen", float(self.global_step + 1))
        return self.model(batch).square().mean()

    def validation_step(self, batch):
        self.log("val_loss", abs(self.global_step - 8.0))

    def test_step(self, batch):
        self.log("test_sum", self.model[2].bias.sum())

    def configure_optimizers(self):
        return self.hparams.optimizer(self.parameters(), lr=self.hparams.lr)

    def train_dataloader(self):
        return DataLoader(torch.arange(64.0).reshape(16, 4) / 64, 4, shuffle=True)

    def val_dataloader(self):
        return DataLoader(torch.zeros(4, 4), 4)

    test_dataloader = val_dataloader


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def trainer_with(*callbacks, **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    usual = {"max_epochs": 3, "accelerator": "cpu", "log_every_n_steps": 1}
    return lightning.Trainer(callbacks=list(callbacks), **quiet | usual | options)


def fit(*callbacks, crash_at=None, ckpt_path=None, kind=Module, **options):
    torch.manual_seed(0)
    module, trainer = kind(), trainer_with(*callbacks, **options)
    module.crash_at = crash_at
    trainer.fit(module, ckpt_path=ckpt_path)
    return trainer


def steps(registry, run="run"):
    return [checkpoint.step for checkpoint in registry.checkpoints(run)]


class PerClass(Module):
    def on_validation_epoch_end(self):
        dice = torch.tensor([0.5, self.global_step])
        self.logger.log_metrics({"val": {"dice": dice, "confusion": torch.eye(2)}})
        self.trainer.callback_metrics["iou"] = dice / 2


def test_vectors_and_nested_dicts_are_passed_on(registry):
    fit(RegistryCheckpoint(registry, "run"), kind=PerClass, max_epochs=1, num_sanity_val_steps=0)
    assert registry.history("run", "val/dice/1") == [(4, 4)]
    assert registry.get("run").metrics.items() >= {("iou/0", 0.25), ("iou/1", 2)}


def test_all_goes_to_the_registry_and_no_file_is_written(registry, tmp_path):
    keep = tk.Keep(last=1, best="val_loss:min")
    trainer = fit(RegistryCheckpoint(registry, "run", keep=keep), max_epochs=4)
    assert steps(registry) == [8, 16]
    assert registry.history("run", "seen") == [(step, step) for step in range(1, 17)]
    assert registry.history("run", "val_loss") == [(4, 4), (8, 0), (12, 4), (16, 8)]
    run = registry.run("run")
    assert (run.status, run.config) == (
        "finished",
        {"lr": 0.1, "optimizer": "torch.optim.adam.Adam"},
    )
    assert_equal(registry.weights("run", strip=["model."]), trainer.model.model.state_dict())
    assert [path.name for path in tmp_path.iterdir()] == ["registry"]

    (result,) = trainer.test(ckpt_path="best", verbose=False)
    assert result["test_sum"] == registry.weights("run@8")["model.2.bias"].item()
    assert registry.get("run@8").metrics["test_sum"] == result["test_sum"]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_epochs": -1, "max_steps": 16},
        {"limit_val_batches": 0},
        {"check_val_every_n_epoch": 2},
    ],
)
def test_resuming_at_the_end_of_an_epoch_is_exact(registry, options):
    options = {"max_epochs": 4} | options
    fit(RegistryCheckpoint(registry, "calm"), **options)
    with pytest.raises(ZeroDivisionError):
        fit(RegistryCheckpoint(registry, "run", resume=True), crash_at=10, **options)
    assert (registry.run("run").status, registry.get("run").step) == ("failed", 8)
    fit(RegistryCheckpoint(registry, "run", resume=True), **options)
    assert registry.attempts("run")[-1].restored_step == 8
    assert steps(registry) == steps(registry, "calm")
    assert_equal(registry.weights("run"), registry.weights("calm"))
    assert registry.history("run", "seen") == registry.history("calm", "seen")


def test_a_reference_or_a_file_starts_a_new_run_from_there(registry, tmp_path):
    fit(RegistryCheckpoint(registry, "run"), ModelCheckpoint(tmp_path, "file"), max_epochs=2)
    fit(RegistryCheckpoint(registry, "run"), ckpt_path=registry.get("run@4"), max_epochs=2)
    assert steps(registry, "run_1") == [8]
    assert_equal(registry.weights("run_1"), registry.weights("run"))
    registry.export("run@4", tmp_path / "a.ckpt")
    options = {"weights_only": False} if has("lightning", "2.6") else {}
    for name, path, expected in [("b", "file.ckpt", [12]), ("c", "a.ckpt", [8, 12])]:
        trainer = trainer_with(RegistryCheckpoint(registry, name))
        trainer.fit(Module(), ckpt_path=path, **options)
        assert steps(registry, name) == expected


def test_what_cannot_be_resumed_is_an_error_and_never_a_restart(registry):
    fit(RegistryCheckpoint(registry, "run", keep=tk.Keep(last=3, optimizer_last=1)))
    with registry.start_run("bare") as run:
        run.save(Module().model, step=0)
    for path, error, message in [
        ("last", tk.InvalidInputError, "resume=True"),
        ("run@5", tk.NotFoundError, "step 5"),
        ("typo", tk.NotFoundError, "typo"),
        ("run@4", tk.MismatchError, "slimmed"),
        ("bare", tk.MismatchError, "not saved by Lightning"),
    ]:
        with pytest.raises(error, match=message):
            fit(RegistryCheckpoint(registry, "next", resume=True), ckpt_path=path)
    assert steps(registry, "next") == []


def test_a_validation_result_belongs_only_to_the_weights_that_it_scored(registry):
    fit(RegistryCheckpoint(registry, "run", every_n_train_steps=2), max_epochs=2)
    found = {each.step: each.metrics.get("val_loss") for each in registry.checkpoints("run")}
    assert found == {2: None, 4: 4, 6: None, 8: 0}


def test_a_second_fit_continues_the_same_run(registry):
    registry.start_run("run").close()
    trainer = fit(RegistryCheckpoint(registry, "run"), max_epochs=1)
    trainer.fit_loop.max_epochs = 2
    trainer.fit(trainer.lightning_module)
    assert (steps(registry), steps(registry, "run_1")) == ([], [4, 8])


def test_fast_dev_run_records_nothing(registry, tmp_path):
    fit(RegistryCheckpoint(registry, "run"), fast_dev_run=True)
    assert not (tmp_path / "registry").exists()


def fit_with_model_parallelism(folder):
    class Parallel(Module):
        def configure_model(self):
            pass

    callback = RegistryCheckpoint(tk.Registry(folder), "run")
    with pytest.raises(tk.InvalidInputError, match="ModelParallelStrategy writes checkpoints"):
        trainer_with(callback, strategy=ModelParallelStrategy(), devices=1).fit(Parallel())


def test_a_strategy_that_bypasses_the_callback_is_refused_at_set_up(tmp_path):
    launch(1, fit_with_model_parallelism, tmp_path / "registry", timeout=None)
    assert not (tmp_path / "registry").exists()


def fit_with_ddp(folder):
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID"):
        del os.environ[name]  # Lightning starts the ranks itself, on the store that is there.
    # Importing Transformers makes a CUDA build of torch refuse forks, even for the CPU.
    torch.cuda._is_in_bad_fork = lambda: False
    registry = tk.Registry(folder, mlflow=False)
    callback = RegistryCheckpoint(registry, "run", keep=tk.Keep(best="val_loss:min"))
    fit(
        callback := pickle.loads(pickle.dumps(callback)),
        strategy="ddp_fork",
        devices=2,
        max_epochs=5,
    )
    return trainer_with(callback).test(Module(), ckpt_path="best", verbose=False)[0]["test_sum"]


def test_the_parent_of_ddp_ranks_finds_the_best_checkpoint_of_a_renamed_run(registry, tmp_path):
    registry.start_run("run").close()
    results = launch(1, fit_with_ddp, tmp_path / "registry", timeout=None)
    assert results == [registry.weights("run_1@8")["model.2.bias"].item()]


def test_checkpoints_are_mirrored_into_the_run_of_an_mlflow_logger(tmp_path):
    uri = f"sqlite:///{tmp_path / 'mlflow.db'}"
    registry, logger = (
        tk.Registry(tmp_path / "registry", mlflow=uri),
        MLFlowLogger(tracking_uri=uri),
    )
    fit(RegistryCheckpoint(registry, "run"), logger=logger, max_epochs=1)
    registry.sync()
    assert registry.run("run").mlflow_run_id == logger.run_id


class Tuned(lightning.LightningModule):
    def __init__(self, order, configure):
        super().__init__()
        self.backbone, self.head, self.configure = nn.Linear(WIDTH, WIDTH), Net(order), configure

    def training_step(self, batch):
        return self.head(self.backbone(batch)).square().mean()

    def configure_optimizers(self):
        return self.configure(self.head.parameters())


def with_adam(parameters):
    return torch.optim.Adam(parameters)


def with_torchao_and_a_nested_scheduler(parameters):
    from torchao.optim import AdamW8bit

    optimizer = AdamW8bit(parameters)
    return [optimizer], [WarmUp(optimizer, Phased)]


def tuned(registry, name, epochs, *callbacks, order="abc", configure=with_adam, ckpt_path=None):
    torch.manual_seed(0)
    module, ours = Tuned(order, configure), RegistryCheckpoint(registry, name, resume=True)
    trainer = trainer_with(*callbacks, ours, max_epochs=epochs)
    with uncompiled():
        trainer.fit(module, DataLoader(torch.ones(4, WIDTH), 2), ckpt_path=ckpt_path)
    return module.state_dict()


@pytest.mark.parametrize("configure", [with_adam, with_torchao_and_a_nested_scheduler])
def test_resuming_is_exact_with_reordered_layers_and_objects_of_any_kind(registry, configure):
    tuned(registry, "run", 3, configure=configure)
    resumed = tuned(registry, "run", 5, configure=configure, order="cab")
    assert_equal(resumed, tuned(registry, "calm", 5, configure=configure))


def test_resume_restores_the_callbacks_as_early_as_a_ckpt_path_does(registry):
    tuned(registry, "run", 3, BackboneFinetuning(1))
    by_path = tuned(registry, "other", 5, BackboneFinetuning(1), ckpt_path="run@latest")
    assert_equal(tuned(registry, "run", 5, BackboneFinetuning(1)), by_path)
    assert steps(registry) == [2, 4, 6, 8, 10]


class Signal(lightning.Callback):
    """Sends the last rank a signal during a batch, which is counted from 1 over all epochs."""

    def __init__(self, batch, number=signal.SIGTERM):
        self.batch, self.number = batch, number

    def on_train_batch_start(self, trainer, *_):
        last = trainer.global_rank == trainer.world_size - 1
        if last and trainer.fit_loop.total_batch_idx + 1 == self.batch:
            signal.raise_signal(self.number)


@pytest.mark.parametrize(
    ("batch", "options", "saved", "status"),
    [
        (6, {"min_epochs": 3}, [4, 6], "interrupted"),
        (5, {"accumulate_grad_batches": 2}, [2, 3], "interrupted"),
        (8, {}, [4, 8, 8], "interrupted"),
        (12, {}, [4, 8, 12], "finished"),
        (6, {"max_steps": 6}, [4, 6], "finished"),
    ],
)
def test_stop_on_saves_at_the_next_whole_step_and_a_restart_goes_on(
    registry, batch, options, saved, status
):
    calm = fit(RegistryCheckpoint(registry, "calm"), **options)
    callback = RegistryCheckpoint(registry, "run", resume=True, stop_on=[signal.SIGTERM])
    trainer = fit(callback, Signal(batch), **options)
    assert (steps(registry), registry.run("run").status) == (saved, status)
    assert callback.interrupted == (status == "interrupted")
    assert_equal(registry.weights("run"), trainer.model.state_dict())
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL

    fit(callback, **options)
    assert (registry.get("run").step, registry.run("run").status) == (calm.global_step, "finished")
    assert registry.history("run", "val_loss") == registry.history("calm", "val_loss")
    assert_equal(registry.weights("run"), registry.weights("calm"))


class Restless(Module):
    """Has noisy data, changes its weights in a late hook, and lowers its rate after validations."""

    loader = None

    def train_dataloader(self):
        def noisy(rows):
            return torch.stack(rows) + torch.rand(4)

        data = torch.arange(64.0).reshape(16, 4) / 64
        return DataLoader(data, 4, shuffle=True, collate_fn=noisy, **self.loader)

    def on_train_batch_end(self, *_):
        self.model[0].bias.data.mul_(0.9)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0)
        return [optimizer], [{"scheduler": plateau, "monitor": "val_loss"}]


WORKER = {"num_workers": 1, "multiprocessing_context": "fork"}


@pytest.mark.parametrize(
    ("loader", "options", "batches"),
    [
        ({}, {"max_epochs": -1, "max_steps": 11, "val_check_interval": 2}, [1, 2, 4, 5]),
        (WORKER, {"max_epochs": 2}, [6]),
        (WORKER | {"persistent_workers": True}, {"max_epochs": 2}, [2]),
    ],
)
def test_stops_within_an_epoch_change_nothing(registry, monkeypatch, loader, options, batches):
    monkeypatch.setattr(Restless, "loader", loader)
    calm = fit(kind=Restless, enable_checkpointing=False, **options)
    for batch in [*batches, None]:
        callback = RegistryCheckpoint(registry, "run", resume=True, stop_on="TERM")
        trainer = fit(callback, Signal(batch), kind=Restless, **options)
    assert [attempt.restored_step for attempt in registry.attempts("run")] == [None, *batches]
    assert_equal(trainer.model.state_dict(), calm.model.state_dict())


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_fit_that_lightning_ends_on_a_signal_is_interrupted_too(registry, number):
    with pytest.raises(SystemExit):
        fit(RegistryCheckpoint(registry, "run"), Signal(6, number))
    assert (steps(registry), registry.run("run").status) == ([4], "interrupted")


def test_stop_on_takes_the_place_of_lightnings_requeueing(registry, monkeypatch, tmp_path):
    for name, value in {"NTASKS": "1", "PROCID": "0", "LOCALID": "0", "JOB_ID": "7"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    monkeypatch.setenv("PATH", str(tmp_path))  # No scontrol, even on a cluster.
    trainer = fit(RegistryCheckpoint(registry, "run", stop_on="USR1"), Signal(2, signal.SIGUSR1))
    assert trainer._accelerator_connector.cluster_environment.auto_requeue
    assert (steps(registry), registry.run("run").status) == ([2], "interrupted")
    assert not list(tmp_path.glob("hpc_ckpt*"))


def stop_with_ddp(url, token):
    callback = RegistryCheckpoint(tk.Registry(url, token=token), "lit", resume=True, stop_on="TERM")
    ddp, ends = {"strategy": "ddp", "devices": 2}, []
    calm = fit(enable_checkpointing=False, **ddp)
    for batch in (3, None):
        trainer = fit(callback, Signal(batch), **ddp)
        ends.append((trainer.global_step, callback.interrupted))
    assert_equal(trainer.model.state_dict(), calm.model.state_dict())
    assert "mlflow" not in sys.modules
    return ends


def test_through_a_server_all_ranks_stop_when_one_is_signalled_and_resume_exactly(server):
    ends = launch(2, stop_with_ddp, server.url, server.token("train"), timeout=None)
    assert ends == [[(3, True), (6, False)]] * 2
    assert [attempt.restored_step for attempt in server.registry.attempts("lit")] == [None, 3]
    assert server.registry.history("lit", "seen") == [(step, step) for step in range(1, 7)]
