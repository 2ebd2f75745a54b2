from typing import Any

import typer

from bidray.cli import common
from bidray.cli.evaluate import show_evaluation


def register(app: typer.Typer) -> None:
    @app.command()
    def quickstart(out: common.Out, address: common.Address = None, as_json: common.Json = False) -> None:
        """Simulate, train GAVE and IQL, sweep, and compare with the baselines, in a few minutes."""

        def work() -> dict[str, Any]:
            from bidray.tour import quickstart

            return quickstart(out, address=address)

        common.emit(work, _show, as_json)


def _show(answer: dict[str, Any]) -> None:
    from bidray import console

    rows = [row | {"policy": row["policy"].removeprefix(f"{answer['path']}/")} for row in answer["results"]]
    show_evaluation(answer | {"results": rows})
    console.say("\nTry next:")
    for command in answer["next"]:
        console.say(f"  {command}")
