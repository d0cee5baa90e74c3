"""From the arguments of `start_run` to a run that this process owns."""

import glob
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from tensorkeep import annotations, configs
from tensorkeep.backend.interface import Backend, RunHandle, StartRequest
from tensorkeep.distributed.ranks import Ranks
from tensorkeep.distributed.shared_run import start_together
from tensorkeep.errors import InvalidInputError
from tensorkeep.refs import parse_run
from tensorkeep.retention.policy import Keep, check_keep
from tensorkeep.signals import postponed
from tensorkeep.store.layout import new_id
from tensorkeep.tasks import detached
from tensorkeep.training import environment
from tensorkeep.training.owned_run import OwnedRun
from tensorkeep.training.stop_request import StopOn, StopRequest
from tensorkeep.weights.signature import Signature


@postponed()
def start(
    backend: Backend,
    name: str | None,
    project: str,
    config: Any,
    keep: Keep | None,
    resume: bool,
    signature: Signature | None,
    stop_on: StopOn | StopRequest = None,
    distributed: bool = False,
    mlflow_run: tuple[str, str] | None = None,
    tags: Mapping[str, Any] | None = None,
) -> OwnedRun:
    """`mlflow_run` is the URI and id of an MLflow run to use; by default the active one.

    A `StopRequest` that is listening already becomes the run's, which closes it.
    """

    @detached
    def begin(mlflow_run: tuple[str, str] | None) -> RunHandle:
        check_keep(keep)
        if signature is not None and not isinstance(signature, Signature):
            raise InvalidInputError(f"`signature` takes a Signature; got {signature!r:.80}.")
        given = configs.plain(config)
        naming = configs.naming(given) if name is None else None
        if name is None and naming is None and resume:
            raise InvalidInputError(
                "resume=True needs the run's name, or a config with a `run_id`."
            )
        target = parse_run(naming.run_id if naming else "run" if name is None else name, project)
        overwrite = naming.overwrite if naming else None
        folders = (path.name for path in Path().glob(f"{glob.escape(target.run or '')}_*"))
        request = StartRequest(
            token=new_id(),
            target=target,
            resume=resume or overwrite is True,
            numbered=frozenset(folders) if overwrite is False else None,
            config=None if config is None else given,
            keep=keep,
            signature=signature.to_dict() if signature else None,
            environment=environment.describe(),
            mlflow_run=mlflow_run,
            tags=annotations.changes(tags),
        )
        return backend.runs.start(request)

    stop = stop_on if isinstance(stop_on, StopRequest) else StopRequest(stop_on)
    try:
        first = partial(begin, mlflow_run or environment.active_mlflow_run())
        if not distributed:
            return OwnedRun(backend, first(), stop)
        handle, ranks = start_together(backend, first)
        listens = ranks.decide("start_run", lambda: bool(stop.signals), any)
        return OwnedRun(backend, handle, stop, ranks, Ranks.of_process_group() if listens else None)
    except BaseException:
        stop.close()
        raise
