"""The calls of `Registry` that decide what stays: policies, pins and the trash."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tensorkeep import records
from tensorkeep.api.base import Calls, Ref, id_of, ref_of
from tensorkeep.errors import InvalidInputError, NotFoundError
from tensorkeep.records import Checkpoint, RunInfo
from tensorkeep.refs import (
    parse_run,
    parse_target,
)
from tensorkeep.retention.planner import fingerprint
from tensorkeep.retention.policy import Keep, check_keep, from_rules
from tensorkeep.training.open_runs import await_saves

if TYPE_CHECKING:
    from tensorkeep.api.run import Run


class RetentionCalls(Calls):
    def policies(self, target: str | RunInfo | Run | None = None) -> dict[str, Keep]:
        """Read the stored policies. A run follows its own, else its project's.

        Args:
            target: A run, or `"project/"`. By default the whole registry.

        Returns:
            Those that bear on the target, by `"project/run"` or `"project/"`.

        Raises:
            NotFoundError: There is no such run.
        """
        found = self._listed(target, self._backend.retention.policies)
        return {name: from_rules(rules) for name, rules in found.items()}

    def set_policy(self, target: str | RunInfo | Run, keep: Keep | None) -> None:
        """Store a policy. It removes nothing until the next save, `prune` or scheduled pass.

        Args:
            target: A run, or `"project/"` for each of its runs that has no policy of its own.
            keep: The policy, or None to clear it.

        Raises:
            NotFoundError: There is no such run.
            InvalidInputError: The policy has `best_runs`, and the target is no project.

        Example:
            registry.set_policy("vision/", tk.Keep(last=3, best="val_loss:min"))
        """
        check_keep(keep)
        self._backend.retention.set_policy(parse_target(self._name(target)), keep)

    def preview_policy(self, target: str | RunInfo | Run, keep: Keep | None) -> records.Plan:
        """See what `apply_policy` would do now, and change nothing.

        Args:
            target: A run, or `"project/"`. A project's runs that have a policy of their own are
                left out, and a warning of the plan names them.
            keep: The policy, or None to clear it. A run then follows its project's.

        Returns:
            What would be kept, removed and slimmed, with the reasons and the bytes freed.

        Raises:
            NotFoundError: There is no such run or project.
            InvalidInputError: The policy has `best_runs`, and the target is no project.
        """
        check_keep(keep)
        await_saves(parsed := parse_target(self._name(target)))
        return self._backend.retention.preview_policy(parsed, keep)

    def apply_policy(
        self,
        target: str | RunInfo | Run,
        keep: Keep | None,
        *,
        expected: records.Plan | None = None,
    ) -> records.Plan:
        """Store a policy and prune the target by it, in one transaction.

        Args:
            target: As for `preview_policy`.
            keep: The policy, or None to clear it.
            expected: What `preview_policy` returned, if only that may be done.

        Returns:
            What was kept, removed and slimmed. What went stays in the trash for 24 hours.

        Raises:
            PlanChangedError: It would not remove and slim exactly what was `expected`. Nothing was
                changed.
            NotFoundError: There is no such run or project.
            InvalidInputError: The policy has `best_runs`, and the target is no project.

        Example:
            plan = registry.preview_policy("vision/", keep)
            if input(f"Remove {len(plan.removed)}? ") == "yes":
                registry.apply_policy("vision/", keep, expected=plan)
        """
        check_keep(keep)
        if not isinstance(expected, records.Plan | None):
            raise InvalidInputError(
                f"`expected` is the Plan that `preview_policy` returned; got {expected!r:.80}."
            )
        await_saves(parsed := parse_target(self._name(target)))
        confirmed = None if expected is None else fingerprint(expected)
        return self._backend.retention.apply_policy(parsed, keep, confirmed)

    def explain(self, target: str | RunInfo | Run | None = None) -> records.Plan:
        """Say why each checkpoint is kept, and what the stored policies would remove.

        Unlike `prune(dry_run=True)`, this goes by what MLflow said last and never waits for it.

        Args:
            target: A run, or `"project/"`. By default the whole registry.

        Returns:
            The plan, with reasons for each checkpoint.

        Raises:
            NotFoundError: There is no such run.
        """
        return self._backend.retention.explain(self._target(target))

    def prune(
        self,
        target: str | RunInfo | Run | None = None,
        *,
        keep: Keep | None = None,
        dry_run: bool = False,
    ) -> records.Plan:
        """Move what the policies do not keep to the trash, where it stays for 24 hours.

        A checkpoint that is pinned, leased, registered in MLflow or awaited by a watcher stays.

        Args:
            target: A run, or `"project/"`. By default the whole registry.
            keep: A policy for this call only, in place of the stored ones.
            dry_run: Change nothing, and return what would be done.

        Returns:
            What was kept, removed and slimmed, with the reasons.

        Raises:
            NotFoundError: There is no such run.

        Example:
            for each in registry.prune("detector", keep=tk.Keep(last=2), dry_run=True).removed:
                print(each.checkpoint, each.reasons)
        """
        check_keep(keep)
        return self._backend.retention.prune(self._target(target), keep, dry_run)

    def pin(self, ref: Ref) -> Checkpoint:
        """Keep a checkpoint until it is unpinned, whatever the policy says.

        Args:
            ref: A reference such as `"detector@best"`, or a `Checkpoint`.

        Returns:
            The checkpoint, pinned.

        Raises:
            NotFoundError: No checkpoint outside the trash matches.
            ConflictError: It was named by its id, and is in the trash.
        """
        return self._backend.retention.set_pinned(ref_of(ref), True)

    def unpin(self, ref: Ref) -> Checkpoint:
        """Leave a checkpoint to the policy again, whose next pruning may remove it.

        Args:
            ref: A reference such as `"detector@1200"`, or a `Checkpoint`.

        Returns:
            The checkpoint, no longer pinned.

        Raises:
            NotFoundError: No checkpoint matches.
        """
        return self._backend.retention.set_pinned(ref_of(ref), False)

    def remove(self, ref: Ref) -> Checkpoint:
        """Move a checkpoint to the trash, from which `undelete` brings it back for 24 hours.

        Args:
            ref: A reference such as `"detector@1200"`, or a `Checkpoint`.

        Returns:
            The checkpoint, now `trashed`.

        Raises:
            NotFoundError: No checkpoint matches.
            ConflictError: It is pinned, leased, registered in MLflow or awaited by a watcher.
        """
        return self._backend.retention.remove(ref_of(ref))

    def remove_attachment(self, attachment: records.Attachment) -> None:
        """Move an attachment to the trash, from which `undelete` brings it back for 24 hours.

        Args:
            attachment: One that `attachments` listed.

        Raises:
            NotFoundError: This registry has no such attachment.
            ConflictError: It is pinned, or is being copied or fetched.
        """
        if not isinstance(attachment, records.Attachment):
            raise InvalidInputError(
                f"Give an Attachment, as `attachments` lists them; got {attachment!r:.80}."
            )
        self._backend.retention.remove(attachment.ref)

    def remove_run(self, run: str | RunInfo | Run, *, dry_run: bool = False) -> records.TrashedRun:
        """Move a whole run to the trash, from which `undelete_run` brings it back for 24 hours.

        After that its checkpoints, metrics and attachments are freed, and so is its name.

        Args:
            run: Its name, or a `RunInfo` or `Run`.
            dry_run: Change nothing, but return or raise what the removal would.

        Returns:
            What went to the trash, and until when it stays there.

        Raises:
            NotFoundError: There is no such run.
            ConflictError: It is running, or has a checkpoint that is pinned, leased, registered in
                MLflow or awaited by a watcher. Nothing of it was removed.

        Example:
            for run in registry.runs("sweep", where="status=failed"):
                registry.remove_run(run)
        """
        target = self._run(run)
        if (key := id_of(run)) and self._backend.runs.name_of(key) is None:
            self._backend.runs.find(target)  # If no run has the name, this says what became of it.
            raise NotFoundError(
                f"{target} is another run than the one given, and was not removed. If you mean "
                "the one that has that name now, give its name."
            )
        return self._backend.retention.remove_run(target, dry_run)

    def undelete_run(self, run: str | RunInfo | Run | records.TrashedRun) -> RunInfo:
        """Take a run back from the trash, with all that went there with it.

        Args:
            run: Its name, or a `TrashedRun`.

        Returns:
            The run, as it was before.

        Raises:
            NotFoundError: It is not in the trash.
        """
        return self._backend.retention.undelete_run(parse_run(self._name(run)))

    def trashed_runs(self, target: str | None = None) -> list[records.TrashedRun]:
        """List the runs that `undelete_run` can still bring back.

        Args:
            target: A run, or `"project/"`. By default the whole registry.

        Returns:
            The runs in the order of their removal. `trash` lists their checkpoints.

        Raises:
            NotFoundError: There is no such run.
        """
        return self._listed(target, self._backend.retention.trashed_runs)

    def undelete(self, ref: Ref | records.Attachment) -> Checkpoint:
        """Take a checkpoint, its optimizer state or an attachment back from the trash.

        Pin it or change the policy too, or the next pruning may remove it again.

        Args:
            ref: A reference by step or id, a `Checkpoint` or an `Attachment`. A run alone means the
                checkpoint that it lost last.

        Returns:
            The checkpoint, as it is now.

        Raises:
            NotFoundError: The trash holds nothing of it.
            ConflictError: Its whole run is in the trash.
        """
        text = ref.ref if isinstance(ref, records.Attachment) else ref_of(ref)
        return self._backend.retention.undelete(text)

    def trash(self, target: str | RunInfo | Run | None = None) -> list[records.Trashed]:
        """List what `undelete` can still bring back.

        Args:
            target: A run, or `"project/"`. By default the whole registry.

        Returns:
            Checkpoints, optimizer states and attachments, in the order of their removal.

        Raises:
            NotFoundError: There is no such run.
        """
        return self._listed(target, self._backend.retention.trash)

    def audit(
        self, target: str | RunInfo | Run | None = None, *, limit: int = 1000
    ) -> list[records.Event]:
        """Read who removed, pinned, tagged or renamed what, or changed a policy; when, and why.

        Args:
            target: A run, even one that is gone, or `"project/"`. By default the whole registry.
            limit: How many of the latest events to return.

        Returns:
            The events, oldest first.

        Raises:
            NotFoundError: There is no such run.
        """
        return self._listed(target, lambda each: self._backend.retention.audit(each, max(limit, 0)))
