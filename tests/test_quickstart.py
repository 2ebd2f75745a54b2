import shlex

import typer

import bidray
from bidray import tour
from bidray.cli import app


def test_the_quickstart_runs_every_step_and_offers_real_commands(tmp_path, monkeypatch):
    for name, value in {"DAYS": 5, "UPDATES": {"gave": 10, "iql": 10}, "TRIALS": 1, "TRIAL_UPDATES": 5}.items():
        monkeypatch.setattr(tour, name, value)
    out = tmp_path / "my tour"
    answer = bidray.quickstart(out)
    names = [row["policy"].removeprefix(f"{out}/") for row in answer["results"]]
    assert names == ["gave", "iql", "sweep", "fixed:1", "pid", "online-lp"]
    assert [bidray.inspect(out / name)["kind"] for name in ("data", "iql", "sweep")] == ["dataset", "run", "sweep"]
    commands = typer.main.get_command(app).commands
    for _, name, *words in map(shlex.split, answer["next"][1:]):
        assert commands[name].make_context(name, words).params["data"] == str(out / "data")
