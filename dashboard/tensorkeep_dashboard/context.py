"""What every view is given."""

from dataclasses import dataclass
from pathlib import Path

import tensorkeep as tk


@dataclass(frozen=True)
class Context:
    registry: tk.Registry
    data: tuple[Path, ...]
    read_only: bool
