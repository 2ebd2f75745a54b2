from typing import Annotated, Any

import typer

from bidray.cli import common

LISTED = 30  # files or days; --json has them all

DecimalMark = Annotated[
    str | None,
    typer.Option(help="For numbers such as 1,200. Default: as the file's other numbers.", metavar="point|comma"),
]
DateOrder = Annotated[
    str | None,
    typer.Option(help="For dates such as 03/04/2024. Default: as the other dates.", metavar="day-first|month-first"),
]


def register(app: typer.Typer) -> None:
    @app.command("import")
    def import_logs(
        files: common.Files,
        out: common.Out,
        impressions: Annotated[bool, typer.Option("--impressions", help="Store the impressions too.")] = False,
        column: common.Columns = None,
        ticks: Annotated[int | None, typer.Option(help="Ticks in a day. Default: read from the files.")] = None,
        first_tick: Annotated[int | None, typer.Option(help="The number of a day's first tick. Default: 0.")] = None,
        days: common.Days = None,
        exclude_days: Annotated[str | None, typer.Option(help="Leave these days out.", metavar="LIST")] = None,
        revenue: Annotated[bool, typer.Option("--revenue", help="Values are revenue, and may exceed 1.")] = False,
        mixed: Annotated[bool, typer.Option("--mixed", help="Accept days of very different scale.")] = False,
        encoding: common.Encoding = None,
        decimal: DecimalMark = None,
        date_order: DateOrder = None,
        config: common.Config = None,
        as_json: common.Json = False,
    ) -> None:
        """Make a dataset from impression logs or trajectory files."""
        from bidray import importing

        common.emit(
            lambda: importing.import_logs(
                files,
                out,
                impressions=impressions,
                columns=common.column_mapping(column),
                ticks=ticks,
                first_tick=first_tick,
                days=days,
                exclude_days=exclude_days,
                revenue=revenue,
                mixed=mixed,
                encoding=encoding,
                decimal=decimal,
                date_order=date_order,
                config=config,
            ),
            _show,
            as_json,
        )


def _show(result: dict[str, Any]) -> None:
    from bidray.console import say, table

    files, by_day = result["files"], result["by_day"]
    for file in files[:LISTED]:
        say(f"Read {file['rows']:,} rows of {result['source']} from {file['path']}")
    if files[LISTED:]:
        say(f"Read {sum(file['rows'] for file in files[LISTED:]):,} rows from {len(files) - LISTED:,} more files")
    if result["skipped"]:
        say(f"Skipped, as not logs: {_some(result['skipped'])}")
    if ignored := sorted({title for file in files for title in file["ignored_columns"]}):
        say(f"Ignored columns: {_some([repr(title) for title in ignored])}")
    for what, count in result["repairs"].items():
        say(f"  {what}: {count:,}")
    if agreement := result["agreement"]:
        say(_describe_agreement(agreement))
    for note in result["notes"]:
        say(f"Note: {note}.")
    say("")
    if len(by_day) > LISTED:
        say(f"The last {LISTED} days; --json has all:")
    table(["day", "conversions", "expected", "ratio", ""], map(_day, by_day[-LISTED:]))
    if immature := [str(day["day"]) for day in by_day if day["immature"]]:
        days = ",".join(immature[-LISTED:])
        say(f"Conversions may still be arriving on the marked days. To leave them out: --exclude-days {days}")
    say("")
    counts = f"days {result['days']:,}, ticks {result['ticks']:,}, trajectories {result['trajectories']:,}"
    say(f"Wrote {result['path']}: {counts}, {'with' if result['has_curves'] else 'without'} curves.")


def _describe_agreement(agreement: dict[str, Any]) -> str:
    def compare(quantity: str, number_format: str) -> str:
        replayed, logged = agreement[f"replayed_{quantity}"], agreement[f"logged_{quantity}"]
        share = f" ({replayed / logged:.1%})" if logged else ""
        return f"{quantity} {replayed:{number_format}} against {logged:{number_format}} logged{share}"

    return f"Agreement of the logged bids under replay: {compare('wins', ',')}, {compare('spend', ',.6g')}."


def _day(day: dict[str, Any]) -> list[object]:
    ratio = f"{day['conversions'] / day['expected']:.2f}" if day["expected"] else None
    return [day["day"], day["conversions"], day["expected"], ratio, "immature?" if day["immature"] else ""]


def _some(names: list[str]) -> str:
    return ", ".join(names[:LISTED]) + (f" and {len(names) - LISTED:,} more" if names[LISTED:] else "")
