"""Import of files as users have them: each form gives the clean file's dataset, or the right one, or a refusal."""

import gzip
import io
import re
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bidray.exporting import export
from bidray.importing import import_logs
from bidray_envs.dataset import Dataset
from bidray_envs.episodes import IMPRESSIONS
from bidray_envs.errors import BidrayError
from bidray_envs.features import COLUMN
from bidray_envs.logs import impressions, tally, text, trajectories
from bidray_envs.logs.export import TRAJECTORY_FILE
from bidray_envs.market.config import load_market
from bidray_envs.market.simulate import simulate_days

KEYS = ["deliveryPeriodIndex", "timeStepIndex", "pvIndex", "advertiserNumber"]


def make_log(days=(7, 8), ticks=48, seed=0):
    """Three advertisers and three impressions a tick, at a multiplier of 80."""
    random = np.random.default_rng(seed)
    log = pd.MultiIndex.from_product([days, range(ticks), range(3), range(3)], names=KEYS).to_frame(index=False)
    log["advertiserCategoryIndex"] = log.advertiserNumber // 2
    log["budget"] = 2900.0 + 150 * log.advertiserNumber
    log["CPAConstraint"] = 70.0 + 10 * log.advertiserNumber
    log["pValue"] = random.uniform(0.01, 0.5, len(log))
    log["pValueSigma"] = log.pValue / 10
    log["bid"] = 80 * log.pValue
    log["leastWinningCost"] = random.uniform(5, 40, len(log) // 3).repeat(3)
    log["xi"] = log["adSlot"] = (log.bid >= log.leastWinningCost).astype(int)
    log["cost"] = log.xi * log.leastWinningCost
    log["isExposed"] = log.xi * (random.random(len(log)) < 0.8)
    log["conversionAction"] = log.isExposed * (random.random(len(log)) < log.pValue)
    spend = (log.cost * log.isExposed).to_numpy().reshape(len(days), ticks, 3, 3).sum(2, keepdims=True)
    log["remainingBudget"] = log.budget - (spend.cumsum(1) - spend).repeat(3, 2).ravel()
    log["isEnd"] = 0
    return log[IMPRESSIONS.names]


LOG = make_log()


def csv(frame, **options):
    return frame.to_csv(**{"index": False, **options}).encode()


def parquet(frame):
    return frame.to_parquet()


def archive(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as zipped:
        for name, content in files.items():
            zipped.writestr(name, content)
    return buffer.getvalue()


def shuffled(frame):
    return frame.sample(frac=1, random_state=1)


def changed(frame, row, **cells):
    frame = frame.astype(dict.fromkeys(cells, object))
    frame.loc[row, list(cells)] = list(cells.values())
    return frame


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(text, "CHUNK_BYTES", 30_000)


def run(folder, files, **options):
    """Import a frame, the bytes of a CSV file, or several files by name."""
    files = files if isinstance(files, dict) else {"log.csv": files if isinstance(files, bytes) else csv(files)}
    for name, content in files.items():
        (folder / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "in" / name).write_bytes(content)
    return import_logs(folder / "in", folder / "out", **options)


def episodes_of(report):
    dataset = Dataset.open(report["path"])
    return dataset.load(dataset.days, report["has_curves"])


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return run(tmp_path_factory.mktemp("clean"), LOG, impressions=True)


@pytest.fixture(scope="module")
def steps(clean, tmp_path_factory):
    """The log as a trajectory file, and that file's import."""
    folder = tmp_path_factory.mktemp("steps")
    export(clean["path"], "auctionnet", folder / "steps.csv")
    return pd.read_csv(folder / "steps.csv"), import_logs(folder / "steps.csv", folder / "out")


FORMS = {
    "many files": lambda f: {f"{i}/part.csv": csv(f[i::3]) for i in range(3)} | {"README.txt": b"Logs", "a.png": b""},
    "zip": lambda f: {"a.zip": archive({"x/a.csv": csv(f[:99]), "b.csv.gz": gzip.compress(csv(f[99:])), "._a": "?"})},
    "gzip": lambda f: {"LOG.CSV.GZ": gzip.compress(csv(f))},
    "parquet": lambda f: {"a.parquet": parquet(f[:99]), "b.zip": archive({"b.parquet": parquet(f[99:])})},
    "parquet of text": lambda f: {"log.parquet": parquet(f.astype("string"))},
    "column order": lambda f: csv(f[f.columns[::-1]]),
    "letter case": lambda f: csv(f.rename(columns=str.upper)),
    "snake case": lambda f: csv(f.rename(columns=lambda name: re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower())),
    "index": lambda f: csv(f, index=True),
    "index without a title": lambda f: csv(f, index=True, index_label=False),
    "extra columns": lambda f: csv(f.assign(remark='a, "b"\nc', city="Zürich")),
    "bom and crlf": lambda f: csv(f, lineterminator="\r\n").decode().encode("utf-8-sig"),
    "cr": lambda f: csv(f, lineterminator="\r"),
    "tabs": lambda f: csv(f, sep="\t"),
    "semicolons": lambda f: csv(f, sep=";"),
    "decimal commas": lambda f: csv(f, sep=";", decimal=",") + b";;;\n",
    "thousands points": lambda f: (
        csv(f.assign(budget=f.budget.map("{:_.0f}".format)), sep=";", decimal=",")
        .replace(b";2_", b";2.")
        .replace(b";3_", b";3.")
    ),
    "thousands commas": lambda f: csv(f.assign(budget=f.budget.map("{:,.0f}".format)), sep="\t"),
    "quoted decimal commas": lambda f: csv(f, decimal=","),
    "currency signs": lambda f: csv(f.assign(budget=f.budget.map("${:,.2f}".format))),
    "total row": lambda f: csv(f) + b"Total" + b",1" * (f.shape[1] - 1) + b"\n",
    "units row": lambda f: csv(f).replace(b"\n", b"\n-" + b",$" * (f.shape[1] - 1) + b"\n", 1),
    "csv beside its parquet copy": lambda f: {"log.csv": csv(f), "log.parquet": parquet(shuffled(f))},
    "days beside their concatenation": lambda f: (
        {f"day-{day}.csv": csv(rows) for day, rows in f.groupby("deliveryPeriodIndex")} | {"all.csv": csv(f)}
    ),
    "quoted": lambda f: csv(f, quoting=1),
    "blank lines": lambda f: b"\n" + csv(f).replace(b"\n7", b"\n\n  \n,,,\n7", 20) + b"\n\n",
    "title": lambda f: b"Bidding log, week 2\nexported by budget team\n\n" + csv(f),
    "concatenated": lambda f: b"".join(b"\xef\xbb\xbfPart %d\n" % i + csv(f[i::3]) for i in range(3)),
    "concatenated without a line break": lambda f: csv(f[:99]).rstrip() + csv(f[99:]).rstrip(),
    "floats as ids": lambda f: csv(f.astype(dict.fromkeys(f.select_dtypes("number"), float))),
    "noisy targets": lambda f: csv(f.assign(CPAConstraint=f.CPAConstraint - 1e-5)),
    "flags as words": lambda f: csv(f.astype(dict.fromkeys({"xi", "isExposed", "isEnd", "done"} & set(f), bool))),
    "shuffled": lambda f: csv(shuffled(f)),
    "budget only in some rows": lambda f: csv(f.assign(budget=f.budget.where(f.timeStepIndex == 5))),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_clean_fingerprint(form, clean, steps, tmp_path):
    assert run(tmp_path / "log", FORMS[form](LOG))["fingerprint"] == clean["fingerprint"]
    assert run(tmp_path / "steps", FORMS[form](steps[0]))["fingerprint"] == steps[1]["fingerprint"]


@pytest.mark.parametrize(
    "spell",
    [
        lambda cell: "(" + ", ".join(f"np.float64({number})" for number in cell[1:-1].split(", ")) + ")",
        lambda cell: "[" + cell[1:-1].replace(",", "\n") + " ]",
        lambda cell: [float(number) for number in cell[1:-1].split(",")],
    ],
)
def test_spellings_of_states(spell, steps, tmp_path):
    frame = steps[0].assign(**{name: steps[0][name].map(spell, na_action="ignore") for name in ("state", "next_state")})
    files = {"a.parquet": parquet(frame)} if isinstance(frame.state[0], list) else csv(frame)
    assert run(tmp_path, files)["fingerprint"] == steps[1]["fingerprint"]


def test_other_names_and_encodings(clean, tmp_path):
    frame = LOG.rename(columns={"pValue": "pCVR", "cost": "paid", "leastWinningCost": "cost"})
    (tmp_path / "map.yaml").write_text("columns: {pValue: pcvr, cost: paid}\nencoding: utf-16")
    content = csv(frame).decode().encode("utf-16")
    report = run(tmp_path, content, columns={"leastWinningCost": "cost"}, config=tmp_path / "map.yaml")
    assert report["fingerprint"] == clean["fingerprint"]


def test_dates_and_names_as_ids(clean, tmp_path):
    frame = LOG.assign(
        deliveryPeriodIndex=LOG.deliveryPeriodIndex.map("2024-01-{:02}".format),
        advertiserNumber=LOG.advertiserNumber.map("shop {}".format),
        pvIndex=LOG.pvIndex + 2**62,
    )
    report = run(tmp_path, frame)
    episodes, names = episodes_of(report), report["names"]["advertiser"]
    assert set(episodes.day) == {20240107, 20240108}
    rows = [int(names[str(code)][-1]) for code in episodes.advertiser[:3]]
    assert (episodes.state[:3] == episodes_of(clean).state[rows]).all()


def test_days_set_aside_on_disk_come_back_whole(clean, monkeypatch, tmp_path):
    monkeypatch.setattr(impressions, "RESIDENT_BYTES", 0)
    by_advertiser = LOG.sort_values(["advertiserNumber", "deliveryPeriodIndex"])
    files = {f"{i}.csv": csv(by_advertiser[start : start + 144]) for i, start in enumerate(range(0, len(LOG), 144))}
    assert run(tmp_path / "a", files, impressions=True)["fingerprint"] == clean["fingerprint"]
    with pytest.raises(BidrayError, match=r"2\.csv, line 2: duplicate of .*0\.csv, line 2 "):
        run(tmp_path / "b", files | {"2.csv": csv(by_advertiser[:10])})


def test_trajectories_in_many_parts(steps, monkeypatch, tmp_path):
    monkeypatch.setattr(trajectories, "STEPS_AT_ONCE", 10)
    assert run(tmp_path, shuffled(steps[0]))["fingerprint"] == steps[1]["fingerprint"]


@given(st.lists(st.floats(0, 1e6), min_size=1, max_size=40), st.randoms(use_true_random=False))
def test_sums_do_not_depend_on_order(amounts, random):
    rows = np.zeros((2, 2))
    for row, ordering in enumerate((amounts, random.sample(amounts, len(amounts)))):
        for amount in ordering:
            tally.add(rows, row, 0, amount)
    assert (rows[0] == rows[1]).all()
    assert tally.sums(rows)[0, 0] == pytest.approx(sum(amounts), rel=1e-12, abs=1e-13)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 300) | st.integers(0, 2**53)), min_size=1, max_size=200))
