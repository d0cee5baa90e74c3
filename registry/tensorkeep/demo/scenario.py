"""The demo's runs, and what is done with the best of their checkpoints."""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

from tensorkeep.api.registry import Registry
from tensorkeep.configs import load_config
from tensorkeep.demo import data
from tensorkeep.demo.train import InterruptionError, Net, predict, train, validation_metrics
from tensorkeep.errors import NotFoundError
from tensorkeep.evaluate.evaluator import score_checkpoint
from tensorkeep.records import Checkpoint, Plan, RunInfo
from tensorkeep.retention.policy import Keep
from tensorkeep.tasks import Progress

RANKING = "val_loss:min"
_CONFIG = Path(__file__).with_name("digits.yaml")


def unused_project(registry: Registry) -> str:
    """`digits`, else `digits_1` and so on: `best_runs` acts on all that a project holds."""
    taken: set[str] = set()
    with suppress(NotFoundError):
        taken |= {run.project for run in registry.runs()}
        taken |= {run.project for run in registry.trashed_runs()}
        taken |= {target.partition("/")[0] for target in registry.policies()}
    names = (f"digits_{number}" if number else "digits" for number in count())
    return next(name for name in names if name not in taken)


@dataclass
class Scenario:
    """Trains the demo's runs, and remembers what `torch.save` would have taken."""

    registry: Registry
    project: str
    progress_bar: Callable[[str], AbstractContextManager[Progress]]
    digits: data.Digits = field(default_factory=data.digits)
    file_sizes: list[int] = field(default_factory=list)

    def train(
        self,
        name: str,
        *overrides: str,
        start_from: str | None = None,
        interrupt_at: int | None = None,
    ) -> str:
        """Train or resume a run. Returns the statistics of its last whole epoch."""
        config, line = load_config(_CONFIG, overrides), ""
        run = self.registry.start_run(
            name,
            project=self.project,
            config=config,
            keep=Keep(**config.keep),
            resume=True,
            signature=data.SIGNATURE,
            tags={"stage": "fine-tune" if start_from else "sweep"},
        )
        with self.progress_bar(f"Training {name}") as advance, suppress(InterruptionError), run:

            def on_epoch(epoch: int, file_size: int) -> None:
                nonlocal line
                self.file_sizes.append(file_size)
                loss, accuracy = run.stats["loss"].mean, run.stats["accuracy"].mean
                line = f"loss {loss:.4f}, accuracy {accuracy:.1%}"
                advance(epoch, config.training.epochs)

            train(run, self.digits, on_epoch, start_from=start_from, interrupt_at=interrupt_at)
        return line

    def keep_best_runs(self, number: int) -> Plan:
        # Not stored as the project's policy, which would also govern runs that a user adds later.
        keep = Keep(**load_config(_CONFIG).keep, best_runs=number)
        return self.registry.prune(f"{self.project}/", keep=keep)

    def best(self) -> Checkpoint:
        return self.registry.get(f"{self.project}/@best:{RANKING}")

    def average(self, run: RunInfo, last: int) -> Checkpoint:
        """Average a run's last checkpoints, and validate the result so that it ranks with them."""
        parents = self.registry.checkpoints(run)[-last:]
        mean = self.registry.average(parents, run=f"{self.project}/average")
        scores = predict(self._bare_model(mean), self.digits.validation)
        self.registry.record(mean, validation_metrics(scores, self.digits.validation))
        return self.registry.get(mean)

    def evaluate(self, checkpoint: Checkpoint, *, attach: bool) -> float:
        """Score a checkpoint on the held-out digits. With `attach`, its run gets samples."""
        model, test = self._bare_model(checkpoint), self.digits.test
        with TemporaryDirectory() as folder:
            held_out = data.write_digits(Path(folder, "digits.h5"), test, predict(model, test))
            result = score_checkpoint(self.registry, checkpoint, model, held_out)
            if attach:
                with self.registry.start_run(
                    f"{self.project}/{checkpoint.run}", resume=True
                ) as run:
                    run.attach_samples(held_out, step=checkpoint.step)
                    run.attach_samples(data.write_photographs(Path(folder, "photographs.h5")))
        return result.metrics["eval/accuracy"]

    def stored(self) -> tuple[int, int]:
        """The bytes that the project takes, and its trash."""
        whole = next(u for u in self.registry.usage() if (u.project, u.run) == (self.project, None))
        return whole.stored, whole.trash

    def _bare_model(self, checkpoint: Checkpoint) -> Net:
        model = Net(self.registry.config(checkpoint))
        self.registry.load_into(model, checkpoint)
        return model
