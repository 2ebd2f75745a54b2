"""Logs, training and the commands of `bidray pacing`."""

import gzip
import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import csv
from typer.testing import CliRunner

import bidray
from bidray import pacing
from bidray.cli import app
from bidray.sweeps.spec import load_spec
from bidray_algos.pacing import PidGains
from bidray_envs.errors import BidrayError
from bidray_envs.pacing.log import Log
from bidray_envs.pacing.state import PAST, STEPS, take

GAINS = {"kp": 0.4, "ki": 0.02, "haste": 0.8, "start": 1.0, "carry": 0.5}
HEADER = "campaign,day,days_left,budget,spend,clicks,action,propensity"
ROWS = ["007,1,3,100,90.5,40,8,0.125", "007,2,2,104,100,50,4,0.125", "b,1,1,20,20,7,0,0.5", "b2,3,5,30,0,0,2,0.125"]
PLAIN = "\n".join([HEADER, *ROWS]) + "\n"


def command(*words):
    done = CliRunner().invoke(app, ["pacing", *map(str, words)], catch_exceptions=False)
    assert done.exit_code == 0
    return done.stdout


def imported(folder, content, name="log.csv", **options):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return pacing.import_logs(folder / name, folder / f"{name}.out", **options)


@pytest.fixture(scope="module")
def log(small_dataset, tmp_path_factory):
    out = tmp_path_factory.mktemp("pacing") / "log"
    settings = [f"{name}={value}" for name, value in GAINS.items()]
    assert "campaigns 1,000" in command("explore", "--data", small_dataset, "--out", out, "campaigns=1000", *settings)
    return out


@pytest.fixture(scope="module")
def run(log, small_dataset):
    out = log.parent / "run"
    bidray.train("pid-gains", log, out, eval_data=small_dataset, updates=20, batch_size=64, validations=1)
    return out


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("tabs.tsv", PLAIN.replace(",", "\t"), {}),
        ("excel.csv", "\ufeff" + PLAIN.replace(",", ";").replace(".", ",").replace("\n", "\r\n;;;;;;;\r\n"), {}),
        ("titled.csv", "Pacing export\n\n" + PLAIN.replace(HEADER, HEADER.upper().replace("_", " ")) + "\n\n", {}),
        ("joined.csv", "\n".join([HEADER, *ROWS[:0:-1], HEADER, *ROWS[:2]]), {}),
        ("packed.csv.gz", gzip.compress(PLAIN.encode()), {}),
        ("wide.csv", PLAIN.encode("utf-16"), {"encoding": "utf-16"}),
        ("own.csv", PLAIN.replace("spend", "Cost").replace("campaign", "Campaign ID"), {"columns": {"spend": "cost"}}),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_a_log_imports_the_same_however_it_was_saved(tmp_path, name, content, options):
    summary = imported(tmp_path, content, name, **options)
    assert summary["fingerprint"] == imported(tmp_path, PLAIN)["fingerprint"]
    log = Log.open(summary["path"])
    assert log.names.tolist() == ["007", "b", "b2"]
    assert log.days["past_spend"].tolist() == [0, 90.5, 0, 0]


def test_ambiguous_number_follows_the_other_numbers_or_the_option(tmp_path):
    content = f"{HEADER}\n".replace(",", "\t") + "a\t1\t1\t1,200\t950\t7\t0\t"
    assert Log.open(imported(tmp_path, content + "0.5\n", "point.tsv")["path"]).days["budget"] == 1200
    assert Log.open(imported(tmp_path, content + "0,5\n", "comma.tsv")["path"]).days["budget"] == 1.2
    with pytest.raises(BidrayError, match=r"line 2: budget is '1,200', which is 1200 with --decimal point and 1\.2"):
        imported(tmp_path, content + "1\n", "unknown.tsv")
    command("import", tmp_path / "unknown.tsv", "--out", tmp_path / "out", "--decimal", "point")
    assert Log.open(tmp_path / "out").days["budget"] == 1200


def test_factors_dates_and_a_smaller_control_bucket(tmp_path):
    header = (
        "campaign,date,days_left,budget,spend,clicks,kp_factor,ki_factor,control_budget,control_spend,control_clicks"
    )
    rows = ["a,2024-01-31,2,100,90,40,1.1,0.9,25,20,11", "a,2024-02-01,1,110,,,,,,,"]
    (tmp_path / "log.csv").write_text("\n".join([header, *rows]))
    shown = command("import", tmp_path / "log.csv", "--out", tmp_path / "out", "--step", 0.1, "--propensity", 0.2)
    assert "kept for the lookup table: 1" in shown
    days = Log.open(tmp_path / "out").days
    assert days["day"].tolist() == [20240131, 20240201] and days["action"].tolist() == [6, -1]
    assert (days["control_spend"][0], days["control_clicks"][0], days["propensity"][0]) == (80, 44, 0.2)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("104,100", "104,lots", "line 3: spend is 'lots', not a number"),
        ("104,100", "104,-1", "line 3: spend is -1, outside"),
        ("104,100", "104,", "line 3: only one of spend and clicks"),
        ("0,0.5", "9,0.5", "line 4: action is 9"),
        ("0,0.5", "0,0", "line 4: propensity is 0"),
        ("0,0.5", "0,50", "line 4: propensity is 50"),
        ("b,1,1", "b,1,0", "line 4: days_left is 0"),
        ("b,1,1", ",1,1", "line 4: campaign is empty"),
        ("007,2", "007,1", "line 2 and .*line 3 give one campaign's day differently"),
        ("propensity", "p", "no column propensity.*--column propensity=NAME"),
        ("\n".join(ROWS), "", "no rows"),
    ],
)
def test_a_bad_log_is_refused_by_line_and_leaves_nothing(tmp_path, old, new, message):
    with pytest.raises(BidrayError, match=message):
        imported(tmp_path, PLAIN.replace(old, new))
    assert not (tmp_path / "log.csv.out").exists()