def test_first_repeat_matches_a_set(pairs):
    repeats = [row for row, pair in enumerate(pairs) if pair in pairs[:row]]
    groups, members = np.array(pairs).T.copy()
    assert tally.first_repeat(tally.Tally(1, np.int64), groups, members) == min(repeats, default=None)


@pytest.mark.parametrize("missing_bid", [np.nan, 0])
def test_multiplier_comes_from_rows_that_have_a_bid(missing_bid, clean, tmp_path):
    report = run(tmp_path / "a", LOG.assign(bid=LOG.bid.where(LOG.xi == 1, missing_bid)), impressions=True)
    episodes, expected = episodes_of(report), episodes_of(clean)
    has_win = (LOG.groupby(["deliveryPeriodIndex", "advertiserNumber", "timeStepIndex"]).xi.max() == 1).to_numpy()
    np.testing.assert_allclose(episodes.action.ravel(), 80 * has_win, rtol=1e-6)
    np.testing.assert_array_equal(episodes.curves.table, expected.curves.table)
    starts_with_win = episodes.action[:, 0] > 0
    np.testing.assert_allclose(episodes.state[starts_with_win], expected.state[starts_with_win], rtol=1e-5)
    export(report["path"], "auctionnet", tmp_path / "traffic")
    assert import_logs(tmp_path / "traffic", tmp_path / "again")["fingerprint"] == report["fingerprint"]


