from typing import Annotated, Any

import typer

from bidray.cli import common


def register(app: typer.Typer) -> None:
    @app.command()
    def train(
        algo: Annotated[
            str, typer.Argument(help="gave, iql, another algorithm's name, or FILE.py:Class.", metavar="ALGO")
        ],
        data: common.Data,
        out: common.Out,
        overrides: common.Overrides = None,
        seed: common.Seed = 0,
        eval_data: common.EvalData = None,
        config: common.Config = None,
        init: Annotated[str | None, typer.Option(help="Start from this run's best weights.", metavar="RUN")] = None,
        resume: common.Resume = False,
        learners: Annotated[int, typer.Option(help="Data-parallel learners, each with its own batches.")] = 1,
        threads: Annotated[int, typer.Option(help="Torch threads of each learner.")] = 1,
        gpus: Annotated[float, typer.Option(help="Each learner's share of a GPU, 0 to 1.")] = 0,
        address: common.Address = None,
        as_json: common.Json = False,
    ) -> None:
        """Train a policy with RLlib and keep the best one on the validation days."""

        def work() -> dict[str, Any]:
            settings = common.settings(config, overrides)  # before the slow import, so that a bad file fails at once
            from bidray import training

            return training.train(
                algo,
                data,
                out,
                seed=seed,
                eval_data=eval_data,
                resume=resume,
                config=settings,
                init=init,
                address=address,
                learners=learners,
                threads=threads,
                gpus=gpus,
            )

        common.emit(work, show_run, as_json)


def show_run(run: dict[str, Any]) -> None:
    from bidray import console

    seconds = run["history"][-1]["seconds"] if run["history"] else 0
    total = run["settings"]["updates"]
    console.say(f"{run['algorithm']}, {run['status']}: {run['updates']:,} of {total:,} updates in {seconds:,.0f} s")
    if run["error"]:
        console.say(run["error"])
    if best := run["best"]:
        if best["metrics"]:
            console.table(["validation", f"update {best['updates']:,}"], best["metrics"].items())
        console.say(f"policy: {run['policy']}")
        console.say(f"curves: tensorboard --logdir {run['path']}")
