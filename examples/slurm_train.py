"""A training that saves when it is asked to stop. slurm_job.sh runs it, and requeues it.

python examples/slurm_train.py
"""

import os
import signal
import sys

import torch
from torch import nn

import tensorkeep as tk

STEPS = int(os.environ.get("STEPS", "100000"))
TRY_AGAIN = 75

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
state = {"model": model, "optimizer": optimizer, "random": tk.RandomState()}

# A requeued job keeps its id, and so finds its run again.
name = f"job-{os.environ.get('SLURM_JOB_ID', 'local')}"
stop_on = [signal.SIGUSR1, signal.SIGTERM]

with tk.Registry().start_run(name, keep=tk.Keep(last=2), resume=True, stop_on=stop_on) as run:
    last = run.restore(state)
    for step in range(last.step + 1 if last else 1, STEPS + 1):
        inputs = torch.randn(64, 16)
        loss = nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        run.log({"loss": loss}, step=step)
        if step == STEPS:
            run.save(state, step=step)
        elif run.should_stop():
            run.save(state, step=step, background=False)
            sys.exit(TRY_AGAIN)
        elif step % 1000 == 0:
            run.save(state, step=step)
