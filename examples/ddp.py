"""DDP with torch.compile and activation checkpointing. Stop it at any time, and run it again.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/ddp.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import tensorkeep as tk

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())

block = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Dropout(0.1))
network = nn.Sequential(checkpoint_wrapper(block), nn.Linear(32, 1))
# The "eager" backend needs no C++ compiler.
model = nn.parallel.DistributedDataParallel(torch.compile(network, backend="eager"))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
state = {"model": model, "optimizer": optimizer, "random": tk.RandomState()}

with tk.Registry().start_run("ddp", keep=tk.Keep(last=2), resume=True, distributed=True) as run:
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
            stats = run.stats.reduce()
            run.stats.reset()
            if dist.get_rank() == 0:
                print(f"step {step}: {stats.line()}")

dist.destroy_process_group()
