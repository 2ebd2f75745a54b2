from typing import Annotated, Any

import typer

from bidray.cli import common


def register(app: typer.Typer) -> None:
    @app.command()
    def evaluate(
        policies: Annotated[
            list[str],
            typer.Argument(
                help="A run, sweep or policy folder, pid, online-lp, fixed:K or FILE.py:Class.", metavar="POLICY..."
            ),
        ],
        data: common.Data,
        split: common.Split = "test",
        days: common.Days = None,
        budget: Annotated[
            str, typer.Option(help="Multiples of each campaign's budget, such as 0.5,1,1.5.", metavar="LIST")
        ] = "1",
        protocol: Annotated[str, typer.Option(help="replay (logged prices) or market (live rivals).")] = "replay",
        market: common.LiveMarket = None,
        seed: Annotated[int, typer.Option(help="Seeds replay's conversions, and live days for imported data.")] = 0,
        seats: Annotated[int, typer.Option(help="Seats a day that the policy takes in turn, when live.")] = 4,
        score_exponent: common.ScoreExponent = None,
        against: Annotated[
            str | None, typer.Option(help="Also compare with this policy, day by day.", metavar="POLICY")
        ] = None,
        workers: common.Workers = None,
        address: common.Address = None,
        as_json: common.Json = False,
    ) -> None:
        """Judge policies on held-out days, against the best possible."""

        def work() -> dict[str, Any]:
            from bidray.evaluation import evaluate

            return evaluate(
                policies,
                data,
                split=split,
                days=days,
                budget=budget,
                protocol=protocol,
                market=market,
                seed=seed,
                seats=seats,
                score_exponent=score_exponent,
                against=against,
                workers=workers,
                address=address,
            )

        common.emit(work, show_evaluation, as_json)


def show_evaluation(answer: dict[str, Any]) -> None:
    from bidray import console
    from bidray.console import counted, with_interval

    def cells(row: dict[str, Any]) -> dict[str, Any]:
        lead = row.get("paired", {})
        shares = {"budget use": "budget_use", "over CPA": "over_cpa_share", "median stray": "stray"}
        return {
            "policy": row["policy"],
            "budget": f"{row['budget']:.0%}",
            "share of optimum": with_interval(row.get("share_of_optimum"), row.get("interval"), ".3f"),
            "expected score": with_interval(row.get("expected_score"), row.get("expected_score_interval"), ".1f"),
            "score": with_interval(row.get("score"), row.get("score_interval"), ".1f"),
            **{title: f"{row[key]:.0%}" if key in row else None for title, key in shares.items()},
            "multiplier / logged": row.get("median_ratio"),
            "paired lead": with_interval(lead.get("difference"), lead.get("interval"), "+.3f"),
        }

    rows = [cells(row) for row in answer["results"]]
    header = [title for title in rows[0] if any(row[title] is not None for row in rows)]
    days, episodes = counted(len(answer["days"]), "day"), counted(answer["results"][0]["episodes"], "advertiser-day")
    console.say(f"{answer['protocol']}: {days}, {episodes}")
    console.table(header, ([row[title] for title in header] for row in rows))
    for note in answer["notes"]:
        console.say(f"note: {note}")
