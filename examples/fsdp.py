"""FSDP2. Stop it at any time, and run it again with any number of processes.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/fsdp.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import tensorkeep as tk

dist.init_process_group("gloo")
mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 33), nn.ReLU(), nn.Dropout(0.1), nn.Linear(33, 1))
fully_shard(model[0], mesh=mesh)
fully_shard(model, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
torch.manual_seed(dist.get_rank())
state = {"model": model, "optimizer": optimizer, "random": tk.RandomState()}

with tk.Registry().start_run("fsdp", keep=tk.Keep(last=2), resume=True, distributed=True) as run:
    last = run.restore(state)
    for step in range(last.step + 1 if last else 1, 31):
        inputs = torch.randn(64, 16)
        loss = nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        run.log({"loss": loss}, step=step)
        if step % 10 == 0:
            run.save(state, step=step)
            if dist.get_rank() == 0:
                print(f"step {step}: {run.stats.line()}")
            run.stats.reset()

dist.destroy_process_group()
