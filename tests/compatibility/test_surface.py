import subprocess
import sys
from pathlib import Path

import torch

from tests.compatibility.surface import surface
from tests.states import saved


def test_the_public_surface_is_the_recorded_one():
    recorded, now = (
        set(Path(__file__).with_name("public.txt").read_text().splitlines()),
        set(surface()),
    )
    # A method that a class no longer overrides can still be called.
    assert recorded - set(surface(inherited=True)) == set(), "programs that use these would break"
    assert now - recorded == set(), "add these to public.txt, if they are to be supported for good"


def test_listing_and_maintenance_load_neither_torch_nor_mlflow(registry):
    for step in range(2):
        saved(registry, torch.nn.Linear(99, 99), step=step)
    code = """if True:
        import sys
        from tensorkeep.cli.main import app
        commands = "runs, ls run, show run, diff run@0 run, du, compact, verify, prune --last 1, gc"
        for command in commands.split(", "):
            assert not app(["--url", sys.argv[1], *command.split()], standalone_mode=False)
        assert not {"torch", "mlflow", "alembic", "h5py"} & sys.modules.keys()
    """
    done = subprocess.run(
        [sys.executable, "-c", code, registry.url], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
