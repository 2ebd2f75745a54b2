from typing import Annotated, Any

import typer

from bidray.cli import common


def register(app: typer.Typer) -> None:
    @app.command()
    def report(
        paths: Annotated[
            list[str],
            typer.Argument(
                help="A run, sweep, leaderboard or policy; pid, online-lp, fixed:K or FILE.py:Class.", metavar="PATH..."
            ),
        ],
        data: common.Data,
        out: Annotated[str, typer.Option(help="The new HTML file, or a URI.", metavar="FILE.html")],
        baseline: Annotated[
            str, typer.Option(help="The policy, or leaderboard row, to compare with.", metavar="POLICY")
        ] = "pid",
        budget: Annotated[
            str | None,
            typer.Option(help="Multiples of the budget. Default: a leaderboard's, or 0.5,1,1.5.", metavar="LIST"),
        ] = None,
        score_exponent: common.ScoreExponent = None,
        as_json: common.Json = False,
    ) -> None:
        """Write one offline HTML file that compares policies and shows how they bid and trained."""

        def work() -> dict[str, Any]:
            from bidray.reports import report

            return report(paths, data, out, baseline=baseline, budget=budget, score_exponent=score_exponent)

        common.emit(work, _show, as_json)


def _show(answer: dict[str, Any]) -> None:
    from bidray import console

    for note in answer["notes"]:
        console.say(f"note: {note}")
    console.say(f"{answer['path']}: {answer['charts']} charts, {answer['bytes'] / 1e6:.1f} MB")
