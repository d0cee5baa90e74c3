"""The demo's runs, and what is done with the best of their checkpoints."""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

from tensorkeep.api.registry import Registry
from tensorkeep.configs import load_config
from tensorkeep.demo import data
from tensorkeep.demo.train import InterruptionError, Net, predict, train
from tensorkeep.evaluate.evaluator import score_checkpoint
from tensorkeep.records import Checkpoint
from tensorkeep.retention.policy import Keep
from tensorkeep.tasks import Progress

PROJECT = "digits"
INTERRUPTED_AT = 210
_CONFIG = Path(__file__).with_name("digits.yaml")


@dataclass
class Scenario:
    """Trains the demo's runs, and remembers their names and what `torch.save` would have taken."""

    registry: Registry
    progress_bar: Callable[[str], AbstractContextManager[Progress]]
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
        """Train a run. Returns its reference, and the statistics of its last whole epoch."""
        config, line = load_config(_CONFIG, overrides), ""
        run = self.registry.start_run(
            name,
            project=PROJECT,
            config=config,
            keep=Keep(**config.keep),
            resume=resume,
            signature=data.SIGNATURE,
        )
        with self.progress_bar(f"Training {run.name}") as advance, suppress(InterruptionError), run:

            def on_epoch(epoch: int, file_size: int) -> None:
                nonlocal line
                self.file_sizes.append(file_size)
                loss, accuracy = run.stats["loss"].mean, run.stats["accuracy"].mean
                line = f"loss {loss:.4f}, accuracy {accuracy:.1%}"
                advance(epoch, config.training.epochs)

            train(run, self.digits, on_epoch, start_from=start_from, interrupt_at=interrupt_at)
        if not resume:
            self.runs.append(f"{PROJECT}/{run.name}")
        return f"{PROJECT}/{run.name}", line

    def best(self) -> Checkpoint:
        bests = (self.registry.get(f"{run}@best") for run in self.runs)
        return min(bests, key=lambda checkpoint: checkpoint.metrics["val_loss"])

    def evaluate(self, checkpoint: Checkpoint) -> float:
        """Score a checkpoint in a bare model on held-out digits, and attach samples to its run."""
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
        """The bytes that the runs take, and their trash. What two runs share counts for both."""
        usage = [
            each for each in self.registry.usage() if f"{each.project}/{each.run}" in self.runs
        ]
        return sum(each.stored for each in usage), sum(each.trash for each in usage)
