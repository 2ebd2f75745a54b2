"""Progress and notes on standard error, tables on standard output. Users' text is never read as markup."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from time import monotonic

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

LOG_SECONDS = 10


def _console(stderr: bool) -> Console:
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 1_000  # a log or pipe gets whole lines
    return console


def note(message: str) -> None:
    _console(stderr=True).print(message, soft_wrap=True)


def say(message: str) -> None:
    _console(stderr=False).print(message, soft_wrap=True)


def quietly[Result](function: Callable[..., Result], *arguments: object) -> Result:
    """Call `function` without its notes and progress: for work on actors, whose caller reports on the whole."""
    with redirect_stderr(StringIO()):
        return function(*arguments)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    grid = Table(box=None, pad_edge=False, header_style="bold")
    for index, title in enumerate(header):
        grid.add_column(title, justify="right" if index else "left", overflow="fold")
    for row in rows:
        grid.add_row(*(_cell(value) for value in row))
    _console(stderr=False).print(grid)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def with_interval(value: float | None, interval: Sequence[float] | None, style: str) -> str | None:
    if value is None:
        return None
    return f"{value:{style}}" + (f" ± {(interval[1] - interval[0]) / 2:{style.lstrip('+')}}" if interval else "")


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1_000 else f"{value:.4g}"
    return "-" if value is None else str(value)


@contextmanager
def progress(what: str, total: float, done: float = 0) -> Iterator[Callable[[float], None]]:
    """Yield `advance(amount)`. A terminal gets a bar; a log gets a line every few seconds."""
    console = _console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    logged = monotonic()
    with Progress(*columns, console=console, disable=not console.is_terminal, redirect_stdout=False) as bar:
        task = bar.add_task(what, total=total, completed=int(done))

        def advance(amount: float) -> None:
            nonlocal logged
            bar.advance(task, amount)
            if not console.is_terminal and (bar.finished or monotonic() - logged > LOG_SECONDS):
                logged = monotonic()
                note(f"{what}: {bar.tasks[0].completed:,.0f} of {total:,.0f}")

        yield advance
