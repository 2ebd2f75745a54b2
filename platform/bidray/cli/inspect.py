from typing import Annotated, Any

import typer

from bidray.cli import common
from bidray.cli.leaderboard import show_leaderboard
from bidray.cli.mechanism import show_frontier
from bidray.cli.sweep import show_sweep
from bidray.cli.train import show_run


def register(app: typer.Typer) -> None:
    @app.command()
    def inspect(
        path: Annotated[str, typer.Argument(help="A folder or URI.", metavar="PATH")], as_json: common.Json = False
    ) -> None:
        """Summarise a dataset, run, sweep, leaderboard or policy."""

        def work() -> dict[str, Any]:
            from bidray.inspection import inspect

            return inspect(path)

        common.emit(work, _show, as_json)


def _show_dataset(summary: dict[str, Any]) -> None:
    totals = {key: value for key, value in (summary["agreement"] or {}).items() if not isinstance(value, list)}
    agreement = {f"agreement: {key}": value for key, value in totals.items()}
    omitted = [key for key in ("agreement", "replay_refusal") if summary[key] is None]
    common.show_facts({key: value for key, value in summary.items() if key not in omitted} | agreement)


def _show_run_summary(summary: dict[str, Any]) -> None:
    from bidray import console

    show_run(summary)
    for note in summary["notes"]:
        console.say(f"note: {note}")


def _show(summary: dict[str, Any]) -> None:
    if summary["kind"] == "frontier" and summary["points"]:
        return show_frontier(summary)
    shows = {
        "dataset": _show_dataset,
        "run": _show_run_summary,
        "sweep": show_sweep,
        "leaderboard": show_leaderboard,
    }
    shows.get(summary["kind"], common.show_facts)(summary)