def test_empty_bids_after_the_campaign_stopped_stay_zero(tmp_path):
    has_stopped = LOG.timeStepIndex >= 40
    frame = LOG.assign(isEnd=has_stopped.astype(int))
    frame.loc[has_stopped, ["xi", "adSlot", "cost", "isExposed", "conversionAction"]] = 0
    empty = run(tmp_path / "empty", frame.assign(bid=LOG.bid.mask(has_stopped)))
    zero = run(tmp_path / "zero", frame.assign(bid=LOG.bid.mask(has_stopped, 0)))
    assert empty["fingerprint"] == zero["fingerprint"]
    assert empty["repairs"]["empty bid cells, left out of the multiplier"] == has_stopped.sum()


def test_one_advertiser_and_few_columns(clean, tmp_path):
    spare = [
        "advertiserNumber",
        "advertiserCategoryIndex",
        "CPAConstraint",
        "remainingBudget",
        "pvIndex",
        "xi",
        "isEnd",
    ]
    report = run(tmp_path, LOG[LOG.advertiserNumber == 1].drop(columns=[*spare, "pValueSigma"]), impressions=True)
    episodes, whole = episodes_of(report), episodes_of(clean)[1::3]
    np.testing.assert_allclose(episodes.state, whole.state, rtol=1e-5)
    assert (episodes.curves.table == whole.curves.table).all()
    assert not episodes.target.any() and any("no CPA target" in note for note in report["notes"])
    stored = next(Dataset.open(report["path"]).scan_impressions([7])).to_pandas()
    np.testing.assert_allclose(stored.remainingBudget, LOG.remainingBudget[1:432:3], rtol=1e-5)