def test_import_rebuilds_the_mornings_that_the_simulator_saw(log, tmp_path):
    table = pq.read_table(log / "days.parquet").sort_by([("campaign", "ascending"), ("age", "ascending")])
    table = table.set_column(1, "day", table["age"])
    pq.write_table(table.drop_columns(PAST), tmp_path / "own.parquet")
    pacing.import_logs(tmp_path / "own.parquet", tmp_path / "out")
    days = Log.open(tmp_path / "out").days
    for name in PAST:
        np.testing.assert_array_equal(days[name], table[name].to_numpy())


def test_training_finds_a_known_best_action_and_the_table_serves_it(tmp_path):
    """Higher kp buys more clicks for large budgets and fewer for small ones, at the same spend."""
    rng, (campaign, day) = np.random.default_rng(0), np.divmod(np.arange(3_000), 10)
    action, large = rng.integers(9, size=3_000), campaign % 2
    budget = np.where(large, 1_000.0, 100.0)
    clicks = budget * (1 + 0.05 * STEPS[action, 0] * (2 * large - 1))
    columns = {"campaign": [f"={n}" if n == 5 else str(n) for n in campaign], "day": day, "days_left": 10 - day}
    columns |= {"budget": budget, "spend": budget, "clicks": clicks, "action": action}
    csv.write_csv(pa.table(columns | {"control_spend": budget, "control_clicks": budget}), tmp_path / "own.csv")
    log, run = tmp_path / "log", tmp_path / "run"
    pacing.import_logs(tmp_path / "own.csv", log, propensity=1 / 9)
    trained = bidray.train("pid-gains", log, run, updates=150, batch_size=128, learning_rate=0.01, validations=1)
    assert trained["objective"] == "fit" and any((run / "tensorboard").iterdir())

    pacing.table(run, log, tmp_path / "gains.parquet", day=4)
    gains = pq.read_table(tmp_path / "gains.parquet").to_pylist()
    assert {(int(row["campaign"].lstrip("=")) % 2, row["kp_factor"]) for row in gains} == {(0, 0.8), (1, 1.2)}
    assert "1 ids that look like formulas" in command("table", run, "--data", log, "--out", tmp_path / "gains.csv")
    assert '"\'=5"' in (tmp_path / "gains.csv").read_text()
    assert pacing.estimate(run, log, split="all")["estimates"][2]["clicks"] == pytest.approx(0.05, abs=0.005)
    with pytest.raises(BidrayError, match="imported log"):
        pacing.ab(run, tmp_path)

    pacing.import_logs(tmp_path / "own.csv", tmp_path / "wrong", propensity=0.5)
    assert "biased" in pacing.estimate(run, tmp_path / "wrong")["notes"][0]


def test_a_decision_does_not_depend_on_the_days_outcome(run, log):
    days, model = take(Log.open(log).days, slice(500)), PidGains.load(run)
    unknown = dict.fromkeys(["spend", "clicks", "control_spend", "control_clicks", "action"], np.full(500, np.nan))
    policy = model.policy()
    before, after = (policy(known, np.random.default_rng(0)) for known in (days, days | unknown))
    assert (before == after).all() and len(set(before)) > 1


def test_the_commands_tune_estimate_and_test_a_run(run, log, small_dataset, tmp_path):
    choice, small = tmp_path / "choice.yaml", ["--data", small_dataset, "--campaigns", 50]
    assert "sigmoid" in command("tune", run, *small, "--out", choice, "shape=sigmoid", "horizon=3")
    result = json.loads(command("ab", run, *small, "--repeats", 3, "--config", choice, "top_k=1", "--json"))
    assert (result["choice"]["shape"], result["choice"]["top_k"], result["notes"]) == ("sigmoid", 1, [])
    assert result["controller"] == GAINS and result["arms"][0]["actions"][4] == 1 > result["arms"][1]["actions"][4]
    assert "chosen on 2 of these 2 days" in command("ab", run, *small, "--repeats", 0, "--split", "validation")
    assert "chosen on" not in command("estimate", run, "--data", log)
    assert "trained on 16 of these 16 days" in command("estimate", run, "--data", log, "--split", "train")


def test_mistakes_get_a_clear_error(run, log, small_dataset, tmp_path):
    damaged = shutil.copytree(run / "policy", tmp_path / "damaged")
    (damaged / "gains.safetensors").write_bytes(b"junk")
    mistakes = {
        "no pacing log": lambda: bidray.train("pid-gains", small_dataset, tmp_path / "run"),
        "no learned gains": lambda: pacing.estimate(log, log),
        "is damaged": lambda: pacing.estimate(damaged, log),
        "did you mean 'horizon'": lambda: pacing.estimate(run, log, horizn=3),
        "already exists": lambda: pacing.explore(small_dataset, log),
        "no row on day 99": lambda: pacing.table(run, log, tmp_path / "gains.csv", day=99),
        "add them": lambda: pacing.estimate(run, imported(tmp_path, PLAIN)["path"]),
        "which no file has": lambda: imported(tmp_path, PLAIN, "mapped.csv", columns={"bid": "offer"}),
        "same step": lambda: pacing.estimate(run, imported(tmp_path, PLAIN, "other.csv", step=0.1)["path"]),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(BidrayError, match=message):
            mistake()


def test_the_shipped_sweep_starts_from_the_defaults():
    assert load_spec("pid-gains", {}, {}).start["hidden"] == [64, 64]
