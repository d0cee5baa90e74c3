"""Loading over HTTP against MLflow, many clients at once, and many trainers on one PostgreSQL.

python -m benchmarks.deployment
"""

import argparse
import multiprocessing
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import httpx
import torch
from blake3 import blake3
from safetensors.torch import load, load_file, save_file

import tensorkeep as tk
from tests.server.serving import Server, bearer
from tests.services import answers, free_ports, postgres_server
from tests.states import saved
from tests.support import eventually

CLIENTS = TRAINERS = 8
FORK = multiprocessing.get_context("fork")


def model_of(megabytes):
    """Shaped like distilgpt2: one large embedding, and layers for the rest."""
    rows = megabytes * 10**6 // 4 // 768
    layers = [torch.nn.Linear(768, 3072) for _ in range(rows * 53 // 100 // 3076)]
    return torch.nn.Sequential(torch.nn.Embedding(rows - 3076 * len(layers), 768), *layers)


def digest(weights):
    whole = blake3()
    for name in sorted(weights):
        whole.update(name.encode()).update(weights[name].view(-1).view(torch.uint8).numpy())
    return whole.hexdigest()


@contextmanager
def mlflow_server(folder):
    (port,) = free_ports(1)
    command = [sys.executable, "-m", "mlflow", "server", "--workers=1", "--host=127.0.0.1"]
    command += [f"--port={port}", f"--backend-store-uri=sqlite:///{folder}/mlflow.db"]
    command += [f"--artifacts-destination={folder}/artifacts"]
    environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(
        command, cwd=folder, env=environment, start_new_session=True, **quiet
    ) as process:
        try:
            eventually(lambda: answers(f"http://127.0.0.1:{port}/health"), 180)
            yield f"http://127.0.0.1:{port}"
        finally:
            os.killpg(process.pid, signal.SIGKILL)


def loading(folder, server, model, repeats):
    import mlflow

    expected = digest(model.state_dict())
    save_file(model.state_dict(), folder / "model.safetensors")
    with mlflow_server(folder) as uri:
        mlflow.set_tracking_uri(uri)
        client = mlflow.MlflowClient(uri)
        run_id = client.create_run("0").info.run_id
        client.log_artifact(run_id, str(folder / "model.safetensors"))

        def by_mlflow(scratch):
            path = client.download_artifacts(run_id, "model.safetensors", scratch)
            model.load_state_dict(load_file(path))

        def by_tensorkeep(cache):
            os.environ["TENSORKEEP_CACHE"] = str(cache)
            tk.Registry(server.url, token=server.secret).load_into(model, "model")

        ways = {
            "`mlflow server`: download, then load": by_mlflow,
            "tensorkeep, the client's cache empty": by_tensorkeep,
            "tensorkeep, the client's cache warm": lambda _: by_tensorkeep(folder / "warm"),
        }
        times = {name: [] for name in ways}
        for _ in range(repeats + 1):
            for name, way in ways.items():
                for tensor in model.state_dict().values():
                    tensor.zero_()
                with tempfile.TemporaryDirectory(dir=folder) as scratch:
                    started = time.perf_counter()
                    way(scratch)
                    times[name].append(time.perf_counter() - started)
                assert digest(model.state_dict()) == expected, name
    # The first round warms both servers and the page cache.
    medians = {name: statistics.median(each[1:]) for name, each in times.items()}
    baseline = next(iter(medians.values()))
    for name, seconds in medians.items():
        target = "" if seconds is baseline else "at most 0.50×"
        yield f"Load over loopback, {name}", f"{seconds:.2f} s ({seconds / baseline:.2f}×)", target


def together(tasks):
    """Each task in a process of its own, all from one moment. Their results, and the seconds."""
    barrier, results = FORK.Barrier(len(tasks) + 1), FORK.SimpleQueue()

    def run(task):
        barrier.wait()
        results.put(task())

    processes = [FORK.Process(target=run, args=(task,)) for task in tasks]
    for process in processes:
        process.start()
    barrier.wait()
    started = time.perf_counter()
    for process in processes:
        process.join()
    seconds = time.perf_counter() - started
    return [results.get() for process in processes if process.exitcode == 0], seconds


def many_clients(folder, server, model):
    expected = digest(model.state_dict())
    whole = server.http.get("/v1/weights?ref=model").content
    assert digest(load(whole)) == expected
    size, whole = len(whole), blake3(whole).hexdigest()
    os.environ["TENSORKEEP_CACHE"] = str(folder / "shared")

    def download():
        found, address = blake3(), f"{server.url}/v1/weights?ref=model"
        with httpx.stream("GET", address, headers=bearer(server.secret), timeout=300) as reply:
            for chunk in reply.iter_bytes():
                found.update(chunk)
        return found.hexdigest() == whole

    def read():
        return digest(tk.Registry(server.url, token=server.secret).weights("model")) == expected

    exact, seconds = together([download, read] * CLIENTS)
    rate = f"{2 * CLIENTS * size / seconds / 1e6:,.0f} MB/s in all"
    what = f"{2 * CLIENTS} clients at once, half by `/v1/weights` and half by `weights`"
    yield what, f"{sum(exact)} exact, {rate}", "all exact"


def state(seed, tensors):
    """Each tensor is new, and just large enough to be a blob of its own."""
    return {
        f"w{n}": torch.full([4096], seed * tensors + n, dtype=torch.int32) for n in range(tensors)
    }


def many_trainers(registry, connect, where, trainers, saves):
    ready = FORK.Barrier(trainers, timeout=120)

    def train(number):
        own = connect()
        saved(own, state(-1 - number, 10), f"warm-up-{number}")
        with own.start_run(f"trainer-{number}") as run:
            ready.wait()
            started = time.time()
            for step in range(saves):
                run.log({"loss": step}, step=step)
                last = run.save(state(number * saves + step, 10), step=step)
            last.result()
            return started, time.time()

    spans, _ = together([lambda number=number: train(number) for number in range(trainers)])
    seconds = max(end for _, end in spans) - min(start for start, _ in spans)
    lost = trainers * saves
    for number in range(trainers):
        found = registry.checkpoints(f"trainer-{number}")
        assert len(found) == len({c.step for c in found}), "a save was doubled"
        assert registry.history(f"trainer-{number}", "loss") == [(s, s) for s in range(saves)]
        for c in found:
            lost -= digest(registry.load(c)) == digest(state(number * saves + c.step, 10))
    assert registry.verify().ok
    result = f"{lost} lost, {trainers * saves / seconds:.1f} commits/s"
    yield (
        f"{trainers} trainers {where}, {saves} saves of 10 tensors each",
        result,
        "0 lost",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=328)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--saves", type=int, default=20)
    options = parser.parse_args()
    os.environ["TENSORKEEP_SHARED_STORE"] = "off"  # Or the clients would read the store itself.
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    os.environ["MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR"] = "false"
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.

    def show(rows):
        for row in rows:
            print(f"| {' | '.join(row)} |", flush=True)

    show([(f"With {options.megabytes} MB of weights", "Result", "Target"), ("---",) * 3])
    with tempfile.TemporaryDirectory() as name, postgres_server(durable=True) as postgres:
        folder, url = Path(name), postgres.url(postgres.create_database())
        registry = tk.Registry(url, store=folder / "store", mlflow=False)
        model = model_of(options.megabytes)
        saved(registry, model, "model", background=False)
        with Server(registry, folder) as server:
            show(loading(folder, server, model, options.repeats))
            show(many_clients(folder, server, model))
        url = postgres.url(postgres.create_database())
        registry = tk.Registry(url, store=folder / "trainers", mlflow=False)
        registry.start_run().close()
        connect = partial(tk.Registry, url, mlflow=False)
        show(many_trainers(registry, connect, "on one PostgreSQL", TRAINERS, options.saves))


if __name__ == "__main__":
    main()