def test_partial_trajectories_and_repeated_done(clean, tmp_path):
    tick, advertiser = LOG.timeStepIndex, LOG.advertiserNumber
    frame = LOG.assign(isEnd=((advertiser == 2) & (tick >= 40)).astype(int))
    report = run(
        tmp_path, frame[~((advertiser == 0) & ((tick < 10) | (tick > 29))) & ~((advertiser == 1) & (tick == 3))]
    )
    episodes, whole = episodes_of(report), episodes_of(clean)
    assert episodes.present.sum(1).tolist() == [20, 47, 48] * 2
    assert np.argwhere(episodes.truncated).tolist() == [[0, 29], [3, 29]]
    assert episodes.terminated.sum(1).tolist() == [0, 1, 8] * 2
    assert (episodes.state[0, 10:30, :2] == whole.state[0, 10:30, :2]).all()
    # A tick without impressions leaves no trace: the last three ticks before tick 4 are 0, 1 and 2.
    assert (episodes.state[1, 4, 2:12] == whole.state[1, 3, 2:12]).all()
    assert report["repairs"]["ticks kept after a campaign was done"] == 14


@pytest.mark.parametrize(
    ("days", "logged", "given", "ticks"),
    [((1,), 96, None, 96), ((1,), 24, None, 24), ((1, 2), 10, None, 10), ((1,), 3, None, 48), ((1,), 24, 48, 48)],
)
def test_other_numbers_of_ticks(days, logged, given, ticks, tmp_path):
    report = run(tmp_path, make_log(days, logged), ticks=given)
    episodes = episodes_of(report)
    assert episodes.ticks == ticks and episodes.truncated.any() == (logged < ticks)
    assert episodes.state[0, 1, 0] == pytest.approx(1 - 1 / ticks)
    assert any("--ticks" in note for note in report["notes"]) == (given is None)
    export(report["path"], "auctionnet", tmp_path / "steps.csv")
    assert import_logs(tmp_path / "steps.csv", tmp_path / "again")["ticks"] == ticks


