"""What a report is made of, and its HTML. Every string here is plain text, which the template escapes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from plotly.offline import get_plotlyjs

Figure = dict[str, Any]  # plotly's `data` and `layout`


@dataclass
class Chart:
    title: str
    reading: str  # how to read it
    figure: Figure


@dataclass
class Table:
    """A column with no value at all is left out. `colours` mark the rows."""

    title: str
    reading: str
    rows: Sequence[dict[str, Any]]
    colours: Sequence[str] = ()

    @property
    def header(self) -> list[str]:
        titles = dict.fromkeys(title for row in self.rows for title in row)
        return [title for title in titles if any(row.get(title) is not None for row in self.rows)]


@dataclass
class Panel:
    """Charts side by side, `columns` to a line, above tables."""

    charts: Sequence[Chart] = ()
    tables: Sequence[Table] = ()
    title: str = ""
    reading: str = ""
    columns: int = 2


@dataclass
class Section:
    title: str
    reading: str
    panels: list[Panel]


@dataclass
class Page:
    about: str = ""
    headlines: list[tuple[str, str, str]] = field(default_factory=list)  # what, its value, a remark
    notes: list[str] = field(default_factory=list)
    sections: list[Section] = field(default_factory=list)

    @property
    def charts(self) -> list[Chart]:
        return [chart for section in self.sections for panel in section.panels for chart in panel.charts]

    def html(self) -> bytes:
        templates = Environment(
            loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
        )
        templates.policies["json.dumps_kwargs"] = {"allow_nan": False, "separators": (",", ":")}
        return templates.get_template("report.html").render(page=self, plotly=get_plotlyjs()).encode(errors="replace")
