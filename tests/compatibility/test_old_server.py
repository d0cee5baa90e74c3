import os
import re
import shutil
import subprocess
import sys

import tensorkeep as tk
from tests.compatibility.fixture import folder_of, model
from tests.states import assert_same


def test_a_client_that_wants_deltas_reads_from_an_old_server(old_source, tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORKEEP_DELTAS", "on")
    folder = shutil.copytree(folder_of("0001"), tmp_path / "registry")
    old = [sys.executable, "-m", "tensorkeep", "--url", folder]
    how = {"env": os.environ | {"PYTHONPATH": str(old_source)}, "cwd": tmp_path, "text": True}
    token = subprocess.check_output([*old, "token", "create", "reader"], **how)
    with subprocess.Popen([*old, "serve", "--port", "0"], stdout=subprocess.PIPE, **how) as server:
        try:
            client = tk.Registry(
                re.search(r"http://\S+\d", server.stdout.readline())[0], token=token
            )
            for step in (1, 3):
                client.load_into(into := model(0), f"p/run@{step}")
                assert_same(into.state_dict(), model(step).state_dict())
        finally:
            server.kill()
