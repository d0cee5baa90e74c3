"""An Accelerate loop, alone or with DDP. Stop it at any time, and run it again.

python examples/accelerate_loop.py
torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/accelerate_loop.py
"""

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import tensorkeep as tk
from tensorkeep.integrations.accelerate import RegistryTracker

config = {"epochs": 8, "lr": 0.01}
tracker = RegistryTracker(tk.Registry(), "accelerate", keep=tk.Keep(last=2), resume=True)
accelerator = Accelerator(cpu=True, log_with=tracker)

set_seed(0)
inputs = torch.randn(256, 8)
loader = DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), 16, shuffle=True)
model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 1))
optimizer = torch.optim.AdamW(model.parameters(), config["lr"])
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)

accelerator.init_trackers("accelerate", config)
last = tracker.load_state(accelerator)
for epoch in range(last.step + 1 if last else 1, config["epochs"] + 1):
    for x, y in loader:
        loss = nn.functional.mse_loss(model(x), y)
        accelerator.backward(loss)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    accelerator.log({"loss": loss}, step=epoch)
    tracker.save_state(accelerator, step=epoch)
    accelerator.print(f"epoch {epoch}: loss {loss:.3f}")
accelerator.end_training()
