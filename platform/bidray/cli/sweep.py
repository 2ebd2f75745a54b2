from typing import Annotated, Any

import typer

from bidray.cli import common


def register(app: typer.Typer) -> None:
    @app.command()
    def sweep(
        name: Annotated[
            str, typer.Argument(help="gave-value-loss, another shipped sweep, or a YAML file.", metavar="NAME|FILE")
        ],
        data: common.Data,
        out: common.Out,
        overrides: common.Overrides = None,
        trials: Annotated[int | None, typer.Option(help="How many settings to try.")] = None,
        seeds: Annotated[int | None, typer.Option(help="Runs per trial.")] = None,
        seed: Annotated[int | None, typer.Option(help="The first run's seed, and the search's.")] = None,
        retrain: Annotated[
            int | None, typer.Option(help="Fresh seeds for winner and defaults on the test days; 0 skips this.")
        ] = None,
        concurrency: Annotated[int | None, typer.Option(help="Trials at a time. Default: all that fit.")] = None,
        gpus: Annotated[float | None, typer.Option(help="Each trial's share of a GPU, 0 to 1.")] = None,
        eval_data: common.EvalData = None,
        config: common.Config = None,
        resume: common.Resume = False,
        address: common.Address = None,
        as_json: common.Json = False,
    ) -> None:
        """Search an algorithm's settings with Ray Tune. KEY=VALUE pins a setting."""

        def work() -> dict[str, Any]:
            from bidray import sweeps

            return sweeps.sweep(
                name,
                data,
                out,
                trials=trials,
                seeds=seeds,
                seed=seed,
                retrain=retrain,
                concurrency=concurrency,
                gpus=gpus,
                eval_data=eval_data,
                resume=resume,
                config=common.settings(config, overrides),
                address=address,
            )

        common.emit(work, show_sweep, as_json)


def show_sweep(sweep: dict[str, Any]) -> None:
    from bidray import console
    from bidray.sweeps.record import NOISE_VERDICTS

    searched, objective = list(sweep["spec"]["space"]), sweep["objective"]
    seeds = console.counted(sweep["spec"]["seeds"], "seed")
    console.say(f"{sweep['algorithm']}, {sweep['status']}: {objective} on the validation days, {seeds} a trial")
    console.table(
        ["trial", "status", "updates", "score", *searched],
        (
            [trial["trial"], trial["status"], trial["updates"], trial["score"], *map(trial["config"].get, searched)]
            for trial in sweep["trials"]
        ),
    )
    importance = sweep["importance"]
    if importance and any(setting["importance"] is not None for setting in importance["settings"].values()):
        noise = "" if importance["seed_noise"] is None else f"; seeds differ by {importance['seed_noise']:.2g} (s.d.)"
        console.say(f"\n{importance['trials']} trials at {importance['progress']:.0%} of their updates{noise}")
        rows = sorted(importance["settings"].items(), key=lambda row: -(row[1]["importance"] or 0))
        console.table(
            ["setting", "importance", "effect", "beyond seed noise"],
            (
                [key, _fixed(row["importance"], 2), _fixed(row["effect"]), NOISE_VERDICTS[row["beyond_noise"]]]
                for key, row in rows
            ),
        )
    if test := sweep["test"]:
        console.say(f"\nretrained on {console.counted(len(test['seeds']), 'fresh seed')}")
        console.table(
            ["test days", objective, "95% over seeds", "runs"],
            (
                [
                    arm,
                    _fixed(test[arm]["mean"]),
                    test[arm]["interval"] and " to ".join(f"{end:.4f}" for end in test[arm]["interval"]),
                    sum(score is not None for score in test[arm]["scores"]),
                ]
                for arm in ("winner", "defaults", "gain")
            ),
        )
    console.say("")
    for sentence in sweep["notes"]:
        console.say(sentence)
    if sweep["best"]:
        console.say(f"policy: {sweep['policy']}")
        console.say(f"config: {sweep['best_config']}")
        console.say(f"curves: tensorboard --logdir {sweep['path']}")


def _fixed(value: float | None, digits: int = 4) -> str | None:
    return None if value is None else f"{value:.{digits}f}"
