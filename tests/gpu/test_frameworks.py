"""On a GPU, in mixed precision, a training that is resumed ends as one that never stopped.

Each `train` starts from the seed that it is given, so only a restore makes two of them agree.
"""

import importlib.util
import unittest

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import tensorkeep as tk
from tests.gpu.devices import DEVICE, HAS_GPU, Case, needs_gpu

_INPUTS = torch.randn(32, 3, 8, 8, generator=torch.Generator().manual_seed(0))
DATA = TensorDataset(_INPUTS, _INPUTS.mean((2, 3)))


def needs(library):
    return unittest.skipUnless(importlib.util.find_spec(library), f"{library} is not installed")


def network(seed):
    torch.manual_seed(seed)
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Dropout(), nn.Flatten(), nn.Linear(288, 3)
    return nn.Sequential(*layers).to(DEVICE)


@needs_gpu
class Resuming(Case):
    def setUp(self):
        super().setUp()
        self.enterContext(torch.backends.cudnn.flags(enabled=True, deterministic=True))

    def check(self, train):
        whole = train("whole", epochs=4, seed=0).state_dict()
        train("parts", epochs=2, seed=0)
        self.assert_same(train("parts", epochs=4, seed=1).state_dict(), whole)
        assert {each.device.type for each in whole.values()} == {DEVICE.type}

    def loop(self, wrap, **optimizer_options):
        def train(name, epochs, seed):
            model = wrap(network(seed))
            optimizer = torch.optim.AdamW(model.parameters(), **optimizer_options)
            scaler = torch.amp.GradScaler(DEVICE.type, growth_interval=3)
            state = {"model": model, "optimizer": optimizer, "scaler": scaler}
            state["random"] = tk.RandomState()
            loader = DataLoader(DATA, 8, shuffle=True, num_workers=1, pin_memory=HAS_GPU)
            with self.registry.start_run(name, resume=True, distributed=True) as run:
                last = run.restore(state)
                for epoch in range(last.step + 1 if last else 0, epochs):
                    for x, y in loader:
                        with torch.autocast(DEVICE.type, torch.float16):
                            output = model(x.to(DEVICE))
                            loss = nn.functional.mse_loss(output, y.to(DEVICE))
                        optimizer.zero_grad()
                        scaler.scale(loss).backward()
                        scaler.step(optimizer)
                        scaler.update()
                    run.log({"loss": loss}, step=epoch)
                    run.log_samples("outputs", {"output": output}, step=epoch)
                    run.save(state, step=epoch, metrics={"loss": loss})
            return model

        self.check(train)

    def group_of_one(self):
        store = dist.FileStore(str(self.folder / "store"), 1)
        dist.init_process_group("nccl" if HAS_GPU else "gloo", store=store, rank=0, world_size=1)
        self.addCleanup(dist.destroy_process_group)

    def test_a_fused_optimizer_and_channels_last(self):
        self.loop(lambda model: model.to(memory_format=torch.channels_last), fused=True)

    def test_a_capturable_optimizer_and_a_compiled_model(self):
        self.loop(lambda model: torch.compile(model, backend="aot_eager"), capturable=HAS_GPU)

    def test_ddp_over_nccl(self):
        self.group_of_one()
        self.loop(nn.parallel.DistributedDataParallel)

    def test_fsdp2_over_nccl(self):
        from torch.distributed.fsdp import fully_shard

        self.group_of_one()
        self.loop(fully_shard, fused=True)

    @needs("lightning")
    def test_lightning(self):
        import lightning

        from tensorkeep.integrations.lightning import RegistryCheckpoint

        class Module(lightning.LightningModule):
            def training_step(self, batch):
                loss = nn.functional.mse_loss(self.model(batch[0]), batch[1])
                self.log("loss", loss)
                return loss

            def configure_optimizers(self):
                return torch.optim.AdamW(self.parameters(), fused=True)

        def train(name, epochs, seed):
            module = Module()
            module.model = network(seed)
            lightning.Trainer(
                accelerator=DEVICE.type,
                devices=1,
                precision="16-mixed",
                max_epochs=epochs,
                log_every_n_steps=1,
                default_root_dir=self.folder,
                enable_progress_bar=False,
                enable_model_summary=False,
                callbacks=[RegistryCheckpoint(self.registry, name, resume=True)],
            ).fit(module, DataLoader(DATA, 8, shuffle=True))
            return module.to(DEVICE)

        self.check(train)

    @needs("ignite")
    def test_ignite(self):
        from ignite.engine import create_supervised_trainer

        from tensorkeep.integrations.ignite import RegistryHandler

        def train(name, epochs, seed):
            model, scaler = network(seed), torch.amp.GradScaler(DEVICE.type, growth_interval=3)
            optimizer = torch.optim.AdamW(model.parameters())
            trainer = create_supervised_trainer(
                model, optimizer, nn.MSELoss(), DEVICE, amp_mode="amp", scaler=scaler
            )
            state = {"model": model, "optimizer": optimizer, "scaler": scaler}
            RegistryHandler(self.registry, name, state, resume=True).attach(trainer)
            trainer.run(DataLoader(DATA, 8, shuffle=True), max_epochs=epochs)
            return model

        self.check(train)

    @needs("accelerate")
    def test_accelerate(self):
        from accelerate import Accelerator
        from accelerate.state import AcceleratorState

        from tensorkeep.integrations.accelerate import RegistryTracker

        self.addCleanup(AcceleratorState._reset_state, True)

        def train(name, epochs, seed):
            tracker = RegistryTracker(self.registry, name, resume=True)
            accelerator, model = (
                Accelerator(mixed_precision="fp16", log_with=tracker),
                network(seed),
            )
            model, optimizer, loader = accelerator.prepare(
                model, torch.optim.AdamW(model.parameters()), DataLoader(DATA, 8, shuffle=True)
            )
            accelerator.init_trackers(name)
            last = tracker.load_state(accelerator)
            for epoch in range(last.step + 1 if last else 0, epochs):
                for x, y in loader:
                    optimizer.zero_grad()
                    accelerator.backward(loss := nn.functional.mse_loss(model(x), y))
                    optimizer.step()
                accelerator.log({"loss": loss}, step=epoch)
                tracker.save_state(accelerator, step=epoch)
            accelerator.end_training()
            return model

        self.check(train)

    @needs("transformers")
    @needs("peft")
    def test_transformers_with_an_adapter(self):
        from accelerate.state import AcceleratorState
        from peft import LoraConfig, get_peft_model
        from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

        from tensorkeep.integrations.transformers import RegistryCallback

        self.addCleanup(AcceleratorState._reset_state, True)
        rows = [{"input_ids": row, "labels": row} for row in torch.arange(128).view(16, 8) % 32]

        def train(name, epochs, seed):
            torch.manual_seed(0)
            config = GPT2Config(vocab_size=32, n_embd=16, n_layer=1, n_head=2)
            model = GPT2LMHeadModel(config)
            torch.manual_seed(seed)
            model = get_peft_model(model, LoraConfig(fan_in_fan_out=True, task_type="CAUSAL_LM"))
            arguments = TrainingArguments(
                str(self.folder / name),
                fp16=HAS_GPU,
                num_train_epochs=epochs,
                lr_scheduler_type="constant",
                save_strategy="epoch",
                disable_tqdm=True,
                report_to="none",
            )
            callback = RegistryCallback(self.registry, name, resume=True)
            trainer = Trainer(model, arguments, train_dataset=rows, callbacks=[callback])
            trainer.train(resume_from_checkpoint=callback.restore(trainer))
            return model

        self.check(train)