@pytest.mark.parametrize(("first", "last", "advice"), [(1, 24, "--ticks 24 --first-tick 1"), (0, 9, "--ticks 10, or")])
def test_unconfirmed_tick_count_asks_for_the_option(first, last, advice, tmp_path):
    frame = make_log([1], last + 1).query("timeStepIndex >= @first")
    with pytest.raises(BidrayError, match=f"runs from {first} to {last}.*{advice}"):
        run(tmp_path, frame)


def test_hourly_logs_have_24_ticks(tmp_path):
    frame = make_log([1], 24)
    assert run(tmp_path / "late", frame[frame.timeStepIndex >= 6])["ticks"] == 24
    from_one = frame.assign(timeStepIndex=frame.timeStepIndex + 1)
    with pytest.raises(BidrayError, match="add --first-tick 1"):
        run(tmp_path / "a", from_one, ticks=24)
    assert run(tmp_path / "b", from_one, first_tick=1)["fingerprint"] == run(tmp_path / "c", frame)["fingerprint"]


@pytest.mark.parametrize("unknown", [None, np.nan, 0])
def test_no_price_on_lost_auctions(unknown, clean, tmp_path):
    frame = LOG.assign(leastWinningCost=LOG.leastWinningCost.where(LOG.xi == 1, unknown))
    report = run(tmp_path, frame.drop(columns="leastWinningCost") if unknown is None else frame)
    episodes, state = episodes_of(report), episodes_of(clean).state.copy()
    state[..., [COLUMN["price"], COLUMN["recent_price"]]] = 0
    assert (episodes.state == state).all() and np.isnan(episodes.price).all()
    assert not report["has_curves"] and "leastWinningCost" in report["notes"][-1]
    export(report["path"], "auctionnet", tmp_path / "steps.csv")
    import_logs(tmp_path / "steps.csv", tmp_path / "again")
    assert not any(Dataset.open(tmp_path / name).manifest.has_prices for name in ("out", "again"))


def test_impressions_without_value_are_in_no_curve(tmp_path):
    episodes = episodes_of(run(tmp_path, LOG.assign(pValue=LOG.pValue * (LOG.pvIndex > 0) * (LOG.timeStepIndex > 0))))
    wins = episodes.curves.table[:, :, 2, -1]
    assert (wins[:, 0] == 0).all() and (wins[:, 1:] == 2).all()
    assert np.isfinite(episodes.observations()).all()


def test_revenue_and_mixed_days_on_request(tmp_path):
    frame = LOG.assign(pValue=LOG.pValue * np.where(LOG.deliveryPeriodIndex == 8, 1000, 1))
    assert run(tmp_path, frame, revenue=True, mixed=True)["mean_value"] == pytest.approx(frame.pValue.mean())


