"""The Predictions view: chooses a sample, a step, and another step or run to set beside it."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace

import streamlit as st

import tensorkeep as tk
from tensorkeep_dashboard.components import pictures, records, url, words
from tensorkeep_dashboard.components.display import callout, guarded, note, title
from tensorkeep_dashboard.components.markup import concat, facts, link, muted
from tensorkeep_dashboard.context import Context
from tensorkeep_dashboard.views.predictions import cards, painter
from tensorkeep_dashboard.views.predictions.history import History, histories
from tensorkeep_dashboard.views.predictions.moments import Moment, Reader, likely_roles
from tensorkeep_dashboard.views.predictions.painter import Panel
from tensorkeep_dashboard.views.predictions.roles import Roles

_RECENT_RUNS = 20
_REFRESH_SECONDS = 3
_LOGGING = 'run.log_samples("val", {"image": x, "label": y, "prediction": model(x)}, step=step)'


def render(context: Context, runs: list[tk.RunInfo]) -> None:
    registry = context.registry
    run = registry.run(_current_run(registry, runs))
    attached = registry.attachments(run)
    named = histories(attached)
    name = url.get("name") or next(iter(named), "")
    with st.container(horizontal=True, vertical_alignment="center"):
        heading = st.container()
        records.run_picker(runs, [])
        if named:
            chosen = url.bind("name", name if name in named else None, keep=["run", "versus"])
            st.selectbox("Samples", named, label_visibility="collapsed", width=220, **chosen)
    with heading:
        times = words.counted(len(named[name].attachments), "time") if name in named else None
        about = {"run": link(url.to("run", run=run.ref), run.ref), "logged": times}
        title(concat(muted(f"{run.name} / "), name) if named else "Predictions", note=facts(about))

    with st.container(), guarded(), ExitStack() as stack:
        if name in named:
            _compare(registry, runs, run, Reader(registry, named[name], stack), stack)
        elif named:
            callout(f"{run.ref} has no samples named {name}. Choose others above.", "warn")
        else:
            callout(f"{run.ref} has logged no samples at a step. Log the same ones now and then:")
            st.code(_LOGGING, "python", wrap_lines=True)
    if run.status == "running":
        records.redraw_on_change(
            lambda: registry.attachments(run), attached, seconds=_REFRESH_SECONDS
        )


def _current_run(registry: tk.Registry, runs: Sequence[tk.RunInfo]) -> str:
    """Unless the URL names one, a run that has something to show."""
    if not url.get("run"):
        refs = [each.ref for each in runs]
        last = [ref for ref in refs if ref == st.session_state.get("last-run")]
        for ref in last + refs[:_RECENT_RUNS]:
            with suppress(tk.NotFoundError):  # The list of runs may be some seconds old.
                if histories(registry.attachments(ref)):
                    st.query_params["run"] = ref
                    break
    return records.current_run(runs)


@dataclass(frozen=True)
class _Side:
    """One of the steps that are compared."""

    run: tk.RunInfo
    reader: Reader
    attachment: tk.Attachment
    roles: Roles

    def panel(self, index: int) -> Panel:
        classes = (self.run.signature or {}).get("labels") or ()
        return Panel(self.reader.completed(self.attachment, index, self.roles), self.roles, classes)


def _compare(
    registry: tk.Registry,
    runs: Sequence[tk.RunInfo],
    run: tk.RunInfo,
    reader: Reader,
    stack: ExitStack,
) -> None:
    history, overview = reader.history, reader.history.overview()
    main, margin = st.columns([3.4, 1], gap="medium")
    with main:
        choices = st.container(horizontal=True)
        current = _step("Step", "at", history, history.at(url.number("step")))
        if run.status == "running" and url.get("at"):
            note(link(url.here(at=None, step=None), "Follow the latest step"))
        # The defaults come from steps that stay the same while the slider moves.
        steady = [reader.moment(each, 0) for each in overview or [history.first, current]]
        with choices:
            roles = _roles([*steady, reader.moment(current, 0)], likely_roles(*steady))
            versus = _versus(runs, run)
        sides = [ours := _Side(run, reader, current, roles)]
        with st.container(), guarded():
            if versus == run.ref:
                step = _step("Other step", "beside", history, history.first)
                sides.append(replace(ours, attachment=step))
            elif versus:
                sides.append(_other_run(registry, registry.run(versus), ours, stack))
    with margin:
        moments = steady + [side.reader.moment(side.attachment, 0) for side in sides]
        index = pictures.position("Sample", "sample", max(each.count for each in moments))
        panels = [side.panel(index) for side in sides]
        strip = [replace(ours, attachment=each).panel(index) for each in overview]
        chosen = painter.controls([*panels, *strip])
        note(link(cards.in_samples(panels[0], index), "Open in Samples"))
    with main:
        if any(roles):
            cards.side_by_side(chosen, panels)
        elif panels[0].moment.problem:
            callout(panels[0].moment.problem, "warn")
        cards.strip(chosen, strip, panels[0], len(history.attachments))
        cards.other_fields(panels, index)


def _other_run(registry: tk.Registry, run: tk.RunInfo, ours: _Side, stack: ExitStack) -> _Side:
    """It moves with our step until its own slider is used, and has our fields where it can."""
    named, name = histories(registry.attachments(run)), ours.attachment.name
    if name not in named:
        has = f" It has {words.clipped(', '.join(named), 200)}." if named else ""
        raise tk.NotFoundError(f"{run.ref} has no samples named {name}.{has}")
    history = named[name]
    step = _step("Step of the other run", "beside", history, history.at(ours.attachment.step))
    if url.get("beside"):
        note(link(url.here(beside=None), "Move with the first slider again"))
    reader = Reader(registry, history, stack)
    moments = [reader.moment(each, 0) for each in (history.first, step)]
    fields = {"", *(field for moment in moments for field in moment.fields)}
    pairs = zip(ours.roles, likely_roles(*moments), strict=True)
    roles = Roles(*(our if our in fields else likely or our for our, likely in pairs))
    return _Side(run, reader, step, roles)


def _step(label: str, name: str, history: History, default: tk.Attachment) -> tk.Attachment:
    """Draw a slider over the history. The URL holds an id, since two may share a step."""
    chosen = history.by_id.get(url.get(name), default)
    if url.get(name) not in ("", chosen.id):
        shown = history.labels[chosen.id]
        callout(f"The samples that this link names are gone, so step {shown} is shown.", "warn")
    if len(history.attachments) > 1:
        labels, bound = history.labels, url.bind(name, chosen.id)
        st.select_slider(label, labels, chosen.id, labels.__getitem__, **bound)
    return chosen


def _versus(runs: Sequence[tk.RunInfo], run: tk.RunInfo) -> str:
    """The run to compare with, which is this one for another step. Its project's come first."""
    names = {"": "Nothing", run.ref: "Another step"}
    others = sorted(runs, key=lambda each: each.project != run.project)
    chosen = url.get("versus")
    refs = [*dict.fromkeys([*names, *(each.ref for each in others), chosen])]
    bound = url.bind("versus", chosen, drop=["beside"])
    url.run_box("Compare with", refs, chosen, bound, format_func=lambda ref: names.get(ref, ref))
    return chosen


def _roles(moments: Sequence[Moment], likely: Roles) -> Roles:
    names = ["", *sorted({name for moment in moments for name in moment.fields})]

    # How a picture is read and coloured does not carry over to another field.
    stale = {"input": pictures.FIELD_SETTINGS, "prediction": pictures.OVERLAY_SETTINGS}

    def choose(role: str) -> str:
        return url.select(
            role.capitalize(),
            role,
            names,
            default=getattr(likely, role),
            text=lambda each: each or "None",
            drop=[*stale.get(role, ()), "drawn"],
        )

    return Roles(*map(choose, Roles._fields))
