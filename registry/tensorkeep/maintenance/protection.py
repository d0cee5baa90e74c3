"""Why a checkpoint may not be touched: pins, leases, watchers and MLflow's Model Registry."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable

from tensorkeep.catalog import checkpoints, evaluations, holds
from tensorkeep.catalog.checkpoints import Row
from tensorkeep.catalog.database import Tx
from tensorkeep.records import moment

Ask = Callable[[Collection[str]], dict[str, str] | None]
"""Asks MLflow which of these checkpoints are registered, and as what. None if it did not answer.

The answer for a single checkpoint may be NO_ANSWER, or a `no_answer` with its cause.
"""

NO_ANSWER = "MLflow did not answer whether it is registered"


def no_answer(cause: str) -> str:
    """The answer for a checkpoint that MLflow cannot tell about, with the cause."""
    return f"{NO_ANSWER} ({cause})"


def no_answer_cause(answer: str) -> str | None:
    """The cause inside a `no_answer`; empty or None for any other answer."""
    return answer[len(NO_ANSWER) + 2 : -1] if answer.startswith(NO_ANSWER) else None


class Protection:
    """Collects the reasons to keep checkpoints.

    MLflow cannot be asked inside the gate, so `consult` asks before. Inside it, an answer counts
    only if the checkpoint's `mirrored` count is still the same.
    """

    def __init__(self, ask: Ask | None, at_source: Collection[str] = ()) -> None:
        """Without `ask`, it goes by the last answers that the catalog has stored, and dates them.

        `at_source` has the ids of the checkpoints that the source of a copy still holds.
        """
        self._ask, self._at_source = ask, at_source
        self._answers: dict[str, tuple[int, str | None]] = {}
        self._held: dict[str, list[str]] = {}

    def look(self, tx: Tx) -> None:
        """Note the leases and watchers as this transaction sees them."""
        self._held = defaultdict(list, {each: ["kept by its source"] for each in self._at_source})
        for lease in holds.live(tx, "lease"):
            self._held[lease.subject].append(f"leased by {lease.note}")
        for checkpoint_id in evaluations.awaited(tx):
            self._held[checkpoint_id].append("waiting for eval --watch")

    def consult(self, rows: Iterable[Row]) -> bool:
        """Ask MLflow about those that it may know of. True if any of them has to stay."""
        new = {r.checkpoint.id: r for r in rows if r.mirrored and not self._answered(r)}
        if not new or self._ask is None:
            return False
        found = self._ask(new.keys())
        for checkpoint_id, row in new.items():
            answer = NO_ANSWER if found is None else found.get(checkpoint_id)
            self._answers[checkpoint_id] = row.mirrored, answer
        return found is None or bool(found)

    def _answered(self, row: Row) -> bool:
        answer = self._answers.get(row.checkpoint.id)
        return answer is not None and answer[0] == row.mirrored

    def registered(self, row: Row) -> str | None:
        """What MLflow said, if that is a reason to keep it. A `no_answer` is cut to NO_ANSWER."""
        said = self._said(row)
        return NO_ANSWER if said and said.startswith(NO_ANSWER) else said

    def _said(self, row: Row) -> str | None:
        if self._answered(row):
            return self._answers[row.checkpoint.id][1]
        if self._ask or not row.registered:
            return None
        when = row.confirmed and f"{moment(row.confirmed):%Y-%m-%d %H:%M} UTC"
        return f"{row.registered} (as of {when or 'an earlier release'})"

    def reasons(self, row: Row) -> list[str]:
        found = ["pinned"] if row.checkpoint.pinned else []
        found += dict.fromkeys(self._held.get(row.checkpoint.id, ()))
        return [*found, answer] if (answer := self._said(row)) else found

    def allows(self, row: Row) -> bool:
        """Whether it is certain that nothing protects it. Call `look` first, inside the gate."""
        return not self.reasons(row) and (not row.mirrored or self._answered(row))

    def remember(self, tx: Tx, rows: Iterable[Row]) -> None:
        """Store the answers in the catalog, for listings, which do not wait for MLflow."""
        for row in self.news(rows):
            said = self.registered(row)
            checkpoints.update(tx, [row.checkpoint.id], registered=said, confirmed=tx.now)

    def news(self, rows: Iterable[Row]) -> list[Row]:
        """The rows for which MLflow's sure answer differs from the one in the catalog."""
        answered = (row for row in rows if self._answered(row))
        return [row for row in answered if self.registered(row) not in (NO_ANSWER, row.registered)]
