from collections.abc import Callable
from typing import Annotated, Any

import typer

from bidray.cli import common
from bidray.cli.common import Config, Data, Json, Out, Overrides, Seed, Split
from bidray.cli.importing import DateOrder, DecimalMark

Policy = Annotated[str, typer.Argument(help="A run, sweep or policy folder of pid-gains.", metavar="POLICY")]
LogData = Annotated[str, typer.Option("--data", help="A log from `pacing explore` or `pacing import`.", metavar="LOG")]
Campaigns = Annotated[int, typer.Option(help="Campaigns in one test.")]
Result = dict[str, Any]
METRICS = ("cpc", "spend", "clicks")


def register(app: typer.Typer) -> None:
    group = typer.Typer(help="Learn which gains to give a PID pacer each day.", no_args_is_help=True)
    app.add_typer(group, name="pacing")

    @group.command()
    def explore(
        data: Data, out: Out, overrides: Overrides = None, seed: Seed = 0, config: Config = None, as_json: Json = False
    ) -> None:
        """Tune the default gains, then log multi-day campaigns whose gains are drawn at random."""
        _run("explore", (data, out), {"seed": seed}, config, overrides, _show_log, as_json)

    @group.command("import")
    def import_logs(
        files: common.Files,
        out: Out,
        column: common.Columns = None,
        step: Annotated[float | None, typer.Option(help="The share by which gains moved. Default: 0.2.")] = None,
        propensity: Annotated[float | None, typer.Option(help="Of every action, if no column gives it.")] = None,
        encoding: common.Encoding = None,
        decimal: DecimalMark = None,
        date_order: DateOrder = None,
        config: Config = None,
        as_json: Json = False,
    ) -> None:
        """Make a log from your own exploration: one row per campaign and day."""
        columns = column and common.column_mapping(column)
        given = {"columns": columns, "step": step, "propensity": propensity, "encoding": encoding}
        given |= {"decimal": decimal, "date_order": date_order}
        options = {name: value for name, value in given.items() if value is not None}
        _run("import_logs", (files, out), options, config, None, _show_log, as_json)

    @group.command()
    def tune(
        policy: Policy,
        data: Data,
        out: Annotated[str, typer.Option(help="A new YAML file, for --config.", metavar="FILE")],
        overrides: Overrides = None,
        max_spend_loss: Annotated[float, typer.Option(help="The share of spend that may be given up.")] = 0.0015,
        campaigns: Campaigns = 2_000,
        seed: Seed = 0,
        config: Config = None,
        as_json: Json = False,
    ) -> None:
        """Choose how to merge the two heads, by A/B tests on the validation days."""
        options = {"max_spend_loss": max_spend_loss, "campaigns": campaigns, "seed": seed}
        _run("tune", (policy, data, out), options, config, overrides, _show_tuning, as_json)

    @group.command()
    def estimate(
        policy: Policy,
        data: LogData,
        overrides: Overrides = None,
        split: Split = "test",
        days: common.Days = None,
        config: Config = None,
        as_json: Json = False,
    ) -> None:
        """Estimate the one-day lift from a log: IPS, self-normalised and doubly robust."""
        _run("estimate", (policy, data), {"split": split, "days": days}, config, overrides, _show_estimates, as_json)

    @group.command()
    def ab(
        policy: Policy,
        data: Data,
        overrides: Overrides = None,
        split: Split = "test",
        campaigns: Campaigns = 1_000,
        repeats: Annotated[int, typer.Option(help="Tests on resampled days, which give the intervals.")] = 20,
        seed: Seed = 0,
        config: Config = None,
        as_json: Json = False,
    ) -> None:
        """Simulate an A/B test of whole campaigns against the default gains."""
        options = {"split": split, "campaigns": campaigns, "repeats": repeats, "seed": seed}
        _run("ab", (policy, data), options, config, overrides, _show_ab, as_json)

    @group.command()
    def table(
        policy: Policy,
        data: LogData,
        out: Annotated[str, typer.Option(help="A new .parquet or .csv file.", metavar="FILE")],
        overrides: Overrides = None,
        day: Annotated[int | None, typer.Option(help="Default: the log's last.")] = None,
        seed: Seed = 0,
        config: Config = None,
        as_json: Json = False,
    ) -> None:
        """Write one day's lookup table of gains."""
        _run("table", (policy, data, out), {"day": day, "seed": seed}, config, overrides, _show_table, as_json)


def _run(
    function: str,
    arguments: tuple[Any, ...],
    options: dict[str, Any],
    config: str | None,
    overrides: list[str] | None,
    show: Callable[[Result], None],
    as_json: bool,
) -> None:
    from bidray import console, pacing

    def show_with_notes(result: Result) -> None:
        show(result)
        for note in result["notes"]:
            console.say(f"Note: {note}.")

    settings = common.settings(config, overrides)
    common.emit(lambda: getattr(pacing, function)(*arguments, config=settings, **options), show_with_notes, as_json)


def _lifts(rows: list[Result], *labels: str) -> None:
    from bidray import console

    def cell(row: Result, name: str) -> str | None:
        bounds = row.get(f"{name}_interval")
        shown = f" [{bounds[0]:+.2%}, {bounds[1]:+.2%}]" if bounds else ""
        return None if row[name] is None else f"{row[name]:+.2%}{shown}"

    cells = ([*(row[label] for label in labels), *(cell(row, name) for name in METRICS)] for row in rows)
    console.table([*labels, *METRICS], cells)


def _show_log(log: Result) -> None:
    from bidray.console import say

    for file in log.get("files", ()):
        ignored = ", ".join(map(repr, file["ignored_columns"]))
        say(f"Read {file['path']}" + (f", without {ignored}" if ignored else ""))
    for path in log.get("skipped", ()):
        say(f"Skipped, as not a log: {path}")
    for what, count in log.get("repairs", {}).items():
        say(f"  {what}: {count:,}")
    if log["controller"]:
        say("Default controller: " + " ".join(f"{name}={value:.4g}" for name, value in log["controller"].items()))
    days = ", ".join(f"{name} {count:,}" for name, count in log["days"].items())
    say(f"Wrote {log['path']}: campaigns {log['campaigns']:,}, explored rows {log['explored']:,}; days: {days}.")


def _show_tuning(result: Result) -> None:
    from bidray.console import say

    _lifts(result["curves"], "shape", "horizon", "cost_weight")
    say(f"Lifts are on the validation days. The first row is in {result['path']}; pass it as --config.")


def _show_estimates(result: Result) -> None:
    from bidray.console import say

    _lifts(result["estimates"], "segment", "estimator")
    rows = f"{result['rows']:,} rows, worth {result['effective_rows']:,.0f} after weighting"
    say(f"One-day lifts with 95% intervals, from {rows}. Guarded: {result['guarded']:.1%}.")


def _show_ab(result: Result) -> None:
    from bidray import console

    columns = ("arm", "spend", "clicks", "cpc", "budget_use")
    console.table(columns, ([arm[name] for name in columns] for arm in result["arms"]))
    console.say("")
    _lifts(result["lifts"], "segment")
    console.say(f"Intervals are 95%, for one test of {result['campaigns']:,} campaigns on {result['days']:,} days.")


def _show_table(result: Result) -> None:
    from bidray.console import say

    counts = f"campaigns {result['campaigns']:,}, guarded {result['guarded']:.1%}"
    say(f"Wrote {result['path']}: day {result['day']}, {counts}.")
