"""The demo's runs, and what is done with the best of their checkpoints."""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

from tensorkeep.api.registry import Registry
from tensorkeep.configs import load_config
from tensorkeep.demo import data
from tensorkeep.demo.training import Epoch, InterruptionError, Net, predict, train
from tensorkeep.evaluate.job import score_checkpoint
from tensorkeep.records import Checkpoint
from tensorkeep.retention.policy import Keep

PROJECT = "digits"
INTERRUPTED_AT = 210
_CONFIG = Path(__file__).with_name("digits.yaml")

Progress = Callable[[str], AbstractContextManager[Callable[[int, int], None]]]


@dataclass
class Story:
    registry: Registry
    progress: Progress
    digits: data.Digits = field(default_factory=data.digits)
    runs: list[str] = field(default_factory=list)
    file_sizes: list[int] = field(default_factory=list)

    def train(
        self,
        name: str,
        *overrides: str,
        resume: bool = False,
        start_from: str | None = None,
        interrupt_at: int | None = None,
    ) -> tuple[str, str]:
        """Returns the run's final name, and the running stats of its last whole epoch."""
        config, line = load_config(_CONFIG, overrides), ""
        run = self.registry.start_run(
            name,
            project=PROJECT,
            config=config,
            keep=Keep(**config.keep),
            resume=resume,
            signature=data.SIGNATURE,
        )
        with self.progress(f"Training {run.name}") as advance, suppress(InterruptionError), run:

            def on_epoch(epoch: Epoch) -> None:
                nonlocal line
                self.file_sizes.append(epoch.file_size)
                line = (
                    f"loss {run.stats['loss'].mean:.4f}, accuracy {run.stats['accuracy'].mean:.1%}"
                )
                advance(epoch.number, config.training.epochs)

            train(run, self.digits, on_epoch, start_from=start_from, interrupt_at=interrupt_at)
        if not resume:
            self.runs.append(f"{PROJECT}/{run.name}")
        return f"{PROJECT}/{run.name}", line

    def best(self) -> Checkpoint:
        bests = (self.registry.get(f"{run}@best") for run in self.runs)
        return min(bests, key=lambda checkpoint: checkpoint.metrics["val_loss"])

    def evaluate(self, checkpoint: Checkpoint) -> float:
        """Score it in a bare model on digits that no run has seen, and attach samples."""
        model = Net(self.registry.config(checkpoint))
        self.registry.load_into(model, checkpoint)
        test = self.digits.test
        with TemporaryDirectory() as folder:
            held_out = data.write_digits(Path(folder, "digits.h5"), test, predict(model, test))
            result = score_checkpoint(self.registry, checkpoint, model, held_out)
            with self.registry.start_run(checkpoint.run, project=PROJECT, resume=True) as run:
                run.attach_samples(held_out, step=checkpoint.step)
                run.attach_samples(data.write_photographs(Path(folder, "photographs.h5")))
        return result.metrics["eval/accuracy"]

    def stored(self) -> tuple[int, int]:
        """The bytes of these runs and of their trash; what two runs share counts for both."""
        usage = [
            each for each in self.registry.usage() if f"{each.project}/{each.run}" in self.runs
        ]
        return sum(each.stored for each in usage), sum(each.trash for each in usage)
