"""Filtering and ranking many runs, beside MLflow's `search_runs`: `python -m benchmarks.finding`.

Both are filled in bulk, with rows only. Each answer is checked against one worked out here.
"""

import argparse
import os
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path
from random import Random

import tensorkeep as tk
from benchmarks.scale import medians
from tensorkeep.catalog import points, runs, schema, standings, tables
from tensorkeep.metrics.chunks import POINT, Chunk
from tensorkeep.refs import Target
from tests.support import repo_of

METRICS = ["val_loss", *(f"metric_{number}" for number in range(19))]
STEPS = 10
FILTERS = {
    "a tenth of them": ("lr<0.1", lambda trial: trial["optimizer"]["lr"] < 0.1),
    "all of them": ("lr<1 status=finished", lambda trial: True),
}


def trials(count):
    """Each run's config, and the values of each metric. A run saves at each of its steps."""
    chance = Random(0)
    for number in range(count):
        config = {
            "optimizer": {"name": chance.choice(["adamw", "sgd"]), "lr": chance.random()},
            "model": {"name": "resnet", "layers": chance.randrange(4, 50), "dropout": 0.1},
            "data": {"root": "/data/images", "size": [224, 224], "batch": 64},
            "epochs": STEPS,
            "seed": number,
        }
        values = {name: [chance.random() for _ in range(STEPS)] for name in METRICS}
        yield f"trial-{number}", config, values


def filled(folder, count):
    registry, rows = tk.Registry(folder, mlflow=False), defaultdict(list)
    repo_of(registry).open(create=True)
    with repo_of(registry).change() as tx:
        for number, (name, config, values) in enumerate(trials(count)):
            run = runs.create(tx, Target("sweep", name), config).id
            segment = points.begin_segment(tx, run, None)
            packed = {
                metric: b"".join(POINT.pack(step, x, tx.now) for step, x in enumerate(series))
                for metric, series in values.items()
            }
            points.write(tx, run, [Chunk(m, segment, 0, each) for m, each in packed.items()])
            standings.settle(tx, run)
            for step in range(STEPS):
                place = number * STEPS + step + 1
                metrics = {metric: values[metric][step] for metric in METRICS}
                row = {"id": f"{place:020x}", "run_id": run, "rank": place, "generation": place}
                row |= {"step": step, "created": tx.now, "metrics": metrics, "size": 1 << 20}
                row |= dict.fromkeys(["pinned", "trashed", "slimmed", "mirrored"], False)
                rows[tables.checkpoints].append(row)
                score = {"checkpoint_id": row["id"], "run_id": run, "time": tx.now, "result": False}
                score["step"] = step
                rows[tables.scores] += [
                    score | {"metric": m, "value": x} for m, x in metrics.items()
                ]
            if number % 500 == 499 or number == count - 1:
                for table in [*rows]:
                    tx.many(table.insert(), rows.pop(table))
        schema.update(tx, generation=count * STEPS + 1)
    return registry


def filled_mlflow(folder, count):
    """The same runs, with what a search reads: params, and each metric's latest value."""
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    import sqlalchemy as sa
    from mlflow import MlflowClient

    client = MlflowClient(uri := f"sqlite:///{folder}/mlflow.db")
    experiment, rows = client.create_experiment("sweep", f"{folder}/files"), defaultdict(list)
    for number, (name, config, values) in enumerate(trials(count)):
        own = {"run_uuid": f"{number:032x}"}
        run = {"name": name, "status": "FINISHED", "lifecycle_stage": "active", "start_time": 0}
        rows["runs"].append(own | run | {"experiment_id": int(experiment), "user_id": ""})
        params = tk.flatten_config(config).items()
        rows["params"] += [own | {"key": key, "value": str(value)} for key, value in params]
        # MLflow compares params only as text, and ranks only by last values. So it is given the
        # rate, and the best loss, as metrics.
        last = {metric: series[-1] for metric, series in values.items()}
        last |= {"lr": config["optimizer"]["lr"], "val_loss": min(values["val_loss"])}
        point = own | {"timestamp": 0, "step": STEPS - 1, "is_nan": False}
        rows["latest_metrics"] += [point | {"key": key, "value": x} for key, x in last.items()]
    with sa.create_engine(uri).begin() as connection:
        for name, listed in rows.items():
            table = sa.Table(name, sa.MetaData(), autoload_with=connection)
            connection.execute(table.insert(), listed)
    return partial(client.search_runs, [experiment], max_results=50_000)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=10_000)
    sizes = (count := parser.parse_args().runs) // 10, count
    with tempfile.TemporaryDirectory() as folder:
        registries = [filled(Path(folder, str(size)), size) for size in sizes]
        search_runs = filled_mlflow(folder, count)
        orders = [
            [each[:2] for each in sorted(trials(size), key=lambda each: min(each[2]["val_loss"]))]
            for size in sizes
        ]
        print(
            f"| work | {sizes[0]:,} runs | {count:,} runs | × | MLflow, {count:,} runs | ours × |"
        )
        print("|---|---|---|---|---|---|")
        for label, (where, passes) in FILTERS.items():
            ours = [partial(r.runs, "sweep", where=where, sort="val_loss:min") for r in registries]
            text = f"metrics.{where}".replace("status=finished", "AND status = 'FINISHED'")
            theirs = partial(search_runs, text, order_by=["metrics.val_loss ASC"])
            expected = [[name for name, config in order if passes(config)] for order in orders]
            assert [[run.name for run in each()] for each in ours] == expected
            assert [run.info.run_name for run in theirs()] == expected[1]
            row(f"`runs`, filtered to {label} and sorted", *medians(5, *ours, theirs))
        best = [partial(registry.get, "sweep/@best:val_loss:min") for registry in registries]
        assert [each().run for each in best] == [order[0][0] for order in orders]
        theirs = partial(search_runs, order_by=["metrics.val_loss ASC"], max_results=1)
        row(f"a project's `@best`, {STEPS} checkpoints a run", *medians(5, *best, theirs))


def row(work, small, large, mlflow):
    cells = f"{small.wall:.3f} s", f"{large.wall:.3f} s", f"{large.wall / small.wall:.1f}"
    beside = f"{mlflow.wall:.3f} s", f"{large.wall / mlflow.wall:.2f}"
    print(f"| {' | '.join((work, *cells, *beside))} |", flush=True)


if __name__ == "__main__":
    main()
