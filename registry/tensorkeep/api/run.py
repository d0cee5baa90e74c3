"""`Run`: what training code holds."""

import logging
import os
from collections.abc import Mapping
from concurrent.futures import Future
from pathlib import Path
from types import TracebackType
from typing import Any, Literal, Self

from munch import Munch

from tensorkeep import configs
from tensorkeep.errors import InvalidInputError, TensorkeepError
from tensorkeep.metrics.stats import Stats
from tensorkeep.metrics.values import gather
from tensorkeep.records import Checkpoint
from tensorkeep.refs import check_step, ref_text
from tensorkeep.samples.logged_fields import as_arrays
from tensorkeep.signals import postponed
from tensorkeep.tasks import aside, detached
from tensorkeep.training.owned_run import OwnedRun
from tensorkeep.transfer import attachments

log = logging.getLogger("tensorkeep")


class Run:
    """A run that this process owns. `Registry.start_run` makes one.

    Use it in a `with` block, which closes it: as `failed` if the block raises, and as `interrupted`
    after Ctrl-C or a request to stop. One that is still open when Python exits is closed then. With
    `distributed=True`, every rank makes the same calls to `save`, `restore` and `should_stop`, in
    the same order.

    Attributes:
        config: Its config, as a Munch. Changing this changes nothing that is stored.
        stats: Running `Stats` of all that this process gave to `log`.

    Example:
        with registry.start_run("detector", resume=True) as run:
            state = {"model": model, "optimizer": optimizer, "step": 0}
            run.restore(state)
            for step in range(state["step"] + 1, 1001):
                run.log({"loss": train_step()}, step=step)
                if step % 100 == 0:
                    run.save(state | {"step": step}, step=step)
    """

    def __init__(self, owned: OwnedRun) -> None:
        """For `Registry.start_run` alone."""
        self.config: Munch = configs.as_munch(owned.handle.config)
        self.stats = Stats()
        self._owned = owned

    @property
    def name(self) -> str:
        """The name that it got, which has a number added if the one asked for was taken."""
        return self._owned.target.run or ""

    @property
    def project(self) -> str:
        """The project that it belongs to."""
        return self._owned.target.project

    def __repr__(self) -> str:
        return f"Run({str(self._owned.target)!r})"

    def log(self, metrics: Mapping[str, Any], *, step: int) -> None:
        """Log metrics, and add them to `stats`. They are written in the background.

        This waits for neither the registry nor a GPU.

        Args:
            metrics: By name: numbers or one-element tensors; vectors of up to 1,000 values, as
                tensors, arrays or lists; or nested dicts of those.
            step: The whole number that they are charted at.

        Raises:
            InvalidInputError: A name, a value or the step cannot be used. Nothing was logged.
            ConflictError: The run is closed, or this is a forked process.

        Example:
            run.log({"val": {"dice": [0.9, 0.7]}}, step=100)  # val/dice/0 and val/dice/1
        """
        owned = self._owned
        owned.check_open()
        values, step = gather(metrics), check_step(step)
        if owned.leads:
            owned.recorder.add(values, step)
        self.stats._add(values)  # noqa: SLF001 (`update` would copy each tensor from its GPU again)

    @postponed()
    def save(
        self,
        state: Any,
        *,
        step: int,
        metrics: Mapping[str, Any] | None = None,
        background: bool = True,
    ) -> Future[Checkpoint]:
        """Save a checkpoint. This returns once the state is copied, and training can go on.

        It first waits for the previous save. After the checkpoint is durable, the run's policy is
        applied. A save from a signal handler returns only once it is durable.

        Args:
            state: A module, an optimizer or anything else with `state_dict`; tensors, arrays and
                plain values; or dicts and lists of those.
            step: The whole number that names it, as in `"detector@1200"`.
            metrics: What `@best` and policies rank it by, as for `log`. They are logged too.
            background: If False, no copy is made, and this returns once it is durable.

        Returns:
            A future that gives the `Checkpoint` once it is durable. If the save fails, the future
            raises the error, and so does the next `save` or `close`.

        Raises:
            InvalidInputError: The state holds something that cannot be stored.
            ConflictError: The run is closed, or another process has resumed it.
            UnavailableError: The disk, the database or another rank failed.
        """
        return self._owned.save(state, step, metrics, background)

    @postponed()
    def restore(self, state: Any, ref: str | Checkpoint | None = None) -> Checkpoint | None:
        """Load a checkpoint into the live objects of `state`, and replace its plain values.

        What is logged afterwards replaces what this run had logged past that checkpoint.

        Args:
            state: Shaped like what was saved. Entries that it leaves out are not read.
            ref: A reference, to any run, or a `Checkpoint`. By default this run's latest.

        Returns:
            The checkpoint that was loaded; None if no `ref` was given and the run has none.

        Raises:
            MismatchError: The checkpoint does not fit the state, which is unchanged.
            CorruptError: It is damaged. The message names the newest that is usable.
            NotFoundError: No checkpoint matches `ref`.
            ConflictError: The run is closed.
        """
        self._owned.check_open()
        return self._owned.restore(state, None if ref is None else ref_text(ref))

    @detached
    def attach_samples(self, path: str | os.PathLike[str], *, step: int | None = None) -> None:
        """Store a copy of an HDF5 file with the run. It is durable when this returns.

        Args:
            path: The file, which must not be written to meanwhile.
            step: The step that it belongs to, if any.

        Raises:
            NotFoundError: There is no such file.
            InvalidInputError: It is not an HDF5 file that can be read.
            ConflictError: The file changed, or the run is closed.
        """
        owned, file = self._owned, Path(path)
        owned.check_open()
        draft, name = attachments.draft_of_samples(file), attachments.name_of(file)
        owned.attach(draft, name, None if step is None else check_step(step))

    @detached
    def attach(self, path: str | os.PathLike[str], *, step: int | None = None) -> None:
        """Store a copy of any file with the run, under its name. It is durable when this returns.

        An HDF5 file that `Inspector` opens counts as samples, as with `attach_samples`.

        Args:
            path: The file. It must not change meanwhile, though a log may be appended to.
            step: The step that it belongs to, if any.

        Raises:
            NotFoundError: There is no such file.
            InvalidInputError: It is a folder, a pipe or a device, or it cannot be read.
            ConflictError: The file changed, or the run is closed.
        """
        if not isinstance(path, str | os.PathLike):
            raise InvalidInputError(f"`attach` takes the path of a file; got {path!r:.80}.")
        # `Path.expanduser` would refuse a name such as "~$report.docx".
        owned, file = self._owned, Path(os.path.expanduser(path)).absolute()  # noqa: PTH111
        owned.check_open()
        step = None if step is None else check_step(step)
        draft, plain = attachments.draft_of_any(file)
        owned.attach(draft, attachments.name_of(file), step, plain=plain)

    @postponed()
    def log_samples(self, name: str, fields: Mapping[str, Any], *, step: int) -> None:
        """Store samples, such as images and their predictions, as an HDF5 attachment.

        It is durable when this returns. With `distributed=True`, only rank 0's are stored.

        Args:
            name: The attachment's name. Use the same one at each step.
            fields: By name, tensors or arrays whose first axis is the sample; or lists with a
                number, a string or an array for each sample.
            step: The step that they belong to.

        Raises:
            InvalidInputError: The name, a field or the step cannot be used, or the fields differ
                in length. Nothing was stored.
            ConflictError: The run is closed.

        Example:
            run.log_samples("val", {"image": images, "mask": logits.argmax(1)}, step=step)
        """
        owned = self._owned
        owned.check_open()
        name, step = attachments.check_samples_name(name), check_step(step)
        arrays = as_arrays(fields)
        if owned.leads:
            aside(lambda: owned.attach(attachments.draft_of_arrays(arrays), name, step))

    def should_stop(self) -> bool:
        """Whether one of the signals in `start_run`'s `stop_on` has come. Call it at every step.

        With `distributed=True` every rank calls it, and all get the same answer, whichever of them
        got the signal. It never waits for a save. It may still be called after `close`.

        Returns:
            True from the first signal on. Save then, and leave the loop.

        Raises:
            UnavailableError: Another rank has died, or has closed the run.

        Example:
            with registry.start_run("detector", resume=True, stop_on=[signal.SIGTERM]) as run:
                for step in range(1, 1001):
                    train_step()
                    if run.should_stop():
                        run.save(model, step=step)
                        break
        """
        return self._owned.should_stop()

    def close(self, status: Literal["finished", "failed", "interrupted"] | None = None) -> None:
        """Wait for the saves and the pruning, write the last metrics, and end the run.

        Closing it again does nothing.

        Args:
            status: How it ended. By default `interrupted` if it was asked to stop, else `finished`.
                A signal that came after `should_stop` last said False does not count.

        Raises:
            InvalidInputError: `status` is none of those three. The run stays open.
            TensorkeepError: The last save failed. The run's status is then `failed`.
        """
        if status not in (None, "finished", "failed", "interrupted"):
            raise InvalidInputError(
                f'`status` is "finished", "failed", "interrupted" or None; got {status!r:.80}.'
            )
        self._owned.close(status or self._owned.status_after(None))

    def __enter__(self) -> Self:
        return self

    @postponed()
    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        try:
            self._owned.close(self._owned.status_after(error))
        except TensorkeepError as also:
            if error is None or (isinstance(error, SystemExit) and not error.code):
                raise
            # The error that ended the block is the one to raise; this one goes with it.
            if str(also) != str(error):
                error.add_note(f"Closing run {self._owned.target} failed too: {also}")
                log.error("%s", also)


def owned_run_of(run: Run) -> OwnedRun:
    """For the integrations. It is not public."""
    return run._owned  # noqa: SLF001