def test_immature_days_are_shown_and_can_be_left_out(cli, clean, tmp_path):
    (tmp_path / "log.csv").write_bytes(csv(pd.concat([LOG, make_log([9]).assign(conversionAction=0)])))
    shown = cli("import", tmp_path / "log.csv", "--out", tmp_path / "all").stdout
    assert "1,296 rows" in shown and shown.count("immature?") == 1 and "--exclude-days 9" in shown
    report = cli("import", tmp_path / "log.csv", "--out", tmp_path / "mature", "--exclude-days", "9", "--json")
    assert report["fingerprint"] == clean["fingerprint"]
    assert import_logs(tmp_path / "log.csv", tmp_path / "chosen", days="6-8")["fingerprint"] == clean["fingerprint"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"exclude_days": "9"}, "--exclude-days 9 matches no day; the files' days run from 7 to 8"),
        ({"exclude_days": "8,20-22"}, "--exclude-days 20-22 matches no day"),
        ({"days": "7,70"}, "--days 70 matches no day"),
    ],
)
def test_day_selection_that_matches_no_day_is_rejected(options, message, tmp_path):
    with pytest.raises(BidrayError, match=message):
        run(tmp_path, LOG, **options)
    assert not (tmp_path / "out").exists()


def test_copy_is_dropped_without_an_impression_column(clean, tmp_path):
    frame = LOG.drop(columns="pvIndex")
    report = run(tmp_path, {"log.csv": csv(frame), "log.parquet": parquet(frame)})
    assert report["fingerprint"] == clean["fingerprint"]
    assert report["repairs"] == {"rows dropped as copies of another file's": len(LOG)}


def test_file_with_updated_conversions_is_not_a_copy(tmp_path):
    with pytest.raises(BidrayError, match=r"duplicate of .*give each impression once$"):
        run(tmp_path, {"a.csv": csv(LOG), "b.csv": csv(LOG.assign(conversionAction=0))})


def test_traffic_without_bids_has_the_same_curves(clean, tmp_path):
    frame = LOG.drop(columns=["bid", "xi", "adSlot", "cost", "isExposed", "conversionAction", "remainingBudget"])
    report = run(tmp_path, frame, impressions=True)
    episodes = episodes_of(report)
    np.testing.assert_array_equal(episodes.curves.table, episodes_of(clean).curves.table)
    assert not episodes.action.any() and report["agreement"] is None


def test_repeated_rollouts_become_separate_episodes(steps, tmp_path):
    first, second = steps[0], steps[0].assign(action=steps[0].action * 2)
    report = run(tmp_path / "a", pd.concat([first, second, first]))
    episodes = episodes_of(report)
    np.testing.assert_allclose(np.sort(episodes.action.mean(1)), [80] * 6 + [160] * 6, rtol=1e-5)
    assert episodes.spend.sum() == pytest.approx(2 * episodes_of(steps[1]).spend.sum())
    assert sorted(report["names"]["advertiser"].values()) == [f"{number} (rollout 2)" for number in range(3)]
    assert run(tmp_path / "b", pd.concat([second, first]))["fingerprint"] == report["fingerprint"]
    with pytest.raises(BidrayError, match="whole and in tick order"):
        run(tmp_path / "c", shuffled(pd.concat([first, second])))
    with pytest.raises(BidrayError, match="dense and sparse"):
        run(tmp_path / "d", pd.concat([first, second.assign(CPAConstraint=8)]))


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that reports a full disk")
@pytest.mark.parametrize("stores_impressions", [True, False])
def test_full_disk_is_reported_and_leaves_nothing(stores_impressions, monkeypatch, tmp_path):
    monkeypatch.setattr(impressions, "RESIDENT_BYTES", 0)
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda dir: Path("/dev/full").open("r+b"))  # noqa: SIM115
    with pytest.raises(BidrayError, match="the disk is full"):
        run(tmp_path, LOG, impressions=stores_impressions)
    assert not (tmp_path / "out").exists()


