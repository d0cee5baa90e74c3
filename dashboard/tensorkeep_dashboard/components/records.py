"""Shows runs and checkpoints in the same way in every view."""

import math
import shlex
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any

import streamlit as st

import tensorkeep as tk
from tensorkeep_dashboard.components import url, words
from tensorkeep_dashboard.components.display import guarded, note, title
from tensorkeep_dashboard.components.markup import Html, Tone, chip, concat, link, muted, tag
from tensorkeep_dashboard.context import Context

STATUSES: dict[str, Tone] = {
    "running": "accent",
    "finished": "good",
    "failed": "bad",
    "interrupted": "warn",
    "lost": "warn",
}

_FIRST_RUN = """\
import tensorkeep as tk

reg = tk.Registry(URL)
with reg.start_run("detector", keep=tk.Keep(last=3)) as run:
    for step in range(steps):
        run.log({"loss": train_step()}, step=step)
        if step % 100 == 0:
            run.save({"model": model, "optimizer": optimizer}, step=step)"""


def show_first_steps(context: Context) -> None:
    title("No runs yet", note=f"This page fills as soon as a run starts in {context.registry.url}.")
    note("Log and save from your training code:")
    st.code(_FIRST_RUN.replace("URL", words.quoted(context.registry.url)), language="python")
    note("Or bring in checkpoints that you already have, or train a small example:")
    command = shlex.join(["tensorkeep", "--url", context.registry.url])
    st.code(f"{command} import path/to/checkpoints\n{command} demo", language=None)
    redraw_on_change(lambda: bool(context.runs()), False, seconds=2)


def redraw_on_change(state: Callable[[], object], drawn: object, *, seconds: float) -> None:
    """Draws the page again whenever `state()` differs from what was `drawn`."""
    drawing = [True]

    @st.fragment(run_every=seconds)
    def poll() -> None:
        # The first call is part of drawing the page. Redrawing then would loop while a run is busy.
        if drawing:
            drawing.clear()
            return
        with guarded():
            if state() != drawn:
                st.rerun()

    poll()


def current_run(runs: Sequence[tk.RunInfo]) -> str:
    """The run in the URL. If there is none, put in the one last looked at, or else the first."""
    last = st.session_state.get("last-run", "")
    if not url.get("run"):
        st.query_params["run"] = last if any(run.ref == last for run in runs) else runs[0].ref
    st.session_state["last-run"] = url.get("run")
    return url.get("run")


def run_picker(runs: Sequence[tk.RunInfo], keep: Sequence[str]) -> None:
    refs, chosen = [run.ref for run in runs], url.get("run")
    bound = url.bind("run", chosen if chosen in refs else None, keep=keep)
    url.run_box("Run", refs, chosen, bound, label_visibility="collapsed", width=300)


def status(run: tk.RunInfo) -> Html:
    return chip(run.status, STATUSES[run.status])


def run_of(item: tk.Checkpoint | tk.Attachment) -> str:
    return f"{item.project}/{item.run}"


def run_link(project: str, name: str) -> Html:
    return link(url.to("run", run=f"{project}/{name}"), muted(f"{project} / "), tag("strong", name))


def checkpoint_link(checkpoint: tk.Checkpoint, text: object = None) -> Html:
    address = url.to("checkpoint", run=run_of(checkpoint), id=checkpoint.id)
    return link(address, text or f"step {checkpoint.step:,}")


def flags(checkpoint: tk.Checkpoint) -> Html:
    return concat(
        chip("pinned", "accent") if checkpoint.pinned else None,
        chip("slimmed", "warn") if checkpoint.slimmed else None,
        chip("in the trash", "bad") if checkpoint.trashed else None,
    )


def reasons(texts: Sequence[str]) -> Html:
    return concat(*(chip(text) for text in texts))


def rules(keep: tk.Keep) -> str:
    return ", ".join(f"{name}={value}" for name, value in keep.to_dict().items())


def when(time: datetime) -> Html:
    return tag("span.muted", words.ago(time), title=words.moment(time))


def labels(runs: Sequence[tk.RunInfo]) -> list[str]:
    """Their names, with their projects unless they have the same."""
    mixed = len({run.project for run in runs}) > 1
    return [run.ref if mixed else run.name for run in runs]


def comparable(value: object) -> float | str:
    """A config value in a form in which 1 equals 1.0 and NaN itself, but True is not 1."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(repr(comparable(item)) for item in value)}]"
    if isinstance(value, float) and math.isfinite(value):
        return int(value) if value.is_integer() and abs(value) < 2**53 else value
    return value if type(value) is int and abs(value) < 1e300 else str(value)


def differences(configs: Sequence[Mapping[Any, Any]]) -> list[list[str]]:
    """A row for each key on which the configs disagree: the key, then each one's value."""
    flat = [tk.flatten_config(config) for config in configs]

    def kinds(key: str) -> set[object]:
        return {key in c and (isinstance(c[key], str), comparable(c[key])) for c in flat}

    return [
        [words.clipped(key), *(words.clipped(repr(c[key])) if key in c else "–" for c in flat)]
        for key in dict.fromkeys(key for config in flat for key in config)
        if len(kinds(key)) > 1
    ]
