"""Ranks as real processes that listen and connect on 127.0.0.1 only.

`launch` forks them from a server that has imported the libraries once. As a script, this is
`torchrun`, whose own store would otherwise listen on every interface.
"""

import gc
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import traceback
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

_ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "USE_LIBUV": "0",  # conda-forge's torch is built without it.
}


def _store():
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    options = {"wait_for_workers": False, "multi_tenant": True, "use_libuv": False}
    return dist.TCPStore(
        "127.0.0.1", port, None, True, master_listen_fd=listener.detach(), **options
    )


def _rank(environment, result, timeout, function, arguments):
    gc.freeze()  # A full collection would copy every page that came with the fork.
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(1)
    try:
        if timeout:
            dist.init_process_group("gloo", timeout=timedelta(seconds=timeout))
        outcome = function(*arguments), None
    except BaseException:
        outcome = None, traceback.format_exc()
    result.write_bytes(pickle.dumps(outcome))


def launch(size, function, *arguments, timeout=120, may_die=False):
    """What `function` returned on each rank. With no `timeout`, it makes its own process group.

    The result of a rank that was killed, or failed where that is expected, is None.
    """
    from tests.forking import context  # As a script, this file cannot import `tests`.

    store = _store()
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, str(rank)) for rank in range(size)]
        processes = []
        for rank, file in enumerate(files):
            environment = os.environ | _ENVIRONMENT
            environment |= dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
            environment |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(size))
            environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port)}
            environment |= {"TORCHELASTIC_USE_AGENT_STORE": "True", "TORCHELASTIC_RUN_ID": "test"}
            environment["TORCHELASTIC_RESTART_COUNT"] = "0"
            options = environment, file, timeout, function, arguments
            processes.append(context.Process(target=_rank, args=options))
            processes[-1].start()
        try:
            for process in processes:
                process.join(150)
                assert process.exitcode is not None, "a rank hangs"
        finally:
            for process in processes:
                process.kill()
        outcomes = [pickle.loads(f.read_bytes()) if f.exists() else (None, "died") for f in files]
    failures = [f"rank {rank}: {why}" for rank, (_, why) in enumerate(outcomes) if why]
    if any("FSDP requires CUDA" in why for why in failures):
        pytest.skip("FSDP2 does not run on the CPU in this torch")
    assert may_die or not failures, "\n".join(failures)
    return [value for value, _ in outcomes]


def torchrun(size, script, folder):
    done = subprocess.run(
        [sys.executable, __file__, f"--nproc-per-node={size}", script],
        cwd=folder,
        env=os.environ | _ENVIRONMENT,
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


if __name__ == "__main__":
    from torch.distributed.run import main

    server = _store()  # torchrun finds the port taken by its own process, and shares the server.
    main(["--master-addr=127.0.0.1", f"--master-port={server.port}", *sys.argv[1:]])
