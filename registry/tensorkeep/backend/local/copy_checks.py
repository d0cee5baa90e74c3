"""What a copy brings comes from another registry, or from a client, and may be anything."""

import re
from collections.abc import Iterable
from typing import get_args

from tensorkeep import annotations, configs
from tensorkeep.errors import InvalidInputError
from tensorkeep.metrics.chunks import POINT
from tensorkeep.portable import PortableCheckpoint, PortableChunk, PortableRun
from tensorkeep.records import RunStatus
from tensorkeep.refs import check_metric_name
from tensorkeep.retention.policy import from_rules


def _need(what: str, *conditions: object) -> None:
    if not all(conditions):
        raise InvalidInputError(
            f"The copy was refused, since {what} is malformed. Check the source with `tensorkeep "
            "verify`, and that both sides have the same release."
        )


def _are(kind: type, *values: object) -> bool:
    return all(isinstance(value, kind) for value in values)


def _times(*values: float) -> bool:
    return all(-1e10 <= value < 1e11 for value in values)


def _steps(*values: int | None) -> bool:
    return all(x is None or (type(x) is int and -(2**63) <= x < 2**63) for x in values)


def _texts(*values: object) -> bool:
    """Whether each catalog can store them."""
    return all(isinstance(x, str) and not re.search("[\0\ud800-\udfff]", x) for x in values)


def _keys(keys: list[str]) -> bool:
    return _texts(*keys) and len(set(keys)) == len(keys) and all(0 < len(k) <= 500 for k in keys)


def check_run(run: PortableRun) -> None:
    _need(
        "the run",
        run.status in get_args(RunStatus),
        _times(run.created, run.updated, run.policy_set or 0),
        _are(dict, run.config, *(x for x in (run.signature, run.policy) if x is not None)),
    )
    _need("the list of attempts", run.attempts, _keys([each.key for each in run.attempts]))
    _need("the list of segments", _keys([each.key for each in run.segments]))
    for attempt in run.attempts:
        described = _are(dict, attempt.config, attempt.environment)
        _need("an attempt", described, _times(attempt.started), _steps(attempt.restored_step))
    for segment in run.segments:
        steps = _steps(segment.restored_step, segment.rewound_to)
        _need("a segment", steps, _times(segment.restored_from or 0))
    for config in (run.config, *(each.config for each in run.attempts)):
        configs.plain(config)
    if run.policy is not None:
        _need("the run's policy", not from_rules(run.policy).best_runs)
    for name, (text, time) in run.annotations.items():
        _need("a tag", _times(time), _are(str, name, text or ""))
        annotations.changes(None, text) if name == annotations.NOTE else annotations.changes(
            {name: text}
        )


def check_chunks(chunks: Iterable[PortableChunk]) -> None:
    for chunk in chunks:
        name, what = chunk.name, f"a chunk of {check_metric_name(chunk.name.metric)!r}"
        numbered = type(name.number) is int and 0 <= name.number < 2**31
        _need(
            what, numbered, _texts(name.segment), chunk.points, not len(chunk.points) % POINT.size
        )
        _need(what, _times(*(time for *_, time in POINT.iter_unpack(chunk.points))))


def check_checkpoint(copy: PortableCheckpoint) -> None:
    # The id becomes a part of files' names.
    _need("a checkpoint's id", _texts(copy.id) and re.fullmatch("[0-9a-f]{20}", copy.id))
    _need("a checkpoint's rank", type(copy.rank) is int and 0 <= copy.rank < 2**62)
    _need("the list of results", _keys([each.name for each in copy.results]))
    for result in copy.results:
        told = _texts("" if result.error is None else result.error)
        _need("a result", told, _times(result.time), _are(dict, result.details))
    for metrics in (copy.metrics, *(each.metrics for each in copy.results)):
        for name in metrics:
            check_metric_name(name)
