import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def test_the_version_needs_no_registry(cli, tmp_path):
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    done = cli(tmp_path / "none", "--version")
    assert (done.code, done.out) == (0, f"tensorkeep {version}\n")


@pytest.mark.parametrize("command", ["", "rm", "runs", "eval", "policy set", "token list"])
def test_help_shows_no_type_beside_a_flag(cli, command):
    shown = cli(None, *command.split(), "--help").out
    assert "--help" in shown
    assert "bool" not in shown.lower()
    assert "[[" not in shown


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("un", "undelete unpin"), ("policy s", "set show"), ("rm --d", "--dry-run")],
)
def test_bash_completes_commands_and_flags(typed, offered):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    script = f"""
        eval "$(tensorkeep --show-completion)"
        COMP_WORDS=(tensorkeep {typed}) COMP_CWORD={len(typed.split())}
        _tensorkeep_completion tensorkeep
        echo "${{COMPREPLY[@]}}"
    """
    done = subprocess.run(
        ["bash", "-c", script], env=os.environ | {"PATH": path}, capture_output=True, text=True
    )
    assert done.stdout.split() == offered.split(), done.stderr
