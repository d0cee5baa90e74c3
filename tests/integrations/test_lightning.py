import os
import pickle

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import MLFlowLogger
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.utils.data import DataLoader

import tensorkeep as tk
from tensorkeep.integrations.lightning import RegistryCheckpoint
from tests.distributed.launching import launch
from tests.distributed.training import assert_equal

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


def fit(*callbacks, crash_at=None, ckpt_path=None, **options):
    torch.manual_seed(0)
    module, trainer = Module(), trainer_with(*callbacks, **options)
    module.crash_at = crash_at
    trainer.fit(module, ckpt_path=ckpt_path)
    return trainer


def steps(registry, run="run"):
    return [checkpoint.step for checkpoint in registry.checkpoints(run)]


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
    for name, path, expected in [("b", "file.ckpt", [12]), ("c", "a.ckpt", [8, 12])]:
        trainer = trainer_with(RegistryCheckpoint(registry, name))
        trainer.fit(Module(), ckpt_path=path, weights_only=False)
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
