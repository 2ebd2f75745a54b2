from typing import Annotated, Any

import typer

from bidray.cli.common import Address, Config, Json, Out, Overrides, Resume, Seed, Workers, emit, settings, show_facts


def register(app: typer.Typer) -> None:
    @app.command()
    def simulate(
        days: Annotated[int, typer.Option(help="How many days to simulate.")],
        out: Out,
        overrides: Overrides = None,
        market: Annotated[str, typer.Option(help="sparse, dense or a YAML file.", metavar="NAME|FILE")] = "sparse",
        seed: Seed = 0,
        workers: Workers = None,
        curves: Annotated[bool, typer.Option(help="Store response curves, which replay evaluation needs.")] = True,
        impressions: Annotated[bool, typer.Option("--impressions", help="Store every impression too.")] = False,
        seat: Annotated[
            list[str] | None, typer.Option(help="A policy that takes one seat each day. Repeatable.", metavar="POLICY")
        ] = None,
        config: Config = None,
        resume: Resume = False,
        address: Address = None,
        as_json: Json = False,
    ) -> None:
        """Simulate days of an ad market into a dataset. KEY=VALUE changes the market, as in volume=20000."""

        def work() -> dict[str, Any]:
            from bidray.simulation import simulate

            return simulate(
                market,
                days=days,
                out=out,
                seed=seed,
                workers=workers,
                curves=curves,
                impressions=impressions,
                resume=resume,
                address=address,
                seats=seat or (),
                config=settings(config, overrides),
            )

        emit(work, show_facts, as_json)
