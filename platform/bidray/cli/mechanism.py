from typing import Annotated, Any

import typer

from bidray.cli import common
from bidray_envs.errors import BidrayError

EARNINGS = ("rpm", "ctr", "acr", "cvr", "gpm", "utility", "rpm_over_gsp", "rpm_over_optimal")
INCENTIVES = ("isic", "regret", "truthful_rpm", "monotonicity", "payment_error", "above_bid", "least_utility_over_gsp")


def register(app: typer.Typer) -> None:
    group = typer.Typer(help="Tune and compare auctions. `bidray train` makes deep-gsp and cga.", no_args_is_help=True)
    app.add_typer(group, name="mechanism")

    @group.command()
    def tune(
        data: common.Data,
        out: common.Out,
        overrides: common.Overrides = None,
        config: common.Config = None,
        as_json: common.Json = False,
    ) -> None:
        """Find the uGSP that maximises a weighted mix of metrics."""

        def work() -> dict[str, Any]:
            from bidray import mechanisms

            return mechanisms.tune(data, out, config=common.settings(config, overrides))

        common.emit(work, show_tuned, as_json)

    @group.command()
    def evaluate(
        words: Annotated[
            list[str],
            typer.Argument(
                help="gsp, first-price, vcg, page-vcg, optimal, or a folder from tune, train or sweep. Then settings.",
                metavar="MECHANISM... [KEY=VALUE]...",
            ),
        ],
        data: common.Data,
        split: common.Split = "test",
        config: common.Config = None,
        as_json: common.Json = False,
    ) -> None:
        """Measure what auctions earn, and how well they reward honest bids."""

        def work() -> dict[str, Any]:
            from bidray import mechanisms

            names, pairs = common.names_and_overrides(words)
            return mechanisms.evaluate(names, data, split=split, config=common.settings(config, pairs))

        common.emit(work, show_results, as_json)

    @group.command()
    def frontier(
        data: common.Data,
        out: common.Out,
        overrides: common.Overrides = None,
        metric: Annotated[str, typer.Option(help="What to trade against revenue: ctr, acr, cvr or gpm.")] = "ctr",
        weights: Annotated[
            str, typer.Option(help="The metric's weight at each point.", metavar="LIST")
        ] = "0,0.25,0.5,0.75",
        seeds: Annotated[int, typer.Option(help="Deep GSP runs at each point.")] = 3,
        config: common.Config = None,
        resume: common.Resume = False,
        as_json: common.Json = False,
    ) -> None:
        """Trace the trade-off curves of Deep GSP and a tuned uGSP."""

        def work() -> dict[str, Any]:
            try:
                points = [float(weight) for weight in weights.split(",")]
            except ValueError:
                raise BidrayError(f"--weights takes numbers such as 0,0.25,0.5, not {weights!r}") from None
            from bidray import mechanisms

            settings = common.settings(config, overrides)
            return mechanisms.frontier(
                data, out, metric=metric, weights=points, seeds=seeds, resume=resume, config=settings
            )

        common.emit(work, show_frontier, as_json)


def _cell(mean: Any, interval: list[float] | None) -> Any:
    half = float(f"{interval[1] - mean:.2g}") if interval else 0
    return f"{mean:.4g} ± {half:g}" if half > 1e-9 else mean


def _cells(row: dict[str, Any], names: list[str]) -> list[Any]:
    return [_cell(row[name], row["intervals"].get(name)) for name in names]


def show_tuned(result: dict[str, Any]) -> None:
    from bidray import console

    terms = result["terms"]
    console.table(["term", "value"], [*terms["bonus"].items(), *((key, terms[key]) for key in ("squash", "offset"))])
    console.table(["validation", "value"], result["validation"].items())
    console.say(f"mechanism: {result['path']}")


def show_results(result: dict[str, Any]) -> None:
    from bidray import console

    rows = result["results"]
    console.say(_describe_days(len(result["days"]), result["split"]))
    for columns in (("seeds", *EARNINGS), INCENTIVES):
        names = [name for name in columns if name in rows[0]]
        console.say("")
        console.table(["mechanism", *names], ([row["mechanism"], *_cells(row, names)] for row in rows))


def show_frontier(result: dict[str, Any]) -> None:
    from bidray import console

    names = ["rpm_over_gsp", f"{result['metric']}_over_gsp", "isic", "monotonicity", "least_utility_over_gsp"]
    rows = [["gsp", None, *_cells(result["gsp"], names), None]]
    for point in result["points"]:
        lead = _cell(point["lead"], point["lead_interval"])
        rows.append(["ugsp", point["weight"], *_cells(point["ugsp"], names), None])
        rows.append(["deep-gsp", point["weight"], *_cells(point["deep_gsp"], names), lead])
    console.say(_describe_days(len(result["days"]), "test"))
    console.table(["mechanism", "weight", *names, "lead"], rows)
    for note in result.get("notes", []):
        console.say(f"note: {note}")


def _describe_days(day_count: int, split: str) -> str:
    if day_count == 1:
        return f"1 {split} day, which gives no intervals and cannot rank mechanisms"
    return f"{day_count} {split} days, with 95% intervals"
