"""New Python environments with one of the product's wheels, as a user would install it."""

import subprocess
import sys
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support import missing

ROOT = Path(__file__).parents[1]


def run(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def with_what_it_requires(name, extras=()):
    found = {canonicalize_name(name)}
    for each in map(Requirement, metadata.requires(name) or ()):
        if not each.marker or any(each.marker.evaluate({"extra": x}) for x in ("", *extras)):
            found |= with_what_it_requires(each.name, each.extras)
    return found


class Environment:
    """It is lent the packages in `lent` from here. pip fetches the rest, at the versions here."""

    def __init__(self, folder, project, lent):
        run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder, cwd=project)
        (self.wheel,) = folder.glob("*.whl")
        run(sys.executable, "-m", "venv", "--without-pip", folder / "venv")
        self.bin = folder / "venv" / "bin"
        (self.packages,) = folder.glob("venv/lib/python*.*/site-packages")
        for name in lent:
            self._lend(metadata.distribution(name))
        pins = folder / "constraints.txt"
        pins.write_text("".join(f"{d.name}=={d.version}\n" for d in metadata.distributions()))
        pip = sys.executable, "-m", "pip", "--python", self.bin / "python", "--retries", "1"
        install = [*pip, "install", "--compile", "--constraint", pins, self.wheel]
        done = subprocess.run(install, capture_output=True, text=True)
        if done.returncode and "after connection broken" in done.stderr:
            missing("pip cannot reach its package index")
        assert done.returncode == 0, done.stderr

    def _lend(self, distribution):
        for top in {each.parts[0] for each in distribution.files} - {"..", "__pycache__"}:
            if not (self.packages / top).is_symlink():
                (self.packages / top).symlink_to(distribution.locate_file(top))

    def added(self):
        """The names of the packages that pip installed, and their bytes."""
        own = [each for each in self.packages.iterdir() if not each.is_symlink()]
        names = {each.name.partition("-")[0].lower() for each in own if each.suffix == ".dist-info"}
        files = (file for each in own for file in (each, *each.rglob("*")))
        return names, sum(file.stat().st_size for file in files)
