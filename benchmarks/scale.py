"""How planning, listing and saving cope with a large catalog: `python -m benchmarks.scale`.

The catalog is filled in bulk, with rows only: none of these reads the old checkpoints' bytes.
"""

import argparse
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import tensorkeep as tk
from tensorkeep.api.registry import backend_of
from tensorkeep.catalog import runs, schema, tables
from tensorkeep.catalog.database import Tx
from tensorkeep.maintenance.prune.apply import routine
from tensorkeep.refs import Target
from tests.support import repo_of

PER_RUN = 50
TENSOR = 1 << 20
POLICY = tk.Keep(last=5, best="loss:min", every=1000, optimizer_last=2)


class Timing(NamedTuple):
    wall: float
    cpu: float


def timed(work: Callable[[], object]) -> Timing:
    def cpu() -> float:
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        return time.process_time() + children.ru_utime + children.ru_stime

    wall, used = time.perf_counter(), cpu()
    work()
    return Timing(time.perf_counter() - wall, cpu() - used)


def medians(rounds: int, *works: Callable[[], object]) -> list[Timing]:
    """Taken in turn, so that a busy moment weighs on all alike."""
    taken = [[timed(work) for work in works] for _ in range(rounds)]
    by_work = zip(*taken, strict=True)
    return [Timing(*map(statistics.median, zip(*each, strict=True))) for each in by_work]


def _add_run(tx: Tx, number: int, chance: Random, rows: dict[Any, list[tuple[Any, ...]]]) -> None:
    """Each checkpoint has the run's frozen tensor, a trained one and the optimizer's."""

    def blob(pack: str) -> str:
        blob_id = chance.randbytes(32).hex()
        rows[tables.packs].append((pack, TENSOR, TENSOR, tx.now, False))
        rows[tables.blobs].append((blob_id, TENSOR, pack, 0, TENSOR, bytes(13), None, False))
        return blob_id

    config = {"lr": chance.random(), "model": {"layers": 12, "width": 768}, "seed": number}
    run = runs.create(tx, Target("default", f"run-{number}"), config).id
    frozen = blob(f"{number}")
    for place in range(PER_RUN):
        id_, generation = chance.randbytes(10).hex(), number * PER_RUN + place + 1
        order = id_, run, generation, generation, place * 100, None, None, tx.now
        facts = {"loss": chance.random()}, 3 * TENSOR, TENSOR, False, False, False, 0, None, None
        rows[tables.checkpoints].append((*order, *facts, None, None, None, False))
        rows[tables.scores].append((id_, "loss", run, place * 100, facts[0]["loss"], tx.now, False))
        rows[tables.marks].append((id_, generation, f"saved-{generation}", True, None))
        held = (frozen, False), (blob(f"{id_}-0"), False), (blob(f"{id_}-1"), True)
        rows[tables.refs] += [(id_, *each) for each in held]


def filled(folder: Path, count: int) -> tk.Registry:
    registry = tk.Registry(folder, mlflow=False)
    registry.set_policy("default/", POLICY)
    rows: dict[Any, list[tuple[Any, ...]]] = defaultdict(list)
    with repo_of(registry).change() as tx:
        chance = Random(0)
        for number in range(count):
            _add_run(tx, number, chance, rows)
        for table in tables.metadata.sorted_tables:
            names = table.c.keys()
            tx.many(table.insert(), [dict(zip(names, row, strict=True)) for row in rows[table]])
        schema.update(tx, generation=count * PER_RUN + 1)
    return registry


def planning(registry: tk.Registry, count: int, keep: tk.Keep | None = None) -> Callable[[], None]:
    def work() -> None:
        plan = registry.prune(keep=keep, dry_run=True)
        assert len(plan.kept) + len(plan.removed) == count * PER_RUN
        assert plan.bytes_freed == (2 * len(plan.removed) + len(plan.slimmed)) * TENSOR > 0

    return work


def listing(registry: tk.Registry) -> Callable[[], object]:
    command = [sys.executable, "-m", "tensorkeep", "--url", registry.url, "runs"]
    return lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def saving(registry: tk.Registry, stack: ExitStack) -> Callable[[], None]:
    """A save of 16 new tensors, and the pruning that follows it."""
    # Not at the top: planning is timed as a command does it, without torch's objects in memory.
    import torch

    from tensorkeep.api.run import owned_run_of

    run = stack.enter_context(registry.start_run("timed"))
    # The pruning is called here instead, so that it is timed and falls on no other's save.
    backend = backend_of(registry)
    backend.pruning.after_save = lambda *_: None
    state = {str(number): torch.randn(TENSOR // 4) for number in range(16)}
    steps = iter(range(1, 1000))

    def work() -> None:
        for tensor in state.values():
            tensor += 1
        run.save(state, step=next(steps), metrics={"loss": 1.0}).result()
        routine(backend.repo, owned_run_of(run).handle.id, backend.mirror.registered)

    return work


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=2000)
    count = parser.parse_args().runs

    def row(work: str, timing: Timing, versus: Timing | None = None, target: str = "") -> None:
        ratio = f"{timing.wall / versus.wall:.2f} ({timing.cpu / versus.cpu:.2f})" if versus else ""
        print(f"| {work} | {timing.wall:.3f} s | {timing.cpu:.3f} s | {ratio} | {target} |")

    def sized(number: int) -> str:
        return f"{number * PER_RUN:,} checkpoints in {number:,} runs"

    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        sizes = 0, 20, count // 10, count
        empty, few, tenth, large = (
            filled(Path(folder, str(n)), size) for n, size in enumerate(sizes)
        )
        print("| work | wall | CPU | × the row above (CPU) | target |\n|---|---|---|---|---|")
        small, big = medians(3, planning(tenth, count // 10), planning(large, count))
        row(f"dry run, {sized(count // 10)}", small)
        row(f"dry run, {sized(count)}", big, small, "under 10 s, about 10 ×")
        limit = tk.Keep(last=PER_RUN, max_bytes=count * PER_RUN * TENSOR)
        row("the same under a project's `max_bytes`", timed(planning(large, count, limit)), big)
        small, big = medians(3, listing(few), listing(large))
        row(f"`tensorkeep runs`, {sized(20)}", small, target="under 1 s")
        row(f"`tensorkeep runs`, {sized(count)}", big, small)
        small, big = medians(31, saving(empty, stack), saving(large, stack))
        row("save and prune 16 MiB, empty registry", small)
        row(f"save and prune 16 MiB, {sized(count)}", big, small, "no slower")


if __name__ == "__main__":
    main()
