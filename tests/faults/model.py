"""What a registry should hold, in a user's terms: it knows nothing of blobs, marks or rows."""

from dataclasses import dataclass, field


@dataclass(eq=False)
class Saved:
    """A checkpoint; or, with a `file`, an attachment."""

    ref: str
    """The one that it was given at first, whatever its run is called now."""
    step: int
    loss: int | None = None
    optimizer: str | None = None
    """ "kept", "trashed" or "gone", if it had one."""
    weights: dict | None = None
    parents: tuple = ()
    file: str | None = None
    content: bytes = b""
    pinned: bool = False
    leased: bool = False
    trashed: bool = False
    with_run: bool = False

    @property
    def id(self):
        return self.ref.partition("@id:")[2]

    @property
    def protected(self):
        return self.pinned or self.leased

    @property
    def slimmed(self):
        return self.optimizer in ("trashed", "gone")

    @property
    def in_trash(self):
        return self.trashed or self.optimizer == "trashed"


@dataclass(eq=False)
class Run:
    name: str
    score: int
    """It is saved with each checkpoint, and no two runs have the same."""
    status: str = "finished"
    scored: bool = False
    recovered: bool = False
    """Whether a rebuild has found checkpoints of it, and nothing has resumed it since."""
    tidied: bool = False
    """Whether anyone has changed its name, tags or note, or removed it."""
    tags: dict = field(default_factory=dict)
    note: str | None = None
    removed: bool = False
    next_step: int = 0
    saved: list = field(default_factory=list)

    @property
    def checkpoints(self):
        return [each for each in self.saved if not (each.trashed or each.file)]

    @property
    def attachments(self):
        return [each for each in self.saved if each.file and not each.trashed]

    def annotate(self, tags, note):
        before = self.tags, self.note
        self.tags = {name: text for name, text in (self.tags | tags).items() if text}
        self.note = self.note if note is None else note or None
        self.tidied |= before != (self.tags, self.note)

    def remove(self):
        self.removed = self.tidied = True
        for each in self.checkpoints + self.attachments:
            each.trashed = each.with_run = True

    def undelete(self):
        self.removed = False
        for each in self.saved:
            each.trashed, each.with_run = each.trashed and not each.with_run, False

    def prune(self, last, best, whole):
        """Returns those that go."""
        live = self.checkpoints
        ranked = sorted((each for each in live if each.loss is not None), key=lambda c: c.loss)
        if best and not ranked:
            return []
        ruled = [each for each in live if each in live[-last:] + (ranked[:1] if best else [])]
        for each in [each for each in ruled if each.optimizer == "kept"][:-whole]:
            each.optimizer = "kept" if each.protected else "trashed"
        return discard(each for each in live if each not in ruled)

    def prune_samples(self, count):
        steps, attached = {each.step for each in self.checkpoints}, self.attachments
        return discard(
            each
            for each in attached
            if each.step not in steps
            and each not in [other for other in attached if other.file == each.file][-count:]
        )


def discard(candidates):
    going = [each for each in candidates if not each.protected]
    for each in going:
        each.trashed = True
    return going


class Model:
    def __init__(self):
        self.runs, self._started, self._backup = [], 0, {}

    @property
    def saved(self):
        return [each for run in self.runs for each in run.saved]

    def named(self, name):
        return next((run for run in self.runs if run.name == name), None)

    def run_of(self, saved):
        return next(run for run in self.runs if saved in run.saved)

    def start(self, name):
        if not self.named(name):
            self._started += 1
            self.runs.append(Run(name, score=self._started * 37 % 101))
        return self.named(name)

    def keep_best_runs(self, project, count, spared=None):
        """Returns the checkpoints that go."""
        ranked = [
            run
            for run in sorted(self.runs, key=lambda run: run.score)
            if run.name.startswith(project) and run.status == "finished"
            if run.scored and run.checkpoints and not run.recovered
        ]
        return discard(c for run in ranked[count:] if run is not spared for c in run.checkpoints)

    def empty_trash(self):
        for run in self.runs:
            run.saved = [each for each in run.saved if each.leased or not each.trashed]
        self.runs = [run for run in self.runs if run.saved or not run.removed]
        for each in self.saved:
            if each.optimizer == "trashed" and (each.pinned or not each.leased):
                each.optimizer = "kept" if each.pinned else "gone"

    def back_up(self):
        self._backup = {r: (r.status, r.scored, r.recovered, {*r.saved}) for r in self.runs}

    def rebuild(self, catalog):
        """Only the catalog has statuses, logged metrics, and runs that left the store nothing."""
        if catalog == "current":
            return
        known = self._backup if catalog == "old" else {}
        self.runs = [run for run in self.runs if run.saved or run.tidied or run in known]
        for run in self.runs:
            run.status, scored, recovered, saved = known.get(run, ("finished", False, False, ()))
            run.recovered = recovered or any(c not in saved and not c.file for c in run.saved)
            run.scored = scored or any(each.loss is not None for each in run.saved)
