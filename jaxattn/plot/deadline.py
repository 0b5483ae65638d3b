"""The figure of a policy: where it goes on, and one subject's way through it."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator

from jaxattn.deadline import Action, Continuation
from jaxattn.plot.common import label, remove_frames
from jaxattn.tables.problems import NamedProblem

_MOST_NAMED = 12
_AT_ONCE = ("#DCEBF5", "#FBE3D2")
_AFTER_WAITING = ("#8FBFE0", "#F0A46C")


class Subject(NamedTuple):
    """The belief at each time, the samples, and for a simulation the true states and the end."""

    title: str
    beliefs: np.ndarray
    sample_times: np.ndarray
    sample_states: np.ndarray
    states: np.ndarray | None
    end: str = ""


def _belief_limits(continuation: Continuation, subject: Subject) -> tuple[float, float]:
    shown = np.concatenate(
        [continuation.lower.ravel(), continuation.upper.ravel(), subject.beliefs]
    )
    shown = np.append(shown[(shown > 0) & (shown < 1)], [0.2, 0.8])
    return max(shown.min() / 3, 1e-4), 1 - max((1 - shown.max()) / 3, 1e-4)


def _belief_axis(axes: Axes, named: NamedProblem, limits: tuple[float, float]) -> None:
    ticks = [p for p in (1e-3, 0.01, 0.1, 0.5, 0.9, 0.99, 0.999) if limits[0] < p < limits[1]]
    axes.set(yscale="logit", ylim=limits, ylabel=f"Belief in {label(named.hypotheses[1])}")
    axes.set_yticks(ticks, [f"{100 * p:g}%" for p in ticks])
    axes.yaxis.set_minor_locator(NullLocator())


def _boxes(rows: pd.DataFrame, limits: tuple[float, float], **style: object) -> PolyCollection:
    times = rows.time.to_numpy()[:, None] + [-0.5, 0.5, 0.5, -0.5]
    beliefs = rows[["belief_from", "belief_from", "belief_to", "belief_to"]].to_numpy()
    corners = np.stack([times, beliefs.clip(*limits)], -1)
    return PolyCollection(list(corners), linewidths=0, antialiased=False, **style)  # type: ignore[arg-type]


def _policy(
    axes: Axes, named: NamedProblem, rows: pd.DataFrame, limits: tuple[float, float]
) -> None:
    for hypothesis, name in enumerate(map(label, named.hypotheses)):
        for waits, colours, words in ((False, _AT_ONCE, ""), (True, _AFTER_WAITING, "wait, then ")):
            own = rows[(rows.action == hypothesis) & ((rows.delay > 0) == waits)]
            if len(own):
                style = {"facecolor": colours[hypothesis], "label": f"{words}declare {name}"}
                axes.add_collection(_boxes(own, limits, **style), autolim=False)
    if len(sampling := rows[rows.action == Action.SAMPLE]):
        boxes = _boxes(sampling, limits, array=sampling.delay.to_numpy(), cmap="viridis")
        boxes.set_clim(sampling.delay.min() - 0.5, sampling.delay.max() + 0.5)
        axes.add_collection(boxes, autolim=False)
        ticks = MaxNLocator(integer=True, min_n_ticks=1)
        axes.figure.colorbar(boxes, ax=axes, label="Delay before the next sample", ticks=ticks)
    state = label(named.states.names[rows.state.iloc[0]])
    axes.set(title=f"The policy, just after seeing {state}", xlim=(-0.5, rows.time.max() + 0.5))


def _beliefs(axes: Axes, ends: Continuation, subject: Subject, limits: tuple[float, float]) -> None:
    at = (subject.sample_times, subject.sample_states)
    bars: dict[str, Any] = {"color": "#A9D8B8", "linewidth": 9}
    axes.vlines(
        at[0], ends.lower[at].clip(*limits), ends.upper[at].clip(*limits), label="go on", **bars
    )
    axes.vlines(at[0], ends.resumes[at].clip(*limits), limits[1], **bars)
    beliefs = subject.beliefs.clip(*limits)
    axes.plot(beliefs, color="black", drawstyle="steps-post", clip_on=False)
    axes.plot(at[0], beliefs[at[0]], "o", color="black", label="state seen", clip_on=False)
    if subject.end:
        end = label(subject.end)
        axes.plot(
            beliefs.size - 1, beliefs[-1], "X", color="#D55E00", ms=11, label=end, clip_on=False
        )
    axes.set(title=subject.title)


def _states(axes: Axes, named: NamedProblem, subject: Subject) -> None:
    names, levels = named.states.names, named.states.levels
    heights = np.arange(len(names)) if levels is None else levels
    if subject.states is not None:
        axes.plot(heights[subject.states], color="#999999", drawstyle="steps-post", label="unseen")
    axes.plot(
        subject.sample_times, heights[subject.sample_states], "o", color="black", label="seen"
    )
    if levels is None:
        every = -(-len(names) // _MOST_NAMED)
        axes.set_yticks(heights[::every], [label(name) for name in names[::every]])
        axes.set_ylim(-0.5, len(names) - 0.5)
    else:
        axes.axhline(named.states.threshold, color="#D55E00", linestyle=":", label="threshold")
    axes.set(title="The subject's state")


def figure(
    named: NamedProblem, rows: pd.DataFrame, continuation: Continuation, subject: Subject
) -> Figure:
    """Draw one state's rows of `deadline.regions`, and a subject's beliefs and states."""
    result = Figure(figsize=(13, 4.6), layout="constrained")
    policy, beliefs, states = result.subplots(1, 3, width_ratios=[1.25, 1, 0.85])
    limits = _belief_limits(continuation, subject)
    for axes in (policy, beliefs):
        _belief_axis(axes, named, limits)
    _policy(policy, named, rows, limits)
    _beliefs(beliefs, continuation, subject, limits)
    _states(states, named, subject)
    length = max(subject.beliefs.size - 1, 4)
    for axes in (beliefs, states):
        axes.set_xlim(-0.05 * length, 1.05 * length)
    for axes in (policy, beliefs, states):
        axes.set_xlabel(f"Time ({label(named.step_name)})")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        if axes.get_legend_handles_labels()[0]:
            place = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.15)}
            axes.legend(frameon=False, ncols=2 if axes is policy else 3, **place)
    return remove_frames(result)
