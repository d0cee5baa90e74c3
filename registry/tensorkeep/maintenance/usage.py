"""Space by run, by project and in all."""

from collections import Counter, defaultdict

from tensorkeep.catalog import runs, space
from tensorkeep.catalog.database import Tx
from tensorkeep.records import Usage

_Scope = tuple[str | None, str | None]


def usage(tx: Tx) -> list[Usage]:
    """The whole registry first, then each project followed by its runs."""
    scopes: dict[int, tuple[_Scope, ...]] = {
        run.id: ((None, None), (run.project, None), (run.project, run.name))
        for run in sorted(runs.find(tx, None, with_trash=True), key=lambda run: run.project)
    }
    holders: dict[str, tuple[set[int], set[int]]] = defaultdict(lambda: (set(), set()))
    sizes = {}
    for run_id, live, blob, size in space.by_run(tx):
        holders[blob][0 if live else 1].add(run_id)
        sizes[blob] = size
    # Most blobs have the same few holders, so each set of them is worked out once.
    shared: Counter[tuple[frozenset[int], frozenset[int]]] = Counter()
    for blob, (live_in, trashed_in) in holders.items():
        shared[frozenset(live_in), frozenset(trashed_in)] += sizes[blob]

    number, logical, stored, unique, trash = (Counter[_Scope]() for _ in range(5))
    for run_id, (count, size) in space.totals(tx).items():
        number.update(dict.fromkeys(scopes[run_id], count))
        logical.update(dict.fromkeys(scopes[run_id], size))
    for (live_runs, trashed_runs), size in shared.items():
        for level in range(3):
            owners = {scopes[run_id][level] for run_id in live_runs or trashed_runs}
            (stored if live_runs else trash).update(dict.fromkeys(owners, size))
            if live_runs and len(owners) == 1:
                unique.update(dict.fromkeys(owners, size))
    order = dict.fromkeys([(None, None), *(scope for each in scopes.values() for scope in each)])
    return [Usage(*s, number[s], logical[s], stored[s], unique[s], trash[s]) for s in order]