def test_export_round_trip(clean, steps, tmp_path):
    export(clean["path"], "auctionnet", tmp_path / "traffic")
    assert (tmp_path / "traffic" / TRAJECTORY_FILE).exists()
    assert import_logs(tmp_path / "traffic", tmp_path / "again")["fingerprint"] == clean["fingerprint"]
    episodes, whole = episodes_of(steps[1]), episodes_of(clean)
    assert (episodes.state == whole.state).all() and (episodes.action == whole.action).all()
    np.testing.assert_allclose(episodes.spend, whole.spend, atol=1e-3)
    with pytest.raises(BidrayError, match="already exists"):
        export(clean["path"], "auctionnet", tmp_path / "traffic")


def test_simulated_impressions_import_to_the_simulated_dataset(tmp_path):
    market = load_market("dense", {"volume": 2_000})
    batches = []
    simulated = simulate_days(market, 0, [3], curves=True, on_impressions=batches.append)
    episodes = episodes_of(run(tmp_path, {"log.parquet": parquet(pa.concat_tables(batches).to_pandas())}))
    np.testing.assert_allclose(episodes.state, simulated.state, rtol=1e-4, atol=1e-6)
    np.testing.assert_allclose(episodes.spend, simulated.spend, rtol=1e-4)
    assert (episodes.curves.centre == simulated.curves.centre).all()
    np.testing.assert_allclose(episodes.curves.table, simulated.curves.table, rtol=2e-3)


def dense(frame):
    return frame.assign(pValue=frame.pValue / 10, CPAConstraint=frame.CPAConstraint * 10)


def corrupt_zstd_archive():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_ZSTANDARD) as zipped:
        zipped.writestr("a.csv", csv(LOG))
    return buffer.getvalue().replace(b"\x28\xb5\x2f\xfd", b"\0" * 4)


