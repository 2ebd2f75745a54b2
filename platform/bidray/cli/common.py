"""Options and output that the commands share."""

import json
import os
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer

from bidray_envs.errors import BidrayError

Out = Annotated[str, typer.Option(help="Where to write: a new folder or a URI.", metavar="PATH")]
Data = Annotated[str, typer.Option(help="A dataset folder or URI.", metavar="DATASET")]
EvalData = Annotated[str | None, typer.Option(help="A dataset with curves to validate on.", metavar="DATASET")]
Seed = Annotated[int, typer.Option(help="Random seed.")]
Resume = Annotated[bool, typer.Option("--resume", help="Continue the work in --out, or start it if there is none.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]
Address = Annotated[
    str | None, typer.Option(help="A running Ray cluster, or auto. Default: embedded Ray.", metavar="HOST:PORT")
]
Workers = Annotated[int | None, typer.Option(help="Simulator actors. Default: one per CPU.")]
Config = Annotated[str | None, typer.Option(help="A YAML file of settings.", metavar="FILE")]
Overrides = Annotated[
    list[str] | None, typer.Argument(help="Settings that win over --config.", metavar="[KEY=VALUE]...")
]
Split = Annotated[str, typer.Option(help="test, validation, train or all.")]
Days = Annotated[str | None, typer.Option(help="Only these days, as in 7-20,25.", metavar="LIST")]
LiveMarket = Annotated[
    str | None, typer.Option(help="The live market. Default: the dataset's own.", metavar="NAME|FILE")
]
ScoreExponent = Annotated[float | None, typer.Option(help="Of the CPA penalty. Default: the one trained for, or 2.")]
Files = Annotated[list[str], typer.Argument(help="CSV or Parquet files, folders or zip archives.", metavar="FILE...")]
Columns = Annotated[
    list[str] | None, typer.Option(help="What your files call a column. Repeatable.", metavar="NAME=YOURS")
]
Encoding = Annotated[str | None, typer.Option(help="Of text files. Default: utf-8.", metavar="NAME")]


def settings(config: str | None, overrides: list[str] | None) -> dict[str, Any]:
    from bidray_envs.settings import layered, parse_overrides

    return layered(config, parse_overrides(overrides or []))


def names_and_overrides(words: list[str]) -> tuple[list[str], list[str]]:
    overrides = [word for word in words if "=" in word and word.partition("=")[0].isidentifier()]
    return [word for word in words if word not in overrides], overrides


def column_mapping(words: list[str] | None) -> dict[str, str]:
    pairs = [pair for word in words or [] for pair in word.split(",")]
    mapping: dict[str, str] = {}
    for pair in pairs:
        name, _, title = pair.partition("=")
        if not (name and title):
            raise BidrayError(f"expected --column NAME=YOURS, as in budget=daily_cap, but got {pair!r}")
        if mapping.setdefault(name, title) != title:
            raise BidrayError(f"--column maps {name} to both {mapping[name]!r} and {title!r}; pass one of them")
    return mapping


def emit(work: Callable[[], dict[str, Any]], show: Callable[[dict[str, Any]], None], as_json: bool) -> None:
    """Do the work and print its result. Whatever libraries or users' code print meanwhile goes to standard error."""
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        result = work()
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)
    if as_json:
        print(json.dumps(result, allow_nan=False))
    else:
        show(result)


def show_facts(summary: dict[str, Any]) -> None:
    """A summary's plain entries, one a line."""
    from bidray import console

    facts = [item for item in summary.items() if item[0] not in ("kind", "path") and not isinstance(item[1], dict)]
    console.table([summary["kind"], summary["path"]], facts)
