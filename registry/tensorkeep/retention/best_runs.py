"""`best_runs`: which of a project's finished runs lose their checkpoints."""

from collections.abc import Collection, Mapping

from tensorkeep.records import Standing
from tensorkeep.refs import Ranking


def outranked(
    standings: Mapping[Ranking, Mapping[int, Standing]], holding: Collection[int], count: int
) -> dict[int, str]:
    """By id, why each run is outside the best `count` by every ranking. The older wins a tie.

    Only the runs that are `holding` checkpoints take up places. Otherwise a few good runs that
    saved nothing would leave the project with no weights at all.
    """
    places: dict[int, list[str]] = {run: [] for run in holding}
    for ranking, found in standings.items():
        sign = 1 if ranking.direction == "min" else -1
        bests = ((standing.best(ranking.direction), run) for run, standing in found.items())
        order = [run for _, run in sorted((sign * x, run) for x, run in bests if x is not None)]
        contenders = [(place, run) for place, run in enumerate(order, start=1) if run in places]
        for place, run in contenders[count:]:
            places[run].append(f"{place} of {len(order)} by {ranking.metric}")
    return {
        run: f"run ranks {' and '.join(lost)}"
        for run, lost in places.items()
        if len(lost) == len(standings)
    }
