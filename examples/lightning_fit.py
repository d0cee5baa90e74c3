"""Lightning, alone or with DDP. Stop it at any time, and run it again.

python examples/lightning_fit.py
torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/lightning_fit.py
"""

import os

import lightning  # Or: import pytorch_lightning as lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import tensorkeep as tk
from tensorkeep.integrations.lightning import RegistryCheckpoint


class Regressor(lightning.LightningModule):
    def __init__(self, width=32, lr=0.01):
        super().__init__()
        self.save_hyperparameters()
        self.model = nn.Sequential(
            nn.Linear(16, width), nn.ReLU(), nn.Dropout(0.1), nn.Linear(width, 1)
        )

    def training_step(self, batch):
        loss = nn.functional.mse_loss(self.model(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def validation_step(self, batch):
        loss = nn.functional.mse_loss(self.model(batch[0]), batch[1])
        self.log("val_loss", loss, sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.hparams.lr)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]


def loader(size, shuffle):
    inputs = torch.randn(size, 16)
    return DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), 16, shuffle)


if __name__ == "__main__":
    lightning.seed_everything(0)
    keep = tk.Keep(last=2, best="val_loss:min")
    trainer = lightning.Trainer(
        callbacks=[RegistryCheckpoint(tk.Registry(), "lightning", keep=keep, resume=True)],
        max_epochs=4,
        accelerator="cpu",
        devices=int(os.environ.get("WORLD_SIZE", "1")),
        logger=False,
        log_every_n_steps=2,
    )
    trainer.fit(Regressor(), loader(256, shuffle=True), loader(64, shuffle=False))
