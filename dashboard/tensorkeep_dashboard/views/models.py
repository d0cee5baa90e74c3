"""The Models view."""

import tensorkeep as tk
from tensorkeep_dashboard.components.display import title
from tensorkeep_dashboard.context import Context


def render(context: Context, runs: list[tk.RunInfo]) -> None:
    title("Models")