LOST = int(LOG.index[LOG.xi == 0][-1])
REFUSALS = {
    r"log.csv, line 866: duplicate of \S+log.csv, line 502 ": lambda: pd.concat([LOG, LOG[500:501]]),
    r"b.csv, line 2: duplicate of \S+a.csv, line 2 .*dense": lambda: {"a.csv": csv(LOG), "b.csv": csv(dense(LOG))},
    r"a.csv, line 2: day 7 has a mean value of .*b.csv, line 2.*dense and sparse": lambda: {
        "a.csv": csv(LOG[:432]),
        "b.csv": csv(dense(LOG[432:])),
    },
    "line 702: pValue is -0.1, outside": lambda: changed(LOG, 700, pValue=-0.1),
    "line 702: pValue is 1.5, .*--revenue": lambda: changed(LOG, 700, pValue=1.5),
    "line 702: pValue is empty": lambda: changed(LOG, 700, pValue=None),
    "line 702: bid is inf": lambda: changed(LOG, 700, bid=np.inf),
    "line 702: cost is '1,2,3', not a number": lambda: changed(LOG, 700, cost="1,2,3"),
    "line 702: pvIndex is '1.23457E.15', an id that a spreadsheet": lambda: changed(LOG, 700, pvIndex="1.23457E+15"),
    "line 702: deliveryPeriodIndex is empty": lambda: changed(LOG, 700, deliveryPeriodIndex=None),
    "line 702: timeStepIndex is 2.5, not a whole": lambda: changed(LOG, 700, timeStepIndex=2.5),
    "line 702: timeStepIndex is 5000, outside": lambda: changed(LOG, 700, timeStepIndex=5000),
    "line 702: xi is 2, outside": lambda: changed(LOG, 700, xi=2),
    "line 702: remainingBudget is 9999, more than": lambda: changed(LOG, 700, remainingBudget=9999),
    r"line 702: budget is 9999, but 3050 at \S+, line 435 .*edited.*--exclude-days$": lambda: changed(
        LOG, 700, budget=9999
    ),
    f"line {LOST + 2}: isExposed is 1 although": lambda: changed(LOG, LOST, isExposed=1),
    f"line {LOST + 2}: conversionAction is set": lambda: changed(LOG, LOST, conversionAction=1),
    "line 1405: bid is -1": lambda: b"Title\n\n" + csv(changed(LOG, 700, bid=-1)).replace(b"\n", b"\r\n \r\n"),
    "a.parquet, row 701: cost is -1": lambda: {"a.parquet": parquet(LOG.assign(cost=-1.0 * (LOG.index == 700)))},
    r"line 865: \d+ cells where the header has 18; the file is truncated": lambda: csv(LOG)[:-30],
    "a.csv.gz is truncated": lambda: {"a.csv.gz": gzip.compress(csv(LOG))[:-100]},
    "a.zip is truncated": lambda: {"a.zip": archive({"a.csv": csv(LOG)})[:-100]},
    "a.zip/a.csv is truncated": lambda: {"a.zip": corrupt_zstd_archive()},
    "a.parquet is truncated": lambda: {"a.parquet": parquet(LOG)[:-100]},
    "b.csv is empty": lambda: {"a.csv": csv(LOG), "b.csv": b""},
    "has a header and no rows": lambda: LOG[:0],
    "has no column pValue .*--column pValue=NAME": lambda: LOG.rename(columns={"pValue": "pcvr"}),
    "two columns named bid": lambda: LOG.assign(BID=1),
    "--encoding utf-16": lambda: csv(LOG).decode().encode("utf-16"),
    "line 866: longer than the limit": lambda: csv(LOG) + b"1" * 200_000,
    "the limits are 4,096 advertisers": lambda: pd.concat([LOG] * 10).assign(advertiserNumber=range(8640)),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals_name_file_place_and_cause(message, tmp_path):
    with pytest.raises(BidrayError, match=message) as refusal:
        run(tmp_path, REFUSALS[message](), impressions=True)
    assert str(tmp_path / "in") in str(refusal.value)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("message", "spoil"),
    [
        (r"line 290: duplicate of \S+, line 12 ", lambda f: pd.concat([f, f[10:11]])),
        ("line 202: state has 2 numbers.*import the impression log", lambda f: changed(f, 200, state="(1, 2)")),
        ("line 202: state is empty", lambda f: changed(f, 200, state=None)),
        ("line 202: state holds 'x'", lambda f: changed(f, 200, state="(" + "1, " * 15 + "x)")),
        (r"line 202: number 16 of state \(impressions\) is nan", lambda f: changed(f, 200, state="1 " * 15 + "nan")),
        ("line 288: the file ends inside a quoted cell", lambda f: csv(f[:-1])[:-5]),
        ("day 9 is in none", lambda f: {"a.csv": csv(LOG), "b.csv": csv(f[:9].assign(deliveryPeriodIndex=9))}),
    ],
)
def test_refusals_of_trajectory_files(message, spoil, steps, tmp_path):
    with pytest.raises(BidrayError, match=message):
        run(tmp_path, spoil(steps[0]))
    assert not (tmp_path / "out").exists()


def test_an_existing_out_is_left_alone(clean, tmp_path):
    (tmp_path / "log.csv").write_bytes(csv(LOG))
    with pytest.raises(BidrayError, match="already exists"):
        import_logs([tmp_path / "log.csv"], clean["path"])
    assert Dataset.open(clean["path"]).fingerprint() == clean["fingerprint"]


@settings(max_examples=60)
@given(st.booleans(), st.lists(st.tuples(st.floats(0, 1), st.sampled_from([*b'",;\n\r\0-e.9(x \xff'])), max_size=3))
def test_damaged_bytes_give_a_refusal_or_finite_states(steps, tmp_path_factory, is_log, damage):
    content = bytearray(csv((LOG if is_log else steps[0])[:20]))
    for where, byte in damage:
        content[int(where * (len(content) - 1))] = byte
    folder = tmp_path_factory.mktemp("damaged")
    try:
        assert np.isfinite(episodes_of(run(folder, bytes(content))).observations()).all()
    except BidrayError as error:
        assert "log.csv" in str(error) and not (folder / "out").exists()
