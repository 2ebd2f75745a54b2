from typing import Annotated, Any

import typer

from bidray.cli import common


def register(app: typer.Typer) -> None:
    @app.command()
    def leaderboard(
        algos: Annotated[
            list[str],
            typer.Argument(
                help='Algorithms, alone or with settings ("gave grounded=false"), and KEY=VALUE for all.',
                metavar="ALGO... [KEY=VALUE]...",
            ),
        ],
        data: common.Data,
        out: common.Out,
        seeds: Annotated[int, typer.Option(help="Runs of each algorithm.")] = 3,
        budget: Annotated[str, typer.Option(help="Multiples of the budget to replay.", metavar="LIST")] = "0.5,1,1.5",
        seats: Annotated[int, typer.Option(help="Seats a day in the live market; 0 skips it.")] = 2,
        market: common.LiveMarket = None,
        eval_data: common.EvalData = None,
        config: common.Config = None,
        resume: common.Resume = False,
        workers: Annotated[int | None, typer.Option(help="Runs at a time. Default: one per CPU.")] = None,
        address: common.Address = None,
        as_json: common.Json = False,
    ) -> None:
        """Train algorithms on one dataset and compare them on its test days."""

        def work() -> dict[str, Any]:
            from bidray.leaderboards import leaderboard

            names, shared = common.names_and_overrides(algos)
            return leaderboard(
                names,
                data,
                out,
                seeds=seeds,
                budget=budget,
                seats=seats,
                market=market,
                eval_data=eval_data,
                resume=resume,
                workers=workers,
                address=address,
                config=common.settings(config, shared),
            )

        common.emit(work, show_leaderboard, as_json)


def show_leaderboard(board: dict[str, Any]) -> None:
    from bidray import console
    from bidray.console import with_interval

    budgets = board["terms"]["budgets"]

    def cells(row: dict[str, Any]) -> list[Any]:
        shares = [with_interval(each["share_of_optimum"], each["interval"], ".3f") for each in row["replay"]]
        behind, live = row.get("behind_leader", {}), row["market"] or {}
        live_behind = row.get("live_behind_leader", {})
        excess = {each["budget"]: f"{each['cpa_excess']:.1%}" for each in row["replay"]}
        return [
            *(row["name"], row["learns_from"], row["seeds"], *(shares or [None] * len(budgets))),
            with_interval(behind.get("difference"), behind.get("interval"), ".3f"),
            excess.get(1.0, excess.get(budgets[0])),
            live.get("expected_score"),
            with_interval(live_behind.get("difference"), live_behind.get("interval"), ".2f"),
            with_interval(live.get("score"), live.get("score_interval"), ".1f"),
            row["cpu_seconds"] and round(row["cpu_seconds"]),
        ]

    header = ["policy", "learns from", "seeds", *(f"share at {budget:.0%}" for budget in budgets)]
    header += ["behind leader", "CPA excess", "live expected", "live behind", "live score", "CPU s"]
    console.table(header, map(cells, board["rows"]))
    for row in board["rows"]:
        for error in row["errors"]:
            console.say(f"note: {row['name']}: {error}")
    for note in board["notes"]:
        console.say(f"note: {note}")
