"""A small 3-D UNet in MONAI, on made-up scans. Stop it at any time, and run it again.

python examples/monai_unet.py
python examples/monai_unet.py run_id=wide 'model.channels=[16, 32]'
"""

import subprocess
import sys
from pathlib import Path

import h5py
import monai
import torch
from ignite.engine import Events
from monai import handlers, transforms
from monai.data import DataLoader, Dataset
from monai.engines import SupervisedEvaluator, SupervisedTrainer

import tensorkeep as tk
from tensorkeep.integrations.ignite import RegistryHandler

HERE = Path(__file__).resolve()


def build(config):
    """`tensorkeep eval` calls this too, with the config of the checkpoint."""
    return monai.networks.nets.UNet(config.ndim, len(config.data.image_cols), **config.model)


def scan(size):
    """A ball with a brighter one inside it, under noise."""
    axis = torch.linspace(-1, 1, size)
    points = torch.stack(torch.meshgrid(axis, axis, axis, indexing="ij"), dim=-1)
    gland = torch.empty(3).uniform_(-0.25, 0.25)
    lesion = gland + torch.empty(3).uniform_(-0.2, 0.2)
    label = ((points - gland).norm(dim=-1) < 0.7).float()[None]
    label[0, (points - lesion).norm(dim=-1) < 0.35] = 2
    return {"image": label / 2 + 0.25 * torch.randn_like(label), "label": label}


def augmentation(config):
    images, steps = config.data.image_cols, config.transforms
    both, prob = images + config.data.label_cols, steps.prob
    return transforms.Compose(
        [
            transforms.RandFlipd(both, prob=prob, **steps.rand_flip),
            transforms.RandRotated(both, prob=prob, mode=steps.mode, **steps.rand_rotate),
            transforms.RandGaussianNoised(images, prob=prob, **steps.gaussian_noise),
        ]
    )


def make(module, section, *arguments, **options):
    """The class that a section of the config names, made with the settings under that name."""
    ((name, settings),) = section.items()
    return getattr(module, name)(*arguments, **settings, **options)


def train(registry, config, train_cases, valid_cases):
    net, epochs, size = build(config), config.training.max_epochs, config.data.batch_size
    loader = DataLoader(Dataset(train_cases, augmentation(config)), batch_size=size, shuffle=True)
    optimizer = make(torch.optim, config.optimizer, net.parameters())
    scheduler = make(
        torch.optim.lr_scheduler, config.lr_scheduler, optimizer, total_steps=epochs * len(loader)
    )
    dice = handlers.MeanDice(False, output_transform=handlers.from_engine(["pred", "label"]))
    evaluator = SupervisedEvaluator(
        "cpu",
        DataLoader(Dataset(valid_cases), batch_size=size),
        net,
        postprocessing=transforms.AsDiscreted(
            ["pred", "label"], argmax=[True, False], to_onehot=config.model.out_channels
        ),
        key_val_metric={"val_dice": dice},
    )
    saver = RegistryHandler(
        registry,
        None,  # The config's run_id names the run.
        {"model": net, "optimizer": optimizer, "scheduler": scheduler},
        evaluator=evaluator,
        config=config,
        keep=tk.Keep(last=2),  # And the best by the key metric.
        resume=True,
        signature=tk.Signature(labels=["background", "gland", "lesion"]),
    )
    trainer = SupervisedTrainer(
        "cpu",
        epochs,
        loader,
        net,
        optimizer,
        make(monai.losses, config.loss),
        train_handlers=[
            handlers.LrScheduleHandler(scheduler, print_lr=False, epoch_level=False),
            handlers.ValidationHandler(1, evaluator),
            saver,
        ],
    )

    @trainer.on(Events.EPOCH_COMPLETED)
    def report():
        print(f"Epoch {trainer.state.epoch}: val_dice {evaluator.state.metrics['val_dice']:.4f}")

    trainer.run()
    return saver.name


if __name__ == "__main__":
    config = tk.load_config(HERE.with_suffix(".yaml"), overrides=sys.argv[1:])
    monai.utils.set_determinism(config.seed)
    train_cases = [scan(config.data.size) for _ in range(config.data.train_cases)]
    valid_cases = [scan(config.data.size) for _ in range(config.data.valid_cases)]
    registry = tk.Registry()
    name = train(registry, config, train_cases, valid_cases)
    best = registry.get(f"{name}@best")
    print(f"The best is {best}, with a val_dice of {best.metrics['val_dice']:.4f}.", flush=True)

    data = Path(registry.run(name).config["out_dir"], "valid.h5").resolve()
    data.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(data, "w") as file:
        for field in ("image", "label"):
            file[field] = torch.stack([case[field] for case in valid_cases]).numpy()
    command = ["--url", registry.url, "eval", f"{name}@best", "--model", "monai_unet:build"]
    command += ["--data", data]
    subprocess.check_call([sys.executable, "-m", "tensorkeep", *command], cwd=HERE.parent)
