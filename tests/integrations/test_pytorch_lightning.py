"""The callback under the `pytorch_lightning` package, beside `lightning` and alone."""

import os
import signal
import sys
from importlib import import_module
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

import tensorkeep as tk
from tensorkeep.integrations.lightning import RegistryCheckpoint
from tests.distributed.training import assert_equal

pytestmark = pytest.mark.filterwarnings("ignore")

EXAMPLE = Path(__file__).parents[2] / "examples/lightning_fit.py"


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Module(pl.LightningModule):
    """An epoch has 4 steps. The validation loss is lowest at step 8."""

    def __init__(self, signalled_at):
        super().__init__()
        self.model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5), nn.Linear(8, 1))
        self.signalled_at = signalled_at

    def training_step(self, batch):
        if self.global_step + 1 == self.signalled_at:
            signal.raise_signal(signal.SIGTERM)
        return self.model(batch).square().mean()

    def validation_step(self, batch):
        self.log("val_loss", abs(self.global_step - 8.0))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.1)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


def fit(callback=None, signalled_at=None, logger=False):
    torch.manual_seed(0)
    data = torch.arange(64.0).reshape(16, 4) / 64
    trainer = pl.Trainer(
        callbacks=callback,
        enable_checkpointing=bool(callback),
        enable_progress_bar=False,
        logger=logger,
        max_epochs=3,
        accelerator="cpu",
    )
    trainer.fit(Module(signalled_at), DataLoader(data, 4, shuffle=True), DataLoader(data, 16))
    return trainer


def test_it_replaces_the_packages_own_callback_and_resumes_bit_for_bit(registry, tmp_path):
    calm, keep = fit(), tk.Keep(last=1, best="val_loss:min")
    for step in (4, 6, None):
        callback = RegistryCheckpoint(registry, "run", keep=keep, resume=True, stop_on="TERM")
        trainer = fit(callback, step)
    assert [attempt.restored_step for attempt in registry.attempts("run")] == [None, 4, 6]
    assert_equal(registry.weights("run"), calm.model.state_dict())
    assert_equal(trainer.optimizers[0].state_dict(), calm.optimizers[0].state_dict())
    assert registry.history("run", "val_loss") == [(4, 4), (8, 0), (12, 4)]
    assert [path.name for path in tmp_path.iterdir()] == ["registry"]

    trainer.validate(dataloaders=DataLoader(torch.zeros(1, 4)), ckpt_path="best", verbose=False)
    assert_equal(trainer.model.state_dict(), registry.weights("run@8"))


def test_its_own_handling_of_sigterm_leaves_the_run_interrupted(registry):
    with pytest.raises(SystemExit):
        fit(RegistryCheckpoint(registry, "run"), 6)
    assert registry.run("run").status == "interrupted"


@pytest.fixture
def without(monkeypatch):
    """Hides packages, and has the integration imported afresh."""

    def hide(*packages):
        for name in [*sys.modules]:
            if name.partition(".")[0] in packages:
                monkeypatch.setitem(sys.modules, name, None)
            elif name.startswith("tensorkeep.integrations.lightning"):
                monkeypatch.delitem(sys.modules, name)
                monkeypatch.delattr(tk.integrations, name.rpartition(".")[2])

    return hide


@pytest.mark.parametrize(
    ("package", "missing"),
    [
        ("pytorch_lightning", ["lightning"]),
        ("lightning", ["pytorch_lightning", "lightning_fabric"]),
    ],
)
def test_the_example_needs_only_the_package_that_it_imports(
    tmp_path, monkeypatch, without, package, missing
):
    registry = tk.Registry(tmp_path / ".tensorkeep", mlflow=False)
    registry.start_run("sets-mirroring-off").close()
    monkeypatch.setattr(os, "environ", os.environ.copy())  # `seed_everything` writes to it.
    without(*missing)
    text = EXAMPLE.read_text().replace("\nimport lightning ", f"\nimport {package} as lightning ")
    exec(text, {"__name__": "__main__"})
    assert (registry.run("lightning").status, registry.get("lightning").step) == ("finished", 64)


def test_an_outdated_package_is_left_out_and_the_errors_say_what_to_install(
    registry, monkeypatch, without
):
    monkeypatch.setattr(pl, "__version__", "1.9.5")
    without()
    callback = import_module("tensorkeep.integrations.lightning").RegistryCheckpoint
    with pytest.raises(tk.InvalidInputError, match="Upgrade the package"):
        callback(registry, "run").setup(pl.Trainer(logger=False), Module(None), "fit")
    without("lightning")
    with pytest.raises(ImportError, match=r"pip install -U lightning.*1\.9\.5 is older than 2"):
        import_module("tensorkeep.integrations.lightning")
