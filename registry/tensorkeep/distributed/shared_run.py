"""One run for all the ranks of a process group. Rank 0 owns it; each rank writes its own share."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

from tensorkeep.backend.interface import Backend, RunHandle
from tensorkeep.distributed.join import Joined, Share
from tensorkeep.distributed.ranks import Ranks
from tensorkeep.errors import InvalidInputError
from tensorkeep.records import Checkpoint
from tensorkeep.store.draft import Draft, Written
from tensorkeep.store.manifest import Label, Manifest

Combine = Callable[[Sequence[Share]], Joined]


def start_together(backend: Backend, begin: Callable[[], RunHandle]) -> tuple[RunHandle, Ranks]:
    def check_same_registry() -> None:
        if not backend.runs.knows(run):
            raise InvalidInputError(
                f"{backend.label} is not the registry that rank 0 uses. Give every rank the same "
                "one: a folder on one host, or a postgresql:// URL on several."
            )

    ranks = Ranks.of_process_group()
    try:
        run = ranks.lead("start_run", begin)
        ranks.all("start_run", check_same_registry)
    except BaseException:
        ranks.close()
        raise
    return run, ranks


def save_together(
    backend: Backend,
    run: RunHandle,
    draft: Draft,
    label: Label,
    created: float,
    ranks: Ranks,
    joint: set[int],
    combine: Combine,
) -> Checkpoint:
    """Each rank writes under a job of its own. One transaction of rank 0 completes them all."""

    def write() -> tuple[Share, Written]:
        written = stack.enter_context(backend.bytes.write_share(label.project, draft.contents))
        return Share(draft.tree, draft.tensors, joint, written.blobs), written

    def commit(parts: list[tuple[Share, Written]]) -> Checkpoint:
        whole, written = combine([share for share, _ in parts]), [each for _, each in parts]
        manifest = Manifest(written[0].job, created, label, whole.tree, whole.tensors, whole.blobs)
        return backend.bytes.commit(run, manifest, written)

    with ExitStack() as stack:
        return ranks.decide("save", write, commit)
