"""Plotly figures as plain JSON, in the report's one style. Users' text enters them only through `label`."""

import html
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from bidray.reports.page import Figure

Trace = dict[str, Any]

INK, GREY, GRID = "#1c2430", "#7b8594", "#e9ecf1"
PALETTE = (
    *("#1f6fd6", "#e8710a", "#169c62", "#d1344b", "#8a4fd3", "#0fa5b8", "#c79a00", "#dd5cb0", "#8a5a36", "#78a913"),
    *("#173a85", "#f5a36b", "#0c5f43", "#85172d", "#b9a0ee", "#77b9f2", "#75700f", "#f19aa8", "#5a2382", "#6fd0a8"),
)
MAX_LABEL = 34


class Estimate(NamedTuple):
    name: str
    colour: str
    value: float
    interval: Sequence[float] | None


def label(text: object) -> str:
    """Text that plotly shows as it is: it would read tags, entities and `%{...}`."""
    text = " ".join(str(text).split())
    if len(text) > MAX_LABEL:
        text = f"{text[: MAX_LABEL // 2]}…{text[1 - MAX_LABEL // 2 :]}"
    return html.escape(text, quote=False).replace("%{", "&#37;{")


def numbers(values: Iterable[Any]) -> list[float | None]:
    """What is missing or not finite becomes a gap."""
    return [float(f"{value:.6g}") if value is not None and math.isfinite(value) else None for value in values]


def axis(title: str = "", style: str = "", **more: Any) -> dict[str, Any]:
    """`style` is a d3 format."""
    look = {"gridcolor": GRID, "zeroline": False, "automargin": True, "ticklabelstandoff": 4, "tickformat": style}
    if more.get("type") == "log":
        look |= {"minorloglabels": "complete"}
    return look | {"title": {"text": html.escape(title, quote=False), "standoff": 8}} | more


def named_axis(names: Sequence[object], **more: Any) -> dict[str, Any]:
    """Names at 0, 1, 2 and so on. Plotly's own categories would merge equal names and read some as dates."""
    ticks = {"tickvals": list(range(len(names))), "ticktext": [label(name) for name in names]}
    return axis(**{"range": [-0.5, len(names) - 0.5], **ticks, **more})


def rule(at: float, on: str) -> dict[str, Any]:
    """A dashed line across the chart, at a value on the axis `x` or `y`."""
    other = "y" if on == "x" else "x"
    span = {f"{on}0": at, f"{on}1": at, f"{other}ref": "paper", f"{other}0": 0, f"{other}1": 1}
    return {"type": "line", "line": {"color": GREY, "width": 1.2, "dash": "dash"}, **span}


def figure(
    data: Sequence[Trace], x: Mapping[str, Any], y: Mapping[str, Any], height: int = 290, **layout: Any
) -> Figure:
    """`height` leaves out the legend, which gets room below for as many names as it has."""
    names = [trace["name"] for trace in data if trace.get("showlegend")]
    legend_lines = math.ceil(len(names) * (max(map(len, names), default=0) + 8) / 70)
    look = {
        "height": height + 20 * legend_lines,
        "margin": {"l": 8, "r": 14, "t": 10, "b": 8},
        "font": {"family": "Helvetica Neue, Helvetica, Arial, sans-serif", "size": 12, "color": INK},
        "showlegend": bool(names),
        "legend": {
            "orientation": "h",
            "x": 0,
            "y": 0,
            "yref": "container",
            "yanchor": "bottom",
            "traceorder": "normal",
        },
        "hoverlabel": {"namelength": -1},
    }
    return {"data": list(data), "layout": look | {"xaxis": x, "yaxis": y} | layout}


def line(name: str, colour: str, x: Iterable[Any], y: Iterable[Any], dash: str = "solid", **more: Any) -> Trace:
    points = {"x": (across := numbers(x)), "y": numbers(y), "mode": "lines" if len(across) > 10 else "lines+markers"}
    look = {"line": {"color": colour, "width": 2, "dash": dash}, "marker": {"color": colour, "size": 5}}
    return {"type": "scatter", "name": label(name), "showlegend": True, **points, **look, **more}


def dots(name: str, x: Iterable[Any], y: Iterable[Any], marker: Mapping[str, Any], **more: Any) -> Trace:
    return line(name, "", x, y) | {"mode": "markers", "line": {}, "marker": marker} | more


def whiskers(values: Sequence[float], intervals: Sequence[Sequence[float] | None], colour: str) -> dict[str, Any]:
    ends = np.array([interval or (np.nan, np.nan) for interval in intervals], float).reshape(-1, 2)
    sides = {"array": numbers(ends[:, 1] - values), "arrayminus": numbers(values - ends[:, 0])}
    return {"type": "data", "symmetric": False, "color": colour, "thickness": 1.5, "width": 3, **sides}


def by_name(data: Sequence[Trace], names: Sequence[str], x: Mapping[str, Any], **layout: Any) -> Figure:
    """A line of the chart for each name, from the top down."""
    y = named_axis(names, range=[len(names) - 0.5, -0.5], fixedrange=True)
    return figure(data, x, y, 70 + 26 * max(len(names), 4), **layout)


def forest(estimates: Sequence[Estimate], x: Mapping[str, Any], **layout: Any) -> Figure:
    data = [
        dots(name, [value], [place], {"color": colour, "size": 9}, error_x=whiskers([value], [interval], colour))
        | {"showlegend": False, "hoverinfo": "x+name"}
        for place, (name, colour, value, interval) in enumerate(estimates)
    ]
    return by_name(data, [estimate.name for estimate in estimates], x, **layout)


def box(name: str, colour: str, place: int, values: np.ndarray) -> Trace:
    """The quartiles, with whiskers to the 5th and 95th percentile."""
    marks = numbers(np.percentile(values, [5, 25, 50, 75, 95]))
    parts = {key: [mark] for key, mark in zip(("lowerfence", "q1", "median", "q3", "upperfence"), marks, strict=True)}
    look = {"orientation": "h", "width": 0.55, "line": {"color": colour, "width": 1.5}, "hoverinfo": "x"}
    return {"type": "box", "name": label(name), "y": [place], **parts, **look}
